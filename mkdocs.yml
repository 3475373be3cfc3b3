site_name: curvopt
site_description: Curvature-aware optimizers for JAX, as Optax transformations
# So that the built pages also open from a folder.
use_directory_urls: false

nav:
  - index.md
  - install.md
  - Tutorials:
      - train.md
      - minimize.md
      - least-squares.md
      - pytorch.md
  - Choosing:
      - choose.md
      - compare.md
  - Recipes:
      - recipes.md
      - devices.md
      - minimize-recipes.md
      - quasi-newton-recipes.md
  - Reference:
      - solvers.md
      - low-rank.md
      - kronecker.md
      - quasi-newton.md
      - gauss-newton.md
      - roc.md
      - convergence.md
      - angulargrad.md
      - diagnostics.md
      - contract.md
      - api.md
  - Evidence:
      - benchmarks.md
      - benchmarks/training.md
      - benchmarks/minimize.md
      - benchmarks/full-batch.md
      - benchmarks/least-squares.md
      - benchmarks/pytorch.md
      - benchmarks/interfaces.md
      - benchmarks/published.md
      - reproduction.md
      - data.md
  - The project:
      - contributing.md

theme:
  name: readthedocs
  # Code is coloured at build time, so the pages fetch nothing.
  highlightjs: false

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_source: false
            docstring_options:
              returns_multiple_items: false

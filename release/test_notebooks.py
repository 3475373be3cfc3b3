import subprocess

import nbclient
import nbformat
import pytest

from release.conftest import environment, install, run
from tests.pages import ROOT

NOTEBOOKS = {
    path.stem: nbformat.read(path, as_version=4)
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
}
INSTALL = NOTEBOOKS["1-geometry"].cells[0].source


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs_and_draws(name, tmp_path):
    notebook = NOTEBOOKS[name]
    assert notebook.cells[0].source == INSTALL
    assert not any(cell.get("outputs") for cell in notebook.cells)
    cells = nbclient.execute(notebook, cwd=tmp_path).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert sum("image/png" in str(output) for output in outputs) >= 2


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_first_cell_installs(source, wheel, tmp_path):
    python = environment(tmp_path / "environment")
    install(python, "jax")
    # A clone beside the notebook is not an install.
    (tmp_path / "curvopt").mkdir()
    unset = subprocess.run([python, "-c", INSTALL], cwd=tmp_path, capture_output=True)
    assert b"Set SOURCE" in unset.stderr

    place = str(wheel) if source == "wheel" else ROOT.as_uri()
    cell = INSTALL.replace('SOURCE = ""', f"SOURCE = {place!r}")
    then = """
import curvopt, optax
print(curvopt.bench.compare(abs, 1.0, None, [optax.sgd], steps=9).best)
"""
    assert run(python, "-c", cell + then, cwd=tmp_path).endswith("sgd\n")
    # Nothing more is asked for, once it is there.
    run(python, "-c", INSTALL, cwd=tmp_path)

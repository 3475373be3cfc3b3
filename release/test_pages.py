"""Every code block of the README and the manual."""

import inspect
import operator
import os
import re
import shlex
import sys
from importlib import metadata

import pytest

import curvopt
from curvopt.bench import cli
from release.conftest import environment, run
from tests.pages import PAGES, ROOT, blocks, code, read

# `tests/` runs each section of these, and checks its result.
RECIPES = (
    "docs/recipes.md",
    "docs/devices.md",
    "docs/quasi-newton-recipes.md",
    "docs/minimize.md",
    "docs/minimize-recipes.md",
    "docs/solvers.md",
    "docs/least-squares.md",
)
LINES = [line for page in PAGES for line in code(read(page), "sh").splitlines() if line]
SIGNATURES = [
    signature
    for page in PAGES
    for signature in re.findall(
        r"^curvopt\.([\w.]+)(\(.*?\))$", code(read(page), "text"), re.M | re.S
    )
]


def test_no_block_is_of_a_kind_that_goes_unchecked():
    kinds = {kind for page in PAGES for kind, _ in blocks(read(page))}
    assert kinds == {"python", "sh", "text"}


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p not in RECIPES and code(read(p))]
)
def test_python(page, tmp_path):
    run(sys.executable, "-c", code(read(page)), cwd=tmp_path)


@pytest.mark.parametrize(("name", "arguments"), SIGNATURES)
def test_signatures(name, arguments):
    scope = {}
    exec(f"def shown{arguments}: ...", scope)
    shown, real = (
        [
            p.replace(annotation=p.empty)
            for p in inspect.signature(f).parameters.values()
        ]
        for f in (scope["shown"], operator.attrgetter(name)(curvopt))
    )
    assert shown == real


def test_the_api_page_has_every_public_name():
    shown = {
        path.rpartition(".")[2] for path in re.findall("::: (.*)", read("docs/api.md"))
    }
    assert shown == {*curvopt.__all__, *curvopt.bench.__all__, *curvopt.torch.__all__}


@pytest.mark.parametrize("line", [x for x in LINES if x.startswith("curvopt ")])
def test_benchmark_commands_parse(line):
    words = shlex.split(line)[1:]
    command, *_ = cli.app.parse_args(words, exit_on_error=False)
    assert command.__name__ in words[:2]


def test_the_other_commands_run_in_a_fresh_clone(tmp_path):
    clone, python = tmp_path / "clone", environment(tmp_path / "environment")
    run("git", "clone", ROOT, clone)
    path = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    in_ci = read(".ci/run").splitlines()
    for line in LINES:
        if line.startswith("curvopt ") or line.endswith("/pytest") or line in in_ci:
            continue
        if extra := re.fullmatch(r'pip install "\.\[(torch[\w-]*)\]"', line):
            # `.ci/run` has installed it, and a second copy would take gigabytes.
            assert extra[1] in metadata.metadata("curvopt-jax").get_all(
                "Provides-Extra"
            )
        elif extra := re.fullmatch(r'pip install \. "jax\[(\w+)\]"', line):
            # These would fetch gigabytes of drivers, for hardware that CI lacks.
            assert extra[1] in metadata.metadata("jax").get_all("Provides-Extra")
        else:
            run("bash", "-c", line, cwd=clone, env=os.environ | {"PATH": path})
    assert (clone / "results/demo/demo.png").exists()
    assert list(clone.glob("dist/*.whl"))

"""The package, installed away from the checkout."""

import subprocess
from pathlib import Path

import pytest

import curvopt
from release.conftest import environment, install, run
from tests.pages import ROOT

BARE_USE = """
import sys, optax, jax.numpy as jnp
before = set(sys.modules)
import curvopt
added = {name.split(".")[0] for name in set(sys.modules) - before}
assert added - sys.stdlib_module_names == {"curvopt"}, added
x = jnp.ones((2, 2))
rated = curvopt.roc, curvopt.angulargrad, curvopt.kronecker, curvopt.low_rank
for tx in curvopt.quasi_newton(), *(build(0.1) for build in rated):
    assert (tx.update(x, tx.init(x), x, value=1.0)[0] < 0).all()
print(curvopt.__path__[0])
"""
COMPARE = """
import curvopt, optax
from importlib.util import find_spec
result = curvopt.bench.compare(abs, 1.0, None, [optax.sgd], steps=9, progress=False)
result.plot("plot.png")
print(result.best, list(filter(find_spec, ["cyclopts", "flax", "pooch", "sklearn"])))
"""


def refusal(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 1
    return result.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_bare_and_then_with_each_extra(source, wheel, tmp_path):
    url = wheel.as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    python = environment(tmp_path / "environment")
    command = python.with_name("curvopt")

    install(python, f"curvopt-jax @ {url}")
    package = Path(run(python, "-I", "-c", BARE_USE, cwd=tmp_path).strip())
    assert package.is_relative_to(tmp_path)
    assert (package / "py.typed").exists()
    assert "the `compare` extra" in refusal(python, "-c", COMPARE, cwd=tmp_path)
    assert "the `bench` extra" in refusal(command, "demo", cwd=tmp_path)

    install(python, f"curvopt-jax[compare] @ {url}")
    assert run(python, "-c", COMPARE, cwd=tmp_path) == "sgd []\n"
    assert "the `bench` extra" in refusal(command, "demo", cwd=tmp_path)

    install(python, f"curvopt-jax[bench] @ {url}")
    assert run(command, "--version", cwd=tmp_path).strip() == curvopt.__version__
    assert "AngularGrad" in run(command, "demo", cwd=tmp_path)
    assert (tmp_path / "results/demo/demo.png").exists()

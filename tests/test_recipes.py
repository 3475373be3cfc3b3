"""Runs the code that the docs show."""

import os
import socket
import subprocess
import sys

import chex
import equinox as eqx
import jax
import numpy as np
import pytest
from flax import nnx
from scipy import optimize

from tests.contract.optimizers import OPTIMIZERS
from tests.helpers import flat
from tests.pages import ROOT, blocks, code, read, sections

pytestmark = pytest.mark.slow
SHARDED = "Sharded parameters under jit"
# The recipes train on mini-batches. quasi_newton has its own, on its page.
NAMES = ["roc", "roc-sketch", "angulargrad-cos", "kronecker", "low_rank"]
LARGE = [*NAMES, "quasi_newton-limited"]
every_optimizer = pytest.mark.parametrize("name", NAMES)


RECIPES = sections("docs/recipes.md", "docs/devices.md")


def run(name, *titles, **replacements):
    """The variables that the recipes leave, each starting from the initial params."""
    scope = {}
    exec(RECIPES["Set-up"], scope)
    scope |= {"tx": OPTIMIZERS[name]()} | replacements
    initial = jax.device_get(scope["params"])
    for title in titles:
        scope["params"] = jax.device_put(initial)
        exec(RECIPES[title], scope)
    return scope


_plain_results = {}


def plain_result(name):
    if name not in _plain_results:
        _plain_results[name] = flat(run(name, "A plain loop")["params"])
    return _plain_results[name]


def assert_same(name, found, expected):
    # Blank pixels leave factors short of full rank, which amplifies rounding.
    atol = 1e-6 if "factors" in OPTIMIZERS[name].traits else 1e-9
    chex.assert_trees_all_close(flat(found), flat(expected), rtol=0, atol=atol)


@pytest.mark.usefixtures("x64")
@every_optimizer
@pytest.mark.parametrize(
    "titles",
    [
        ["Flax linen"],
        ["Data parallelism with pmap"],
        [SHARDED],
        ["Sharded parameters under shard_map"],
        [SHARDED, "Resuming from Orbax on another device count"],
    ],
    ids=["linen", "pmap", "jit", "shard_map", "orbax"],
)
def test_gives_the_plain_loops_result(name, titles):
    if "whole" in OPTIMIZERS[name].traits and "shard_map" in titles[0]:
        with pytest.raises(ValueError, match="split by hand"):
            run(name, *titles)
    else:
        assert_same(name, run(name, *titles)["params"], plain_result(name))


@pytest.mark.usefixtures("x64")
@every_optimizer
@pytest.mark.parametrize("title", ["Flax NNX", "Equinox"])
def test_module_libraries(name, title):
    scope = run(name, title)

    def split(network):
        if title == "Equinox":
            arrays, rest = eqx.partition(network, eqx.is_array)
            return arrays, lambda p: jax.vmap(eqx.combine(p, rest))
        graph, arrays = nnx.split(network)
        return arrays, lambda p: nnx.merge(graph, p)

    start, rebuild = split(scope["make_network"]())

    def loss(params, batch):
        return scope["cross_entropy"](rebuild(params)(batch[0]), batch[1])

    plain = run(name, "A plain loop", params=start, loss=loss)
    assert_same(name, split(scope["network"])[0], plain["params"])


@every_optimizer
def test_mixed_precision_reaches_the_same_loss(name):
    start, mixed, plain = (
        float(scope["loss"](scope["params"], scope["batches"][0]))
        for scope in (
            run(name),
            run(name, "Mixed precision"),
            run(name, "A plain loop"),
        )
    )
    assert start - mixed == pytest.approx(start - plain, rel=0.02)
    assert mixed < start


@pytest.mark.usefixtures("x64")
def test_two_processes(tmp_path):
    script = f"""
{RECIPES["Several processes"]}
from jax.experimental.multihost_utils import process_allgather
from tests.contract.optimizers import OPTIMIZERS
from tests.helpers import flat
assert (jax.process_count(), jax.device_count()) == (2, 2)
results = {{}}
for name in {LARGE!r}:
    exec({RECIPES["Set-up"]!r})
    tx = OPTIMIZERS[name]()
    exec({RECIPES[SHARDED]!r})
    results[name] = flat(process_allgather(params, tiled=True))
np.savez(sys.argv[4], **results)
"""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    environment |= {
        "JAX_ENABLE_X64": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script, address, "2", index, tmp_path / index],
            cwd=ROOT,
            env=environment,
        )
        for index in "01"
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for index in "01":
        with np.load(tmp_path / f"{index}.npz") as results:
            for name in LARGE:
                assert_same(name, results[name], plain_result(name))


@pytest.mark.parametrize(
    "titles",
    [["A plain loop"], ["Split by hand", "Sharded parameters under shard_map"]],
)
def test_the_pages_own_optimizers_train(titles):
    exec(RECIPES["Set-up"], scope := {})
    start = scope["loss"](scope["params"], scope["batches"][0])
    for title in titles:
        exec(RECIPES[title], scope)
    end = scope["loss"](jax.device_get(scope["params"]), scope["batches"][0])
    assert end < 0.9 * start


def test_no_recipe_goes_untested():
    source = read("tests/test_recipes.py")
    assert [title for title in RECIPES if f'"{title}"' not in source] == []


def test_the_diagnostics_example_trains():
    exec(code(read("docs/diagnostics.md")), scope := {})
    assert scope["loss"](scope["params"]) < 1e-3


def test_each_job_in_the_readme_is_short_and_ends_with_the_right_answer():
    jobs = [block for kind, block in blocks(read("README.md")) if kind == "python"]
    trained, minimised, fitted = scopes = {}, {}, {}
    for job, scope in zip(jobs, scopes, strict=True):
        assert len(job.splitlines()) <= 6
        exec(job, scope)
    assert np.mean(trained["net"](trained["x"] / 16).argmax(1) == trained["y"]) > 0.97
    np.testing.assert_allclose(minimised["result"].params, 1, 1e-5)
    best, covariance = optimize.curve_fit(
        lambda t, height, lifetime: height * np.exp(-t / lifetime),
        *(np.asarray(fitted[name], float) for name in ("t", "counts")),
        [1e4, 2e-6],
    )
    fit = fitted["fit"]
    np.testing.assert_allclose(jax.tree.leaves(fit.params), best, 1e-4)
    errors = jax.tree.leaves(fit.standard_errors)
    np.testing.assert_allclose(errors, np.diag(covariance) ** 0.5, 1e-3)

"""Every release's checkpoints open whole, and resume."""

import pickle
import shutil
from pathlib import Path

import chex
import jax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import curvopt
from tests.helpers import flat
from tests.stored import states

ARCHIVES = {
    p.parent.name: p for p in sorted(Path(__file__).parent.glob("*/states.zip"))
}


@pytest.fixture(scope="module", params=ARCHIVES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def folder(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(ARCHIVES[release], folder)
    return folder


@pytest.fixture(scope="module")
def pickled(folder):
    return pickle.loads((folder / "pickle").read_bytes())


def test_every_release_is_pinned():
    assert {"0.1.0", "0.2.0", curvopt.__version__} <= set(ARCHIVES)


def test_pickles_hold_every_class_of_state(release, pickled):
    found = set()
    jax.tree.leaves(pickled, is_leaf=lambda node: found.add(type(node)))
    later = set() if release <= "0.2.0" else {"ScaleByLowRankState", "GaussNewtonState"}
    assert {
        kind.__name__ for kind in found if "curvopt" in kind.__module__
    } == later | {
        "LimitedModelState",
        "QuasiNewtonState",
        "ScaleByAngularGradState",
        "ScaleByElementRocState",
        "ScaleByKroneckerState",
        "ScaleByRocState",
        "SearchState",
        "TrackCurvatureState",
    }


def test_flax_and_orbax_fill_a_fresh_state_with_what_was_pickled(folder, pickled):
    template = {name: states.fresh(name) for name in pickled}
    from_flax = serialization.from_bytes(template, (folder / "flax").read_bytes())
    with ocp.StandardCheckpointer() as checkpointer:
        from_orbax = checkpointer.restore(folder / "orbax", template)

    def by_path(tree):
        leaves = jax.tree.leaves_with_path(jax.device_get(tree))
        return {jax.tree_util.keystr(path): leaf for path, leaf in leaves}

    chex.assert_trees_all_equal_shapes_and_dtypes(by_path(pickled), by_path(template))
    for restored in from_flax, from_orbax:
        chex.assert_trees_all_equal(by_path(restored), by_path(pickled), strict=True)


@pytest.mark.parametrize("name", [n for n in states.CASES if "quasi_newton" in n])
def test_a_search_carries_on_to_the_minimum(pickled, name):
    """Its line search has changed since, so its path has too."""
    before = pickled[name]["state"].step_search.best_value
    soon = states.resumed(name, pickled[name], states.STEPS_AFTER)["state"]
    assert soon.step_search.best_value <= before
    assert soon.step_search.surprises == 0
    assert soon.limited_model.pairs >= pickled[name]["state"].limited_model.pairs
    end = states.resumed(name, pickled[name], 40)["state"]
    assert curvopt.diagnostics(end)["quasi_newton/converged"]
    assert flat(curvopt.best_params(end)) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("name", [n for n in states.CASES if "quasi_newton" not in n])
def test_it_resumes_as_that_release_did(release, folder, pickled, name):
    if name not in pickled:
        pytest.skip(f"{release} had no {name}")
    expected = pickle.loads((folder / "later").read_bytes())[name]
    found = states.resumed(name, pickled[name], states.STEPS_AFTER)["params"]
    # 0.1.0's factors learned from other steps' gradients.
    atol = 2e-3 if release == "0.1.0" and "kronecker" in name else 2e-5
    chex.assert_trees_all_close(flat(found), flat(expected), atol=atol)

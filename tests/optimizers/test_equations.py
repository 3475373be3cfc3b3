"""Whole trajectories and random sequences, against the NumPy transcriptions."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import curvopt
from tests import equations
from tests.helpers import feed, flat, random_tree

pytestmark = pytest.mark.usefixtures("x64")


def falling(step):
    return 0.3 / (1 + np.float64(0.125) * step)


ROC = curvopt.roc, equations.Roc
ANGULAR = curvopt.angulargrad, equations.AngularGrad
CASES = {
    "roc": (*ROC, {}),
    "roc-schedule": (*ROC, {"learning_rate": falling, "weight_decay": 0.1}),
    "roc-nesterov": (*ROC, {"learning_rate": 0.2, "nesterov": True, "momentum": 0.6}),
    "roc-clipped": (*ROC, {"learning_rate": 0.1, "s_min": 0.5, "s_max": 0.6}),
    "roc-leaf": (
        partial(curvopt.roc, granularity="leaf"),
        equations.LeafRoc,
        {"learning_rate": falling},
    ),
    "roc-element": (
        partial(curvopt.roc, granularity="element"),
        equations.ElementRoc,
        {"learning_rate": falling},
    ),
    "cos": (*ANGULAR, {"learning_rate": 0.05}),
    "cos-schedule": (*ANGULAR, {"learning_rate": falling, "weight_decay": 0.1}),
    "tan": (*ANGULAR, {"learning_rate": 0.05, "variant": "tan", "eps": 1e-2}),
    "tan-schedule": (*ANGULAR, {"learning_rate": falling, "variant": "tan", "b1": 0.5}),
}
every_case = pytest.mark.parametrize(
    ("build", "oracle", "options"), CASES.values(), ids=CASES
)


def transcription(oracle, options, params):
    if oracle is equations.LeafRoc:
        return oracle([len(flat(leaf)) for leaf in jax.tree.leaves(params)], **options)
    return oracle(**options)


def gradient(theta):
    return np.linspace(0.5, 2, len(theta)) * theta + 0.3 * np.sin(theta[::-1])


def as_tree(vector):
    return {"a": jnp.reshape(vector[:6], (2, 3)), "b": jnp.asarray(vector[6:])}


def under_pmap(update):
    mapped = jax.pmap(update)

    def call(*arguments):
        result = mapped(*jax.tree.map(lambda x: np.stack([x, x]), arguments))
        return jax.tree.map(lambda x: np.asarray(x)[1], result)

    return call


@every_case
@pytest.mark.parametrize(
    "mode", [lambda f: f, jax.jit, under_pmap], ids=["eager", "jit", "pmap"]
)
def test_trajectories_match(build, oracle, options, mode):
    tx = build(**options)
    update = mode(tx.update)
    for bound in (np.inf, 0.7):
        theta = np.random.default_rng(0).standard_normal(10)
        params = as_tree(theta)
        state, literal = tx.init(params), transcription(oracle, options, params)
        for _ in range(40):
            theta = np.clip(theta + literal(theta, gradient(theta)), -bound, bound)
            updates, state = update(as_tree(gradient(flat(params))), state, params)
            params = optax.apply_updates(params, updates)
            params = optax.tree.clip(params, -bound, bound)
            chex.assert_trees_all_close(flat(params), theta, rtol=0, atol=1e-10)


SHAPES = st.lists(st.integers(1, 4), max_size=4).map(tuple)
TREES = st.recursive(
    SHAPES,
    lambda nodes: (
        st.lists(nodes, min_size=1, max_size=2)
        | st.fixed_dictionaries({"a": nodes, "gap": st.none(), "z": nodes})
    ),
    max_leaves=3,
)
DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


@pytest.mark.parametrize(
    "case",
    ["roc-schedule", "roc-nesterov", "roc-leaf", "roc-element", "cos", "tan-schedule"],
)
@given(
    shapes=TREES,
    dtype=st.sampled_from(DTYPES).map(jnp.dtype),
    sizes=st.lists(st.sampled_from([0, 0.01, 1, 1, 30]), min_size=2, max_size=6),
    seeds=st.lists(st.integers(0, 3), min_size=6, max_size=6),
)
def test_random_sequences_match(case, shapes, dtype, sizes, seeds):
    build, oracle, options = CASES[case]
    pairs = [
        (
            random_tree(shapes, 10 + seeds[-step], dtype),
            optax.tree.scale(size, random_tree(shapes, seeds[step], dtype)),
        )
        for step, size in enumerate(sizes)
    ]
    literal = transcription(oracle, options, pairs[0][0])
    # The result rounds once to its dtype; 1 − β₂ᵗ costs the working dtype more.
    precision = float(jnp.finfo(dtype).eps)
    tolerance = precision if precision > 1e-4 else 2000 * precision
    for pair, updates in zip(pairs, feed(build(**options), pairs)[0], strict=True):
        expected = literal(*map(flat, pair))
        chex.assert_trees_all_equal_shapes_and_dtypes(updates, pair[1])
        np.testing.assert_allclose(
            flat(updates),
            expected,
            rtol=0,
            atol=tolerance * (np.abs(expected).max() + 0.01),
        )

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import curvopt
from curvopt.bench.problems.shapes import TREES
from curvopt.history.sketch import sketch
from tests.helpers import random_tree, traffic, train

SHAPES = [(512, 512), (5003, 64), (64, 5003), (3, 3, 128, 129), (300_001,), (16,) * 5]


def sparse_rows(rng, shape):
    leaf = np.zeros(shape)
    rows = rng.integers(len(leaf), size=20)
    leaf[rows] = rng.standard_normal(leaf[rows].shape)
    return leaf


def rank_one(rng, shape):
    return np.outer(
        rng.random(shape[0]), rng.random(np.prod(shape[1:], dtype=int))
    ).reshape(shape)


def constant(rng, shape):
    return np.ones(shape)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_norms_survive_structure(shape):
    rng = np.random.default_rng(0)
    for make in (constant, *[sparse_rows, rank_one] * 5):
        leaf = jnp.asarray(make(rng, shape))
        assert jnp.sum(sketch(leaf) ** 2) == pytest.approx(
            jnp.sum(leaf**2).item(), rel=0.07
        )


@pytest.mark.parametrize("shape", [(512, 512), (4096, 100), (100, 4096), (30_000, 10)])
def test_one_row_or_column_keeps_its_norm(shape):
    rng = np.random.default_rng(0)
    for line in np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, 7], np.s_[:, -1]:
        leaf = np.zeros(shape, np.float32)
        leaf[line] = rng.standard_normal(leaf[line].shape)
        assert np.sum(sketch(leaf) ** 2) == pytest.approx(np.sum(leaf**2), rel=0.05)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((1024, 512), P("x")),
        ((1024, 512), P(None, "x")),
        ((1001, 512), P(None, "x")),
        ((5000, 64), P("x")),
        ((4096, 128), P(None, "x")),
        ((2, 2, 256, 512), P(None, None, "x")),
        ((300_000,), P("x")),
    ],
    ids=str,
)
def test_sharding_changes_nothing_and_moves_little(shape, spec, kind):
    leaf, mesh = random_tree(shape), jax.make_mesh((4,), ("x",), (kind,))
    expected = np.asarray(sketch(leaf))
    with jax.set_mesh(mesh):
        split = jax.device_put(leaf, spec)
        compiled = jax.jit(sketch).lower(split).compile()
        np.testing.assert_allclose(compiled(split), expected, atol=1e-5)
    assert traffic(compiled) < leaf.size / 10


@pytest.mark.usefixtures("x64")
def test_it_is_linear_and_misses_no_entry():
    a, b = random_tree([(701, 50)] * 2)
    chex.assert_trees_all_close(
        sketch(a - 2 * b), sketch(a) - 2 * sketch(b), atol=1e-12
    )
    for place in (0, 0), (350, 7), (700, 49):
        assert jnp.sum(sketch(jnp.zeros_like(a).at[place].set(3)) ** 2) == 9


def test_small_leaves_stay_exact():
    params = random_tree([(127, 129), (5,)])
    exact, sketched = (
        train(curvopt.roc(history=h), params) for h in ("exact", "sketch")
    )
    chex.assert_trees_all_equal(sketched, exact)


@pytest.mark.parametrize("tree", ["resnet50", "gpt2"])
def test_state_is_about_half_of_adams(tree):
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in TREES[tree]()]
    ours, adams = (
        sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(tx.init, params)))
        for tx in (curvopt.roc(history="sketch"), optax.adam(0.1))
    )
    assert ours <= 0.55 * adams

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import FrozenDict

from tests.contract.optimizers import needs_a_rate
from tests.helpers import bowl, bowl_grads, flat, random_tree, repeat, stepper, train

close = chex.assert_trees_all_close


def parabola(point):
    target = jnp.array([1.0, -1, 1]), jnp.array([[3.0, -2], [1, 4]])
    return optax.tree.sub(point, target)


def valley(point):
    return 1 - point[0], 10 * (point[1] - point[0] ** 2)


@pytest.mark.parametrize(
    ("residuals", "start"),
    [(parabola, ([-1.0, 10, 1], [[0.0, 0], [0, 0]])), (valley, (0.0, 0.0))],
    ids=["parabola", "rosenbrock"],
)
def test_converges_as_optax_requires_of_its_own(optimizer, residuals, start):
    def loss(point):
        return optax.tree.norm(residuals(point), squared=True)

    tx, start = optimizer(), tuple(map(jnp.array, start))
    step = stepper(tx, jax.grad(loss), loss, residual_fn=residuals)
    end, _ = jax.lax.fori_loop(
        0, 30_000, lambda _, c: step(*c), (start, tx.init(start))
    )
    assert loss(end) < 1e-3


def test_any_place_in_a_chain(optimizer, params):
    tx = optax.chain(optax.scale(2.0), optimizer(), optax.scale(0.5))
    halved = optimizer()

    def by_hand(params, state):
        grads = optax.tree.scale(2.0, bowl_grads(params))
        updates, state = halved.update(grads, state, params, value=bowl(params))
        return optax.tree.add_scale(params, 0.5, updates), state

    expected, _ = repeat(jax.jit(by_hand), params, halved.init(params), 5)
    close(train(tx, params)[0], expected, atol=1e-5)


def test_masked_and_partitioned_groups_are_independent(optimizer, params):
    if "search" in optimizer.traits:
        pytest.skip("its groups share one loss, so each sees the others' steps")
    alone = {key: train(optimizer(), leaf)[0] for key, leaf in params.items()}
    masked = optax.masked(optimizer(), {"w": True, "b": False})
    close(train(masked, params)[0]["w"], alone["w"], atol=1e-5)
    groups = {label: optimizer() for label in ("first", "second", "empty")}
    partitioned = optax.partition(groups, {"w": "first", "b": "second"})
    close(train(partitioned, params)[0], alone, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_multi_steps(optimizer, params, dtype):
    params = optax.tree.cast(params, dtype)
    accumulated, _ = train(optax.MultiSteps(optimizer(), 2), params, 6)
    expected, _ = train(optimizer(), params, 3)
    chex.assert_trees_all_equal_dtypes(accumulated, params)
    close(
        flat(accumulated),
        flat(expected),
        atol=1e-5,
        rtol=2 * jnp.finfo(dtype).eps.item(),
    )


def test_apply_if_finite_leaves_the_state_untouched(optimizer, params):
    tx = optax.apply_if_finite(optimizer(), 3)
    params, state = train(tx, params)
    grads = bowl_grads(params) | {"b": jnp.full(8, jnp.nan)}
    updates, after = jax.jit(tx.update)(grads, state, params, value=1.0)
    chex.assert_trees_all_equal(after.inner_state, state.inner_state)
    assert not flat(updates).any()


def test_inject_hyperparams(optimizer, params):
    injected, state = train(optimizer.injected()(weight_decay=0.1), params)
    expected, expected_state = train(optimizer(weight_decay=0.1), params)
    close(
        (injected, state.inner_state), (expected, expected_state), atol=1e-5, rtol=1e-3
    )


def test_inject_hyperparams_in_half_precision(optimizer, params):
    params = optax.tree.cast(params, jnp.bfloat16)
    injected, _ = train(optimizer.injected(hyperparam_dtype=jnp.float32)(), params)
    close(flat(injected), flat(train(optimizer(), params)[0]), rtol=0.01, atol=1e-4)


def test_structure_ignores_float_values(optimizer, params):
    plain = optimizer(0.0, eps=0.0, weight_decay=0.0)
    other = optimizer(optax.constant_schedule(0.1), eps=0.5, weight_decay=0.5)
    chex.assert_trees_all_equal(plain.init(params), other.init(params))


def test_unknown_keywords_are_ignored(optimizer, params):
    tx = optimizer()
    arguments = bowl_grads(params), tx.init(params), params
    chex.assert_trees_all_equal(
        tx.update(*arguments, value=1.0, what="ever"), tx.update(*arguments, value=1.0)
    )


@pytest.mark.usefixtures("x64")
def test_every_kind_of_rate(optimizer, params):
    needs_a_rate(optimizer)

    def result(rate):
        tx = optimizer(rate, weight_decay=0.1)
        return tx.update(bowl_grads(params), tx.init(params), params)

    expected = result(0.1)
    rates = np.float64(0.1), np.array(0.1), jnp.float64(0.1), lambda _: jnp.float64(0.1)
    for found in [*map(result, rates), jax.jit(result)(jnp.float64(0.1))]:
        chex.assert_trees_all_equal_dtypes(found, expected)
        close(found[0], expected[0], atol=1e-6)


def test_tree_map_params_finds_all_large_state(optimizer, params):
    tx = optimizer()
    names = {key: key for key in params}
    named = optax.tree_map_params(tx, lambda _, key: key, tx.init(params), names)
    leaves = jax.tree.leaves(named)
    others = {leaf.shape for leaf in leaves if not isinstance(leaf, str)}
    # quasi_newton's small matrices over its pairs, and its dense one, span the tree.
    spanning = {(2,), (2, 2), (8,), (8, 8), (32, 32)}
    assert others - (spanning if "search" in optimizer.traits else set()) == {()}
    assert {leaf for leaf in leaves if isinstance(leaf, str)} == set(params)


class Pair(NamedTuple):
    left: Any
    right: Any


def test_odd_trees(optimizer):
    scalar, vector, row, kernel, empty = random_tree(
        [(), (3,), (1, 4), (2, 2, 3, 2), (0, 3)]
    )
    odd = FrozenDict(
        a=Pair(scalar, None), b={"c": vector, "d": row, "e": [kernel, empty]}
    )
    trained, _ = train(optimizer(), odd)
    chex.assert_trees_all_equal_shapes_and_dtypes(trained, odd)
    close(
        flat(trained),
        flat(train(optimizer(), [scalar, vector, row, kernel])[0]),
        atol=1e-6,
    )
    assert bowl(trained) < bowl(odd)


def test_params_may_hold_what_has_no_gradient(optimizer, params):
    # Equinox users pass the whole model, with its functions and integers.
    tx, arrays = optimizer(weight_decay=0.1), params | {"f": None, "n": None}
    arguments = bowl_grads(arrays), tx.init(arrays)
    whole = tx.update(*arguments, params | {"f": jnp.tanh, "n": 3}, value=1.0)
    chex.assert_trees_all_equal(whole, tx.update(*arguments, arrays, value=1.0))

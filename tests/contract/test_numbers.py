import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.contract.optimizers import needs_a_rate, needs_gradients
from tests.helpers import bowl, bowl_grads, feed, flat, random_tree, stepper, train


@pytest.mark.usefixtures("x64")
def test_a_mixed_tree_keeps_each_dtype(optimizer):
    dtypes = "float16", "bfloat16", "float32", "float64", "complex64"
    params = {dtype: random_tree((3,), dtype=jnp.dtype(dtype)) for dtype in dtypes}
    tx = optimizer(0.05, weight_decay=0.01)
    trained, state = train(tx, params, 10)
    chex.assert_trees_all_equal_dtypes(
        tx.update(params, state, trained, value=1.0)[0], params
    )
    assert all(bowl(trained[dtype]) < bowl(params[dtype]) for dtype in dtypes)


@pytest.mark.usefixtures("x64")
def test_float32_stays_float32(optimizer, params):
    dtypes = {leaf.dtype.name for leaf in jax.tree.leaves(train(optimizer(), params))}
    assert dtypes - {"bool"} == {"float32", "int32"}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_half_precision_rounds_only_the_result(optimizer, dtype, size):
    needs_a_rate(optimizer)
    tx = optimizer(0.1, weight_decay=1e-3)
    half = [
        (random_tree((8,), i, dtype), size * random_tree((8,), i // 2, dtype))
        for i in range(6)
    ]
    found, _ = feed(tx, half)
    expected, _ = feed(tx, optax.tree.cast(half, jnp.float32))
    assert np.isfinite(flat(found)).all()
    chex.assert_trees_all_close(
        flat(found), flat(expected), rtol=jnp.finfo(dtype).eps.item(), atol=1e-7
    )


def test_gradients_may_be_narrower_or_wider_than_params(optimizer, params):
    half = optax.tree.cast(params, jnp.bfloat16)
    for values, grads in ((params, half), (half, params)):
        updates, state = feed(optimizer(), [(values, grads)] * 2)
        chex.assert_trees_all_equal_dtypes(updates[1], grads)
        chex.assert_trees_all_equal_dtypes(state, optimizer().init(values))


@pytest.mark.usefixtures("x64")
def test_a_complex_number_is_two_coordinates(optimizer):
    needs_gradients(optimizer)

    def as_reals(z):
        return jnp.concatenate([z.real, z.imag])

    pairs = [tuple(random_tree([(4,), (4,)], seed, complex)) for seed in range(4)]
    found, _ = feed(optimizer(), pairs)
    expected, _ = feed(optimizer(), jax.tree.map(as_reals, pairs))
    chex.assert_trees_all_close(jax.tree.map(as_reals, found), expected, rtol=1e-12)


@pytest.mark.parametrize(("dtype", "eps"), [("float16", 1e-8), ("float32", 0.0)])
def test_extreme_gradients_give_finite_updates(optimizer, params, dtype, eps):
    largest, tiny = float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).tiny)
    tx = optimizer(eps=eps)
    update = jax.jit(tx.update)
    params = optax.tree.cast(params, dtype)
    start = tx.init(params)
    for sizes in (
        [0, 0, 0],
        [tiny, -tiny, tiny**0.5, 0],
        [largest, largest, -largest, 0, largest**0.5, 1],
        [1, -1, 1, -1],
    ):
        state = start
        for step, size in enumerate(sizes):
            grads = optax.tree.full_like(params, size)
            updates, state = update(
                grads, state, optax.tree.scale(step, params), value=-1.0 * step
            )
            assert np.isfinite(flat(updates)).all(), (sizes, step)


def test_a_gradient_unchanged_for_30000_steps(optimizer):
    needs_gradients(optimizer)
    tx, grads = optimizer(), jnp.array([0.0, 1e-20, 1.0, -1e3])
    step = stepper(tx, lambda _: grads, grads.dot)
    start = jnp.zeros(4), tx.init(grads)
    end, _ = jax.lax.fori_loop(0, 30_000, lambda _, carry: step(*carry), start)
    assert np.isfinite(end).all()
    assert end[0] == 0
    assert end[2] < -1 < 1 < end[3]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_gradient_shows(optimizer, params, bad):
    tx = optimizer()
    params, state = train(tx, params)
    grads = bowl_grads(params)
    grads["w"] = grads["w"].at[0, 0].set(bad)
    updates, state = tx.update(grads, state, params, value=bowl(params))
    if "search" in optimizer.traits:
        assert np.isfinite(flat((updates, state))).all()
    else:
        assert not np.isfinite(updates["w"][0, 0])


def test_a_masked_logit_spoils_no_update(optimizer):
    params, grads = jnp.array([-jnp.inf, 1.5]), jnp.array([0.0, 1.0])
    updates, _ = feed(optimizer(), [(params, grads)] * 3)
    assert all(update[0] == 0 and -1 < update[1] < 0 for update in updates)


def test_gradients_too_large_for_the_history_do_no_lasting_harm(optimizer):
    params = jnp.ones(2, jnp.float16)
    _, state = feed(
        optimizer(), [(params, jnp.full(2, g)) for g in (1e6, 1e6, 1.0, 2.0)]
    )
    assert np.isfinite(flat(state)).all()


def test_counters_saturate(optimizer, params):
    tx, top = optimizer(), np.iinfo(np.int32).max
    params, state = train(tx, params)
    state = optax.tree.set(state, count=jnp.int32(top))
    updates, state = tx.update(bowl_grads(params), state, params, value=bowl(params))
    assert {int(n) for _, n in optax.tree.get_all_with_path(state, "count")} == {top}
    assert np.isfinite(flat((updates, state))).all()

import logging

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export

from tests.helpers import bowl, bowl_grads, flat, random_tree, repeat, stepper, train


def scanned(tx, params, steps=5, *objective):
    step = stepper(tx, *objective)
    start = params, tx.init(params)
    return jax.lax.scan(lambda carry, _: (step(*carry), None), start, length=steps)[0]


@pytest.mark.usefixtures("x64")
def test_eager_scan_and_cond_agree_with_jit(optimizer, params):
    tx, params = optimizer(), optax.tree.cast(params, float)
    step = stepper(tx)
    maybe = jax.jit(
        lambda *carry: jax.lax.cond(carry[0]["b"][0] < 99, step, lambda *c: c, *carry)
    )
    expected, _ = train(tx, params)
    for found, _ in (
        repeat(step, params, tx.init(params), 5),
        scanned(tx, params),
        repeat(maybe, params, tx.init(params), 5),
    ):
        chex.assert_trees_all_close(found, expected, rtol=0, atol=1e-9)


@pytest.mark.usefixtures("x64")
def test_vmap_over_problems_and_hyperparameters(optimizer, params):
    params = optax.tree.cast(params, float)

    def solve(size, rate, eps):
        tx = optimizer(rate, eps=eps, weight_decay=rate)
        return scanned(tx, optax.tree.scale(size, params))[0]

    settings = np.array([[1, 0.01, 1e-8], [2, 0.03, 1e-2]])
    together = jax.jit(jax.vmap(solve))(*settings.T)
    apart = jax.tree.map(lambda *x: np.stack(x), *map(jax.jit(solve), *settings.T))
    chex.assert_trees_all_close(together, apart, atol=1e-9)


@pytest.mark.usefixtures("x64")
def test_state_keeps_its_types(optimizer, params):
    params |= {"weak": jnp.asarray(1.0), "half": jnp.ones(2, jnp.float16)}
    tx = optimizer(np.float64(0.01), eps=np.float64(1e-8))
    state = tx.init(params)

    def types(tree):
        return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)

    assert types(jax.eval_shape(tx.init, params)) == types(state)
    assert types(jax.eval_shape(stepper(tx), params, state)[1]) == types(state)
    assert types(tx.update(params, state, params, value=1.0)[1]) == types(state)


def test_it_can_be_debugged_without_jit(optimizer):
    params = random_tree((2, 2))
    with jax.disable_jit():
        found, _ = train(optimizer(), params, 1)
    assert bowl(found) < bowl(params)


def test_init_takes_shapes(optimizer, params):
    shapes = jax.eval_shape(lambda: params)
    chex.assert_trees_all_equal(
        optimizer().init(shapes), optimizer().init(optax.tree.zeros_like(params))
    )


def test_one_trace_serves_every_step(optimizer, params):
    tx = optimizer()
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(stepper(tx), n=1))
    repeat(step, params, tx.init(params), 3)


@pytest.mark.parametrize("injected", [False, True])
def test_eager_calls_stop_compiling(optimizer, params, injected, caplog):
    tx = optimizer.injected()() if injected else optimizer()
    carry = repeat(stepper(tx), params, tx.init(params), 2)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        repeat(stepper(tx), *carry, 2)
        assert not caplog.records
        jax.jit(lambda x: x + 1)(1)
        assert caplog.records


def test_no_buffer_is_shared(optimizer, params):
    tx, grads = optimizer(), bowl_grads(params)
    first = tx.init(params)
    updates, second = tx.update(grads, first, params, value=1.0)
    for state in (first, second):
        leaves = jax.tree.leaves((params, grads, state))
        assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves)
    expected = flat(tx.update(grads, second, params, value=0.0)[0])
    donating = jax.jit(tx.update, donate_argnums=(0, 1))
    chex.assert_trees_all_close(
        flat(donating(grads, second, params, value=0.0)[0]), expected, atol=1e-6
    )
    assert np.isfinite(flat(updates)).all()


def test_meta_gradients_are_finite_even_without_eps(optimizer, params):
    @jax.jit
    @jax.grad
    def meta_gradient(knobs):
        rate, start, slope, bend = knobs

        def gradient(point):
            return jax.tree.map(lambda x: slope + bend * x, point)

        def loss(point):
            return sum(jnp.sum(x * (slope + bend * x / 2)) for x in point.values())

        return bowl(scanned(optimizer(rate, eps=0.0), start, 4, gradient, loss)[0])

    for slope, bend in [(0.0, 0.0), (1.0, 0.0), (0.0, 1.0)]:
        assert np.isfinite(flat(meta_gradient((0.01, params, slope, bend)))).all()


@pytest.mark.usefixtures("x64")
def test_meta_gradients_match_finite_differences(optimizer):
    start = random_tree((5,))
    loss = jax.jit(lambda rate: bowl(scanned(optimizer(rate), start + rate)[0]))
    slope = (loss(0.05 + 1e-6) - loss(0.05 - 1e-6)) / 2e-6
    assert jax.grad(loss)(0.05) == pytest.approx(float(slope), rel=1e-5)


@pytest.mark.parametrize(
    ("dtype", "weight_decay"), [("float32", 0.0), ("float32", 0.1), ("bfloat16", 0.1)]
)
def test_a_donated_step_needs_no_large_temporaries(optimizer, dtype, weight_decay):
    shapes = [(2048, 1024), (1001, 2048), (3, 3, 512, 512), (512,)]
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    tx = optimizer(weight_decay=weight_decay)

    def step(params, state, grads):
        return stepper(tx, lambda _: grads, lambda _: 1.0)(params, state)

    state = jax.eval_shape(tx.init, params)
    compiled = (
        jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    )
    float32_bytes = 4 * sum(leaf.size for leaf in params)
    allowed = 2.2 if "copies" in optimizer.traits else 0.1
    if "search" in optimizer.traits:
        allowed = 15  # Working vectors, but no copy of its stored ones.
    if "residuals" in optimizer.traits:
        allowed = 35  # The sketch and its making, and conjugate gradients.
    if "factors" in optimizer.traits:
        allowed = 10
    assert compiled.memory_analysis().temp_size_in_bytes < allowed * float32_bytes


def test_lowers_for_accelerators(optimizer, params):
    params |= {"half": jnp.ones((4, 4), jnp.bfloat16)}
    tx = optimizer(weight_decay=0.1)
    exported = export.export(jax.jit(stepper(tx)), platforms=["cuda", "tpu"])(
        params, tx.init(params)
    )
    text = exported.mlir_module()
    assert exported.platforms == ("cuda", "tpu")
    # A matrix product would run in lower precision there unless it asked otherwise.
    assert all(
        "HIGHEST" in line for line in text.splitlines() if "hlo.dot_general" in line
    )

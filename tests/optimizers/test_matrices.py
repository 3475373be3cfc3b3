"""What `kronecker` and `low_rank` must both do, since they mix a matrix's entries."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import curvopt
from tests.helpers import flat, message_sizes, random_tree, repeat, stepper, train

both = pytest.mark.parametrize("build", [curvopt.kronecker, curvopt.low_rank])


def descend(tx, shape, gradient, steps):
    """The errors at the end. `gradient` is a function of the errors and the step."""
    target = random_tree(shape)

    def step(carry, i):
        params, state = carry
        updates, state = tx.update(gradient(params - target, i), state, params)
        return (params + updates, state), None

    start = jnp.zeros(shape), tx.init(target)
    return jax.lax.scan(step, start, jnp.arange(steps))[0][0] - target


@both
@pytest.mark.parametrize(
    ("shape", "live"),
    [
        ((32, 32), np.random.default_rng(0).random((32, 32)) < 0.5),
        ((60, 8), np.arange(60)[:, None] % 3 > 0),
        ((4, 8, 8), np.arange(4)[:, None, None] != 2),
    ],
    ids=["mask", "unseen tokens", "unused expert"],
)
def test_entries_that_never_have_a_gradient_stay(build, shape, live):
    tx = build(optax.linear_schedule(0.1, 0, 500))
    errors = descend(tx, shape, lambda error, _: live * error, 500)
    live = np.broadcast_to(live, shape)
    assert not (errors + random_tree(shape))[~live].any()
    assert np.abs(errors[live]).max() < 1e-2


@both
def test_momentum_carries_a_rare_row_on(build):
    tx, grads = build(0.1), random_tree((6, 4))
    _, state = tx.update(grads, tx.init(grads))
    updates, _ = tx.update(grads.at[2].set(0), state)
    assert updates[2].all()


@both
@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 16, 16), 0), ((16, 16, 4), 2), ((4, 3, 8, 8), 0)]
)
def test_quiet_slices_train(build, shape, axis):
    scales = np.float32([1, 0.1, 0.01, 0.001]).reshape(
        -1, *[1] * (len(shape) - axis - 1)
    )
    tx = build(optax.linear_schedule(0.05, 0, 600))
    assert np.abs(descend(tx, shape, lambda e, _: scales * e, 600)).max() < 1e-3


@both
@pytest.mark.parametrize("at", [0, 60])
@pytest.mark.parametrize("size", [1e6, 1e30])
def test_spikes_do_not_stall_their_matrix(build, at, size):
    def spiked(error, step):
        return error.at[(3, 9), (4, 1)].add(size * (step == at))

    errors = descend(build(optax.linear_schedule(0.1, 0, 300)), (32, 32), spiked, 300)
    assert np.sum(errors**2) < 1e-3


@both
@pytest.mark.parametrize("gap", [700, 1500])
def test_a_gradient_after_a_long_silence_takes_its_step(build, gap):
    def lone(_, step):
        return 0.01 * random_tree((32, 32), 1) * ((step == 0) | (step == gap))

    before, after = (descend(build(0.1), (32, 32), lone, n) for n in (gap, gap + 1))
    assert np.std(after - before) > 0.03


@both
def test_gradients_that_all_grow_are_soon_followed(build):
    def growing(error, step):
        return jnp.where(step < 20, 1e-6, 1e3) * error

    errors = descend(build(optax.linear_schedule(0.1, 0, 300)), (16, 16), growing, 300)
    assert np.sum(errors**2) < 1e-3


@both
@pytest.mark.slow
@pytest.mark.usefixtures("x64", "eight_devices")
def test_sharded_steps_gather_no_matrix(build):
    cases = [
        ((768, 1024), P("x")),
        ((1024, 768), P(None, "x")),
        ((3, 3, 256, 256), P(None, None, "x")),
        ((3, 3, 256, 256), P(None, None, None, "x")),
        ((512, 8, 96), P(None, "x")),
    ]
    mesh, tx = jax.make_mesh((4,), ("x",), (AxisType.Auto,)), build(0.01)
    for shape, spec in cases:
        whole = jax.ShapeDtypeStruct(shape, float, sharding=NamedSharding(mesh, spec))
        compiled = jax.jit(stepper(tx)).lower(whole, tx.init(whole)).compile()
        largest = max(message_sizes(compiled))
        if build is curvopt.low_rank:
            assert largest <= 16 * 2304, shape
        else:
            factors = jax.tree.leaves(jax.eval_shape(tx.init, whole)[0][3:5])
            assert largest <= max(whole.size / 4, *(f.size for f in factors)), shape


@both
@pytest.mark.usefixtures("x64", "eight_devices")
def test_a_kernel_sharded_on_an_inner_axis_matches_one_device(build):
    params, tx = random_tree((3, 3, 16, 12)), build(0.01)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    placed = jax.device_put(params, NamedSharding(mesh, P(None, None, "x")))
    step = jax.jit(stepper(tx))
    found, _ = repeat(
        lambda *c: jax.block_until_ready(step(*c)), placed, tx.init(placed), 5
    )
    assert found.sharding.is_equivalent_to(placed.sharding, 4)
    chex.assert_trees_all_close(flat(found), flat(train(tx, params)[0]), atol=1e-8)


def test_kronecker_decomposes_only_inside_a_branch_under_vmap():
    tx, grads = curvopt.kronecker(0.1), jnp.ones((3, 4, 4))
    program = jax.make_jaxpr(jax.vmap(tx.update))(grads, jax.vmap(tx.init)(grads))

    def unconditional(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            if "jaxpr" in equation.params:
                yield from unconditional(equation.params["jaxpr"])

    assert "eigh" in str(program)
    assert list(unconditional(program)).count("cond") == 2
    assert "eigh" not in unconditional(program)


def test_low_rank_never_branches_on_an_accelerator():
    tx, params = curvopt.low_rank(0.1), [jnp.ones((600, 600))] * 2
    traced = jax.jit(tx.update).trace(params, tx.init(params))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" in text
    # A case with one branch is all that remains of the choice of platform.
    assert not re.search(r"stablehlo\.(while|if)|\}, \{", text)

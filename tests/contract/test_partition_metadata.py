"""Params in Flax's boxes, whose axis names tell Flax how to shard the state."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType

from tests.helpers import bowl, flat, random_tree, stepper, train

pytestmark = pytest.mark.usefixtures("x64", "eight_devices")
# Sketches and factors of these kernels have axes that the devices cannot share.
SHAPES = {"kernel": (28, 600), "bias": (8,)}
NAMES = {"kernel": ("fsdp", "model"), "bias": ("fsdp",)}
STEPS = 4


@pytest.fixture
def params(x64, optimizer):
    small = {"kernel": (4, 6)} if "dense" in optimizer.traits else {}
    return random_tree(SHAPES | small)


@pytest.fixture
def mesh():
    return jax.make_mesh((4, 2), tuple(NAMES["kernel"]), (AxisType.Auto,) * 2)


def assert_follows(state, kernel):
    """All state that ends in the kernel's shape is sharded as the kernel is."""
    alike = [x for x in jax.tree.leaves(state) if x.shape[-2:] == kernel.shape]
    pieces = {x.sharding.shard_shape(x.shape)[-2:] for x in alike}
    assert pieces == {(kernel.shape[0] // 4, kernel.shape[1] // 2)}


def test_linen(optimizer, params, mesh):
    tx = optimizer()

    def create():
        boxed = {key: nn.Partitioned(x, NAMES[key]) for key, x in params.items()}
        return TrainState.create(apply_fn=None, params=boxed, tx=tx)

    shardings = nn.get_sharding(jax.eval_shape(create), mesh)

    @functools.partial(jax.jit, in_shardings=(shardings,), out_shardings=shardings)
    def step(state):
        if "search" not in optimizer.traits:
            return state.apply_gradients(grads=jax.grad(bowl)(state.params))
        # That method cannot forward `value`.
        params, opt_state = stepper(tx)(state.params, state.opt_state)
        return state.replace(params=params, opt_state=opt_state)

    state = jax.jit(create, out_shardings=shardings)()
    for _ in range(STEPS):
        state = jax.block_until_ready(step(state))
    assert_follows(state.opt_state, params["kernel"])
    expected, _ = train(tx, params, STEPS)
    chex.assert_trees_all_close(flat(state.params), flat(expected), atol=1e-9)


def test_nnx(optimizer, params, mesh):
    class Layer(nnx.Module):
        def __init__(self):
            for key, x in params.items():
                value = nnx.with_partitioning(jnp.array, NAMES[key])(x.tolist())
                setattr(self, key, nnx.Param(value))

    @nnx.jit
    def step(layer, trainer):
        value, grads = nnx.value_and_grad(lambda layer: bowl(nnx.state(layer)))(layer)
        trainer.update(layer, grads, value=value)

    with jax.set_mesh(mesh):
        layer = Layer()
        trainer = nnx.Optimizer(layer, optimizer(), wrt=nnx.Param)
        assert_follows(trainer.opt_state, params["kernel"])
        for _ in range(STEPS):
            step(layer, trainer)
            jax.block_until_ready(nnx.state(trainer))
        state = nnx.state(trainer)
        # Flax restores a checkpoint to these shardings.
        jax.device_put(state, nnx.get_named_sharding(state, mesh))
    expected, _ = train(optimizer(), params, STEPS)
    chex.assert_trees_all_close(flat(nnx.state(layer)), flat(expected), atol=1e-9)

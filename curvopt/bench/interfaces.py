"""One optimizer step, through each way in which users call it."""

import time
from collections.abc import Callable
from typing import Any, Literal

import jax
import optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from curvopt.core.trees import Tree

Interface = Literal["jit", "eager", "flax", "sharded"]


def place(tree: Tree, interface: Interface) -> Tree:
    """For "sharded", splits each large leaf's last axis over all devices."""
    if interface != "sharded":
        return jax.device_put(tree)
    mesh = Mesh(jax.devices(), ("devices",))

    def sharding(leaf: jax.Array) -> NamedSharding:
        split = leaf.ndim > 1 and leaf.shape[-1] % mesh.size == 0
        spec = (*[None] * (leaf.ndim - 1), "devices") if split else ()
        return NamedSharding(mesh, PartitionSpec(*spec))

    return jax.device_put(tree, jax.tree.map(sharding, tree))


def tree_bytes(tree: Tree) -> int:
    """The memory that a tree's arrays take."""
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


class Stepper:
    """Applies the same gradients at each call, donating params and state if jitted.

    Attributes:
      costs: State bytes and, where there is a compiled program, its temporary bytes
        and the seconds to trace and compile it.
    """

    def __init__(
        self,
        tx: optax.GradientTransformation,
        params: Tree,
        grads: Tree,
        interface: Interface,
    ) -> None:
        def plain_step(carry: Any, grads: Tree) -> Any:
            updates, state = tx.update(grads, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        def flax_step(carry: TrainState, grads: Tree) -> TrainState:
            return carry.apply_gradients(grads=grads)

        self._grads = grads
        self._carry: Any
        self._step: Callable[..., Any]
        if interface == "flax":
            self._carry = TrainState.create(apply_fn=None, params=params, tx=tx)
            self._step, state = flax_step, self._carry.opt_state
        else:
            state = tx.init(params)
            self._step, self._carry = plain_step, (params, state)
        self.costs: dict[str, float] = {"state_bytes": tree_bytes(state)}
        if interface == "eager":
            return
        start = time.perf_counter()
        self._step = jax.jit(self._step, donate_argnums=0)
        memory = self._step.lower(self._carry, grads).compile().memory_analysis()
        self.costs["compile_seconds"] = time.perf_counter() - start
        self.costs["temporary_bytes"] = memory.temp_size_in_bytes  # type: ignore[union-attr]

    def __call__(self) -> Any:
        self._carry = self._step(self._carry, self._grads)
        return self._carry

"""Branches that are seldom taken, and stay cheap under `vmap`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from curvopt.core.trees import Tree


def when(
    condition: jax.Array, then: Callable[[], Tree], otherwise: Callable[[], Tree]
) -> Tree:
    """`jax.lax.cond`, but under `vmap` it skips `then` unless some member needs it."""
    return jax.lax.cond(
        for_any_member(condition),
        lambda: optax.tree.where(condition, then(), otherwise()),
        otherwise,
    )


def changed_if(condition: jax.Array, change: Callable[[Tree], Tree], old: Tree) -> Tree:
    """`change(old)` if the condition holds, and otherwise `old`, as `when` does."""
    return when(condition, lambda: change(old), lambda: old)


def either(
    condition: jax.Array, then: Callable[[], Tree], otherwise: Callable[[], Tree]
) -> Tree:
    """As `when`, for two branches that are both worth skipping."""
    first = _or_zeros(condition, then)
    return when(~condition, otherwise, lambda: first)


def first_of(*cases: tuple, otherwise: int) -> jax.Array:
    """The integer of the first (condition, integer) that holds."""
    chosen = jnp.int32(otherwise)
    for holds, value in reversed(cases):
        chosen = jnp.where(holds, jnp.asarray(value, jnp.int32), chosen)
    return chosen


def unfused(function: Callable[[Tree], Tree], operand: Tree) -> Tree:
    """`function(operand)`, in a branch that is always taken, though XLA cannot know it.

    Nothing is fused across a branch. On a CPU, `optimization_barrier` is gone by then.
    """
    witness = jax.tree.leaves(operand)[0].sum()
    return _or_zeros((witness != -1) | (witness < 0), lambda: function(operand))


def _or_zeros(condition: jax.Array, then: Callable[[], Tree]) -> Tree:
    then = jax.jit(then)  # So that it is traced only once.
    blank = jax.eval_shape(then)
    return jax.lax.cond(
        for_any_member(condition), then, lambda: optax.tree.zeros_like(blank)
    )


@jax.custom_batching.custom_vmap
def for_any_member(condition: jax.Array) -> jax.Array:
    """The condition, or under `vmap` whether it holds for any member."""
    return condition


@for_any_member.def_vmap
def _reduce_members(size: int, batched: list, condition: jax.Array) -> tuple:
    return for_any_member(condition.any(0) if batched[0] else condition), False

"""Like leaves as one array, in forms that XLA compiles quickly."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from curvopt.core.trees import Tree

_FEWEST, _LARGEST = 4, 2**18


def pays(number: int, leaf: jax.Array) -> bool:
    """Whether to stack such leaves, which shortens compilation but copies them."""
    return number >= _FEWEST and leaf.size <= _LARGEST


def mapped(
    function: Callable[..., Tree], arguments: Sequence[Tree], counter: jax.Array
) -> list[Tree]:
    """`function(*each)` for each tuple of like arguments, in one batched call."""
    if len(arguments) == 1:
        return [function(*arguments[0])]
    return unstack(jax.vmap(function)(*stack(arguments)), len(arguments), counter)


def stack(trees: Sequence[Tree]) -> Tree:
    """Stacks each leaf along a new first axis, in one operation however many."""
    return jax.tree.map(
        lambda *parts: jax.lax.concatenate([part[None] for part in parts], 0), *trees
    )


def unstack(stack: Tree, length: int, counter: jax.Array) -> list[Tree]:
    """The slices of each leaf's first axis, all from one compiled kernel.

    XLA compiles a kernel for each offset that it knows. So each is looked up in a
    table, at a row that a traced, non-negative `counter` makes zero.
    """
    row = (counter < 0).astype(np.uint32)
    return [_slice(stack, np.array([i, 0], np.uint32), row) for i in range(length)]


@jax.jit
def _slice(stack: Tree, table: jax.Array, row: jax.Array) -> Tree:
    def take(array: jax.Array, index: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(array, index, keepdims=False)

    offset = take(table, row)
    return jax.tree.map(lambda leaf: take(leaf, offset), stack)

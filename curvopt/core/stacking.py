"""Like leaves as one array, in forms that XLA compiles quickly."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.core.trees import Tree, group_indices

_FEWEST, _LARGEST = 4, 2**18


def batches(leaves: Sequence[jax.Array], kinds: Sequence[Hashable]) -> list[list[int]]:
    """The groups of leaves to update as one. One whose kind is None stays alone.

    Stacking shortens compilation, but copies the state at each step. So it is for
    several real leaves of one kind and shape, of at most 1 MB each.
    """
    keys = (
        i
        if kind is None or leaf.size > _LARGEST or jnp.iscomplexobj(leaf)
        else (kind, leaf.shape, leaf.dtype)
        for i, (leaf, kind) in enumerate(zip(leaves, kinds, strict=True))
    )
    groups = []
    for group in group_indices(keys):
        groups += [group] if len(group) >= _FEWEST else [[i] for i in group]
    return groups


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

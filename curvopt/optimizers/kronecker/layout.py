"""How a leaf of any shape is seen as a stack of matrices, with axes cut in blocks."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from curvopt.history.precision import Tree, for_each_leaf
from curvopt.optimizers import checks

# A longer axis, such as a vocabulary, is left diagonal.
WIDEST = 8192


class Side(NamedTuple):
    """The rows or the columns of a matrix.

    Attributes:
      length: How many there are.
      blocks: How many factors share them, or 0 if they are left diagonal.
      width: Of each factor. The last ones may be padded.
    """

    length: int
    blocks: int
    width: int

    @classmethod
    def cut(cls, length: int, block_size: int) -> "Side":
        """The fewest equal blocks that are no wider than `block_size`."""
        if length > WIDEST:
            return cls(length, 0, 0)
        blocks = math.ceil(length / block_size)
        return cls(length, blocks, math.ceil(length / blocks))

    @property
    def padding(self) -> int:
        """The entries that fill out the blocks."""
        return max(self.blocks * self.width - self.length, 0)


class Layout(NamedTuple):
    """A leaf, as `matrices` real matrices."""

    matrices: int
    rows: Side
    columns: Side

    def view(self, leaf: jax.Array) -> jax.Array:
        """The leaf's matrices, padded to whole blocks."""
        if jnp.iscomplexobj(leaf):
            leaf = jnp.stack([leaf.real, leaf.imag])
        stack = leaf.reshape(self.matrices, self.rows.length, self.columns.length)
        return jnp.pad(
            stack, [(0, 0), (0, self.rows.padding), (0, self.columns.padding)]
        )

    def restore(self, stack: jax.Array, like: jax.Array) -> jax.Array:
        """Undoes `view`."""
        stack = stack[:, : self.rows.length, : self.columns.length]
        if jnp.iscomplexobj(like):
            return jax.lax.complex(*stack.reshape(2, *like.shape))
        return stack.reshape(like.shape)


def layouts(params: Tree, stacked: Any, block_size: int) -> list[Layout]:
    """The layout of each leaf. `stacked` is as the user gave it."""
    leaves = jax.tree.leaves(params)
    counts = _stacked_axes(params, stacked) if leaves else []
    return [_layout(*pair, block_size) for pair in zip(leaves, counts, strict=True)]


def _layout(leaf: jax.Array, stacked: int, block_size: int) -> Layout:
    if stacked > leaf.ndim:
        raise ValueError(
            f"`stacked` gives {stacked} leading axes to a leaf of shape {leaf.shape}. "
            "Give that leaf 0."
        )
    matrices = math.prod(leaf.shape[:stacked]) * (1 + jnp.iscomplexobj(leaf))
    shape = leaf.shape[stacked:]
    # The squarest cut parts inputs from outputs, in convolutions and in attention.
    cuts = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(len(shape) + 1)]
    rows, columns = min(reversed(cuts), key=max)
    if min(matrices, rows - 1, columns - 1) < 1:
        return Layout(matrices, Side(1, 0, 0), Side(rows * columns, 0, 0))
    return Layout(matrices, Side.cut(rows, block_size), Side.cut(columns, block_size))


def _stacked_axes(params: Tree, stacked: Any) -> list[int]:
    prefix = stacked(params) if checks.is_function(stacked) else stacked
    try:
        entries = for_each_leaf(prefix, params, lambda node: node is None)
    except ValueError as error:
        raise ValueError(
            "`stacked` must be a number of leading axes, a prefix of the params tree "
            f"that holds those, or a function that returns one; got {stacked!r}."
        ) from error
    counts = [0 if entry is None else entry for entry in entries]
    for count in counts:
        checks.check_count("stacked", count, least=0)
    return list(map(int, counts))

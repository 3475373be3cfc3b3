"""Block-diagonal factors and bases: their shapes, and products with them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from curvopt.core import sharding
from curvopt.optimizers.matrices import MatrixShape
from curvopt.optimizers.view import View

# A longer axis, such as a vocabulary, gets no factor, unless the other is longer still.
LONGEST_FACTORED = 8192


class Sides[T](NamedTuple):
    """One thing for a matrix's rows, and one for its columns."""

    rows: T
    columns: T


# Each is (matrices, blocks, width, width), or None for a side without a factor.
BlockDiagonals = Sides[jax.Array | None]


class Blocks(NamedTuple):
    """How one side of a matrix is cut.

    Attributes:
      length: Its rows, or its columns.
      number: Of blocks, or 0 if the side has no factor and so keeps its own axes.
      width: Of each block. The last may be padded.
    """

    length: int
    number: int
    width: int

    @classmethod
    def cut(cls, length: int, block_size: int) -> "Blocks":
        """The fewest equal blocks that are no wider than `block_size`."""
        number = math.ceil(length / block_size)
        return cls(length, number, math.ceil(length / number))

    @property
    def unpadded_widths(self) -> list[int]:
        """The entries of each block that are not padding."""
        starts = range(0, self.length, self.width)
        return [min(self.length - start, self.width) for start in starts]


class Layout(NamedTuple):
    """A leaf as matrices, and the blocks of their two sides."""

    shape: MatrixShape
    sides: Sides[Blocks]

    @property
    def factored(self) -> bool:
        """Whether either side has a factor."""
        return any(side.number for side in self.sides)

    @property
    def factor_shapes(self) -> Sides[tuple[int, ...]]:
        """As they are stored: a side without a factor has a scalar."""
        return Sides._make(
            (self.shape.matrices, side.number, side.width, side.width)
            if side.number
            else ()
            for side in self.sides
        )

    def without_factors(self) -> "Layout":
        """That of the same leaf under Nesterov Adam."""
        return self._replace(
            sides=Sides._make(Blocks(s.length, 0, 0) for s in self.sides)
        )

    def repeated(self, times: int) -> "Layout":
        """That of a stack of such leaves."""
        matrices = times * self.shape.matrices
        return self._replace(shape=self.shape._replace(matrices=matrices))


# Eager code asks at every step.
@functools.cache
def layout(shape: MatrixShape, block_size: int) -> Layout:
    """Cuts both sides into blocks, unless the leaf is no matrix."""
    longest = max(LONGEST_FACTORED, min(shape.rows, shape.columns))
    sides = (
        Blocks.cut(n, block_size)
        if shape.rows > 1 and n <= longest
        else Blocks(n, 0, 0)
        for n in (shape.rows, shape.columns)
    )
    return Layout(shape, Sides._make(sides))


def into_bases(x: jax.Array, view: View, bases: BlockDiagonals) -> jax.Array:
    """Pᵀ X Q for each of a real leaf's matrices X, where `bases` are P and Q."""
    return _two_sided(x, view, bases, back=False)


def out_of_bases(x: jax.Array, view: View, bases: BlockDiagonals) -> jax.Array:
    """P X Qᵀ, which undoes `into_bases`."""
    return _two_sided(x, view, bases, back=True)


def row_gram(x: jax.Array, view: View, like: jax.Array) -> jax.Array:
    """The diagonal blocks of X Xᵀ for each matrix X, in the shape of `like`."""
    blocks = _row_blocks(x, view, like)
    columns = range(len(view.stack) + 2, blocks.ndim)
    return _by_block(view, blocks, blocks, columns, columns).reshape(like.shape)


def column_gram(x: jax.Array, view: View, like: jax.Array) -> jax.Array:
    """The diagonal blocks of Xᵀ X for each matrix X, in the shape of `like`."""
    blocks = _column_blocks(x, view, like)
    rows = range(len(view.stack) + 1, blocks.ndim - 1)
    return _by_block(view, blocks, blocks, rows, rows).reshape(like.shape)


def _two_sided(
    x: jax.Array, view: View, bases: BlockDiagonals, back: bool
) -> jax.Array:
    at, result = len(view.stack), x
    p, q = bases
    if p is not None:
        basis, blocks = p.reshape(*view.stack, *p.shape[1:]), _row_blocks(x, view, p)
        blocks = _by_block(view, basis, blocks, [at + 1 + back], [at + 1])
        result = _joined(blocks, at, view.shape.rows).reshape(x.shape)
        result = _with_whole_blocks(result, view.row_axes, view.column_axes, p)
    if q is not None:
        basis = q.reshape(*view.stack, *q.shape[1:])
        blocks = _column_blocks(result, view, q)
        blocks = _by_block(view, blocks, basis, [blocks.ndim - 1], [at + 1 + back])
        blocks = jnp.moveaxis(blocks, at, -2)
        result = _joined(blocks, blocks.ndim - 2, view.shape.columns).reshape(x.shape)
        result = _with_whole_blocks(result, view.column_axes, view.row_axes, q)
    return result


def _by_block(
    view: View, left: jax.Array, right: jax.Array, *summed: Sequence[int]
) -> jax.Array:
    """A product for each block of each matrix."""
    batch = range(len(view.stack) + 1)
    axes: Any = summed, (batch, batch)
    return jax.lax.dot_general(left, right, axes, jax.lax.Precision.HIGHEST)


def _row_blocks(x: jax.Array, view: View, like: jax.Array) -> jax.Array:
    """(stack, blocks, width, columns), padded with zeros."""
    x = _with_whole_blocks(x, view.row_axes, view.column_axes, like)
    return _cut(x.reshape(*view.stack, -1, *view.columns), len(view.stack), like)


def _column_blocks(x: jax.Array, view: View, like: jax.Array) -> jax.Array:
    """(stack, blocks, rows, width), padded with zeros."""
    x = _with_whole_blocks(x, view.column_axes, view.row_axes, like)
    x = x.reshape(*view.stack, *view.rows, -1)
    return jnp.moveaxis(_cut(x, x.ndim - 1, like), -2, len(view.stack))


def _cut(x: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    _, blocks, width, _ = like.shape
    padding = [(0, 0)] * x.ndim
    padding[axis] = 0, blocks * width - x.shape[axis]
    shape = *x.shape[:axis], blocks, width, *x.shape[axis + 1 :]
    return jnp.pad(x, padding).reshape(shape)


def _joined(blocks: jax.Array, axis: int, length: int) -> jax.Array:
    """Undoes `_cut`."""
    padded = jax.lax.collapse(blocks, axis, axis + 2)
    return jax.lax.slice_in_dim(padded, 0, length, axis=axis)


def _with_whole_blocks(
    x: jax.Array, side: tuple[int, ...], other: tuple[int, ...], like: jax.Array
) -> jax.Array:
    """Moves shards that might cut through the side's blocks to the other side."""
    _, blocks, width, _ = like.shape
    devices = jax.typeof(x).sharding.mesh.size or 1
    if [x.shape[axis] for axis in side] == [blocks * width] and blocks % devices == 0:
        return x
    onto = max(other, key=lambda axis: math.gcd(x.shape[axis], devices))
    return sharding.whole_along(x, side, onto)

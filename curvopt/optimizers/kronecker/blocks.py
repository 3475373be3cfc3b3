"""Block-diagonal factors and bases: their shapes, and products with them."""

import functools
import math
from typing import Generic, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from curvopt.optimizers.matrices import MatrixShape

# A longer axis, such as a vocabulary, gets no factor: its blocks would cost too much.
LONGEST_FACTORED = 8192

T = TypeVar("T")


class Sides(NamedTuple, Generic[T]):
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
        if length > LONGEST_FACTORED:
            return cls(length, 0, 0)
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

    def repeated(self, times: int) -> "Layout":
        """That of a x of such leaves."""
        matrices = times * self.shape.matrices
        return self._replace(shape=self.shape._replace(matrices=matrices))


# Eager code asks at every step.
@functools.cache
def layout(shape: MatrixShape, block_size: int) -> Layout:
    """Cuts both sides into blocks, unless the leaf is no matrix."""
    lengths = shape.rows, shape.columns
    if shape.rows == 1:
        return Layout(shape, Sides._make(Blocks(n, 0, 0) for n in lengths))
    return Layout(shape, Sides._make(Blocks.cut(n, block_size) for n in lengths))


def product(
    left: jax.Array, right: jax.Array, form: Literal["AB", "AᵀB", "ABᵀ"] = "AB"
) -> jax.Array:
    """A matrix product over the last two axes, at full precision.

    Both `einsum` and `matmul` would leave transposed copies in the program.
    """
    batch = tuple(range(left.ndim - 2))
    summed = (len(batch) + (form != "AᵀB"),), (len(batch) + (form == "ABᵀ"),)
    return jax.lax.dot_general(
        left, right, (summed, (batch, batch)), jax.lax.Precision.HIGHEST
    )


def into_bases(x: jax.Array, bases: BlockDiagonals) -> jax.Array:
    """Pᵀ X Q for each matrix X, where `bases` are P and Q."""
    return _two_sided(x, bases, back=False)


def out_of_bases(x: jax.Array, bases: BlockDiagonals) -> jax.Array:
    """P X Qᵀ, which undoes `into_bases`."""
    return _two_sided(x, bases, back=True)


def row_gram(x: jax.Array, like: jax.Array) -> jax.Array:
    """The diagonal blocks of X Xᵀ for each matrix X, in the shape of `like`."""
    blocks = _row_blocks(x, like)
    return product(blocks, blocks, "ABᵀ")


def column_gram(x: jax.Array, like: jax.Array) -> jax.Array:
    """The diagonal blocks of Xᵀ X for each matrix X, in the shape of `like`."""
    blocks = _column_blocks(x, like)
    return product(blocks, blocks, "AᵀB")


def _two_sided(x: jax.Array, bases: BlockDiagonals, back: bool) -> jax.Array:
    matrices, rows, columns = x.shape
    p, q = bases
    if p is not None:
        blocks = product(p, _row_blocks(x, p), "AB" if back else "AᵀB")
        x = blocks.reshape(matrices, -1, columns)[:, :rows]
    if q is not None:
        blocks = product(_column_blocks(x, q), q, "ABᵀ" if back else "AB")
        x = blocks.swapaxes(1, 2).reshape(matrices, rows, -1)[..., :columns]
    return x


def _row_blocks(x: jax.Array, like: jax.Array) -> jax.Array:
    """(matrices, blocks, width, columns), padded with zeros."""
    matrices, blocks, width, _ = like.shape
    padding = (0, 0), (0, blocks * width - x.shape[1]), (0, 0)
    return jnp.pad(x, padding).reshape(matrices, blocks, width, -1)


def _column_blocks(x: jax.Array, like: jax.Array) -> jax.Array:
    """(matrices, blocks, rows, width), padded with zeros."""
    matrices, blocks, width, _ = like.shape
    padding = (0, 0), (0, 0), (0, blocks * width - x.shape[2])
    return jnp.pad(x, padding).reshape(matrices, -1, blocks, width).swapaxes(1, 2)

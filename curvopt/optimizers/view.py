"""Products and sums over a leaf's matrices.

The leaf keeps its own axes, since merging a sharded one would gather it. Thin arrays
are (matrices, side, k), and are all that devices exchange.
"""

from typing import NamedTuple

import jax

from curvopt.core.sharding import gathered, replicated
from curvopt.optimizers.matrices import MatrixShape, axis_groups

_HIGHEST = jax.lax.Precision.HIGHEST


class View(NamedTuple):
    """A real leaf's matrices, and the lengths of the axes that make them up."""

    shape: MatrixShape
    stack: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @classmethod
    def of(cls, x: jax.Array, shape: MatrixShape) -> "View":
        """That of `x`, whose matrices have this shape."""
        return cls(shape, *axis_groups(x.shape, shape))

    def times(self, x: jax.Array, thin: jax.Array) -> jax.Array:
        """X T."""
        thin = replicated(thin).reshape(*self.stack, *self.columns, -1)
        summed = self.column_axes, self._leading(self.columns)
        return self._thin(self._dot(x, thin, summed), self.shape.rows, -1)

    def transposed_times(self, x: jax.Array, thin: jax.Array) -> jax.Array:
        """Xᵀ T."""
        thin = replicated(thin).reshape(*self.stack, *self.rows, -1)
        summed = self.row_axes, self.row_axes
        # A CPU would copy X to transpose it.
        return self._thin(self._dot(thin, x, summed), -1, self.shape.columns).mT

    def outer(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """L Rᵀ, in the leaf's shape."""
        left = replicated(left).reshape(*self.stack, *self.rows, -1)
        right = replicated(right).reshape(*self.stack, *self.columns, -1)
        return self._dot(left, right, ((left.ndim - 1,), (right.ndim - 1,)))

    def sums(self, x: jax.Array) -> jax.Array:
        """(matrices,)."""
        return self._thin(x.sum(self.row_axes + self.column_axes))

    def row_sums(self, x: jax.Array) -> jax.Array:
        """(matrices, rows)."""
        return self._thin(x.sum(self.column_axes), -1)

    def column_sums(self, x: jax.Array) -> jax.Array:
        """(matrices, columns)."""
        return self._thin(x.sum(self.row_axes), -1)

    def by_row(self, values: jax.Array) -> jax.Array:
        """(matrices, rows), as it broadcasts against the leaf."""
        return replicated(values).reshape(
            *self.stack, *self.rows, *[1] * len(self.columns)
        )

    def by_column(self, values: jax.Array) -> jax.Array:
        """(matrices, columns), likewise."""
        return replicated(values).reshape(
            *self.stack, *[1] * len(self.rows), *self.columns
        )

    def by_matrix(self, values: jax.Array) -> jax.Array:
        """(matrices,), likewise."""
        return replicated(values).reshape(
            *self.stack, *[1] * len(self.rows + self.columns)
        )

    @property
    def row_axes(self) -> tuple[int, ...]:
        """The positions of the rows' axes in the leaf."""
        return self._leading(self.rows)

    @property
    def column_axes(self) -> tuple[int, ...]:
        """Those of the columns'."""
        return tuple(len(self.rows) + i for i in self._leading(self.columns))

    def _leading(self, side: tuple[int, ...]) -> tuple[int, ...]:
        """The axes of a side that directly follows the stack's."""
        return tuple(range(len(self.stack), len(self.stack + side)))

    def _dot(self, left: jax.Array, right: jax.Array, summed: tuple) -> jax.Array:
        batch = tuple(range(len(self.stack)))
        return jax.lax.dot_general(left, right, (summed, (batch, batch)), _HIGHEST)

    def _thin(self, x: jax.Array, *shape: int) -> jax.Array:
        return gathered(x).reshape(self.shape.matrices, *shape)


class TransposedView:
    """The `View` of the transposes of a leaf's matrices, which are never formed."""

    def __init__(self, x: jax.Array, shape: MatrixShape) -> None:
        stored = View.of(x, MatrixShape(shape.matrices, shape.columns, shape.rows))
        self.shape, self._stored, self.by_matrix = shape, stored, stored.by_matrix
        self.times, self.transposed_times = stored.transposed_times, stored.times
        self.row_sums, self.column_sums = stored.column_sums, stored.row_sums
        self.by_row, self.by_column = stored.by_column, stored.by_row

    def outer(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """L Rᵀ, in the leaf's shape."""
        return self._stored.outer(right, left)

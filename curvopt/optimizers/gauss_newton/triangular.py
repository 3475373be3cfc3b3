"""Few params: J = QR, a chunk at a time. JᵀJ is never formed."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from curvopt.core.trees import Tree
from curvopt.optimizers.gauss_newton.model import Model
from curvopt.optimizers.gauss_newton.residuals import Chunk, Residuals, norm

# A column is a sum of earlier ones if no more than this many roundings of it are left.
_ROUNDINGS = 32
# Rounding grows with the rows of one QR, so a tall matrix is factored as a tree.
_BLOCK_ROWS = 256
# Along such a column's remainder lies about 1 / rows of the loss, if it is rounding.
_BY_CHANCE = 25


class Triangular(Model):
    """Keeps R, and residuals as Qᵀr.

    Attributes:
      triangle: R.
      resolution: The relative size of what rounding leaves in it.
    """

    evens_scales = False

    def __init__(self, residuals: Residuals, pinned: jax.Array) -> None:
        super().__init__(residuals, pinned)
        self._jacobian = None
        if all(kind.chunks == kind.shards == 1 for kind in residuals.kinds):
            self._jacobian, r = residuals.rows(lambda chunk: chunk.linearized(self.x))
            self.norm, both = norm(r), self._triangle(self._jacobian, r)
        else:
            # Each correction needs the Jacobian again.
            self.corrections, self.good = 2, 0.5
            self.norm, both = self._streamed(None)
        self.triangle, self.reduced = both[:, :-1] / self.unit, both[:, -1] / self.unit
        self.columns, self.gradient = (
            norm(self.triangle.T),
            self.reduced @ self.triangle,
        )
        eps = residuals.rounding.eps
        self.resolution = _ROUNDINGS * eps * math.sqrt(residuals.chunks)
        self.least_damping = eps**2
        # Undamped, such a param would run far along a direction that is only rounding.
        dependent = jnp.abs(jnp.diag(self.triangle)) <= self.resolution * self.columns
        if residuals.size >= 4 * self.x.size:
            self.out_of_depth, by_chance = self._judge(dependent & (self.columns > 0))
            dependent &= by_chance
        self._floors = jnp.where(dependent, eps**0.5, 0).astype(self.x.dtype)

    def _judge(self, dependent: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Whether these columns hide most of the loss, or no more than chance would."""
        share = jnp.sum(dependent * self.reduced**2)
        # Large params may cancel, and leave little but their own rounding.
        x = jnp.where(self.columns > 0, self.x, 0)
        cancels = norm(self.triangle @ x) < _ROUNDINGS
        cancels &= self.resolution * norm(self.columns * x) > 1
        hidden = (share > 0.5) | cancels & dependent.any()
        return hidden, share <= min(_BY_CHANCE / self.residuals.size, 0.5)

    def factor(self, mobility: jax.Array, damping: jax.Array) -> Tree:
        return mobility, jnp.sqrt(jnp.maximum(damping, self._floors))

    def solve(self, factor: Tree, reduced: jax.Array) -> jax.Array:
        mobility, weights = factor
        top = jnp.column_stack([self.triangle * mobility, reduced])
        bottom = jnp.pad(jnp.diag(weights), ((0, 0), (0, 1)))
        both = _upper(jnp.concatenate([top, bottom]))[:-1]
        return -mobility * jax.scipy.linalg.solve_triangular(both[:, :-1], both[:, -1])

    def image(self, step: jax.Array) -> jax.Array:
        return self.triangle @ step

    def evaluate(self, x: jax.Array) -> tuple[jax.Array, Any]:
        if self._jacobian is None:
            return super().evaluate(x)
        return norm(r := self.residuals.at(x)), r

    def reduce(self, x: jax.Array, kept: Any) -> jax.Array:
        if self._jacobian is None:
            return self._streamed(x)[1][:, -1] / self.unit
        return self._triangle(self._jacobian, kept)[:, -1] / self.unit

    def _triangle(self, jacobian: jax.Array, r: jax.Array) -> jax.Array:
        """[R, Qᵀr]."""
        return _upper(jnp.column_stack([self._unpinned(jacobian), r]))[:-1]

    def _streamed(self, other: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """‖r‖ and [R, Qᵀr], for the residuals at the model's point or at another."""

        def visit(upper: jax.Array, chunk: Chunk) -> tuple[jax.Array, jax.Array]:
            jacobian, r = chunk.linearized(self.x)
            r = r if other is None else chunk.residuals(other)
            rows = jnp.concatenate([self._unpinned(jacobian), r[..., None]], -1)
            return _upper(jnp.concatenate([upper, _upper(rows)], 1)), norm(r)

        side, uppers, norms = self.x.size + 1, [], []
        for kind in self.residuals.kinds:
            empty = jnp.zeros((kind.shards, side, side), self.x.dtype)
            upper, found = kind.scan(visit, empty)
            uppers.append(upper.reshape(-1, side))
            norms.append(found.ravel())
        return norm(jnp.concatenate(norms)), _upper(jnp.concatenate(uppers))[:-1]


def _upper(matrices: jax.Array) -> jax.Array:
    """The square R of each matrix."""
    *batch, rows, columns = matrices.shape
    if (blocks := math.ceil(rows / max(_BLOCK_ROWS, 16 * columns))) > 1:
        padded = jnp.pad(
            matrices, [(0, 0)] * len(batch) + [(0, -rows % blocks), (0, 0)]
        )
        uppers = _upper(padded.reshape(*batch, blocks, -1, columns))
        return _upper(uppers.reshape(*batch, -1, columns))
    upper = jnp.linalg.qr(matrices, mode="r")
    missing = upper.shape[-1] - upper.shape[-2]
    return jnp.pad(upper, [(0, 0)] * (upper.ndim - 2) + [(0, missing), (0, 0)])

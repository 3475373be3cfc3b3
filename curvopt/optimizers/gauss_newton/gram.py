"""Many params: the Jacobian is kept, and the smaller of JᵀJ and JJᵀ is factored."""

from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.core.branching import changed_if
from curvopt.core.trees import Tree
from curvopt.optimizers.gauss_newton.model import Model
from curvopt.optimizers.gauss_newton.residuals import Chunk, Residuals, norm

# A symmetric product is made in strips, which skip most of its upper half.
_STRIP, _MOST_STRIPS = 192, 8


class _Stored(Model):
    """Keeps J, and residuals as they are."""

    def __init__(self, residuals: Residuals, pinned: jax.Array) -> None:
        super().__init__(residuals, pinned)
        self.norm, self.reduced = self.evaluate(self.x)
        self.reduced /= self.unit

        def rows(chunk: Chunk) -> jax.Array:
            return self._unpinned(chunk.linearized(self.x)[0]) / self.unit

        self._jacobian = residuals.rows(rows)
        self.gradient = self.reduced @ self._jacobian

    def image(self, step: jax.Array) -> jax.Array:
        return self._jacobian @ step

    def evaluate(self, x: jax.Array) -> tuple[jax.Array, Any]:
        return norm(r := self.residuals.at(x)), r

    def reduce(self, x: jax.Array, kept: Any) -> jax.Array:
        return kept / self.unit


class Normal(_Stored):
    """t = −(M JᵀJ M + λ)⁻¹ M Jᵀr."""

    def __init__(self, residuals: Residuals, pinned: jax.Array) -> None:
        super().__init__(residuals, pinned)
        self._gram = _lower_gram(self._jacobian.T)
        self.columns = jnp.sqrt(jnp.diag(self._gram))

    def factor(self, mobility: jax.Array, damping: jax.Array) -> Tree:
        return mobility, _cholesky(mobility[:, None] * self._gram * mobility, damping)

    def solve(self, factor: Tree, reduced: jax.Array) -> jax.Array:
        mobility, upper = factor
        slopes = mobility * (reduced @ self._jacobian)
        return -mobility * jax.scipy.linalg.cho_solve((upper.T, True), slopes)


class Kernel(_Stored):
    """t = −M Jᵀ(J M² Jᵀ + λ)⁻¹ r."""

    def __init__(self, residuals: Residuals, pinned: jax.Array) -> None:
        super().__init__(residuals, pinned)
        self.columns = jnp.sqrt(jnp.einsum("ij,ij->j", self._jacobian, self._jacobian))

    def prepare(self, mobility: jax.Array) -> None:
        self._usual = mobility, _lower_gram(self._jacobian * mobility)

    def factor(self, mobility: jax.Array, damping: jax.Array) -> Tree:
        usual, kernel = self._usual
        kernel = changed_if(
            jnp.any(mobility != usual),
            lambda _: _lower_gram(self._jacobian * mobility),
            kernel,
        )
        return mobility, _cholesky(kernel, damping)

    def solve(self, factor: Tree, reduced: jax.Array) -> jax.Array:
        mobility, upper = factor
        weights = jax.scipy.linalg.cho_solve((upper.T, True), reduced)
        return -mobility * (mobility * (weights @ self._jacobian))


def _lower_gram(rows: jax.Array) -> jax.Array:
    """rows @ rows.T, on and below the diagonal."""
    size = len(rows)
    strips = min(max(size // _STRIP, 1), _MOST_STRIPS)
    edges = np.linspace(0, size, strips + 1).astype(int).tolist()
    return jnp.concatenate(
        [
            jnp.pad(rows[start:end] @ rows[:end].T, ((0, 0), (0, size - end)))
            for start, end in pairwise(edges)
        ]
    )


def _cholesky(gram: jax.Array, damping: jax.Array) -> jax.Array:
    """Transposed, since LAPACK reads by columns and a loop keeps arrays by rows."""
    damped = gram + damping * jnp.eye(len(gram), dtype=gram.dtype)
    return jax.lax.linalg.cholesky(damped, symmetrize_input=False).T

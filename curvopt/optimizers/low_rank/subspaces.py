"""The steepest directions of a matrix's two sides, and the variances along them.

A side of length d models the covariance of X = N R, where R whitens the other side, by
k orthonormal directions U with variances λ, and one variance ρ for all the rest:

    C = X Xᵀ U / columns
    U ← the Q of a QR of (1 − η) U diag(λ) + η C          one step of subspace iteration
    λ ← average of diag(Uᵀ C)
    ρ ← average of what U leaves of ‖X‖² / columns, over d − k

λ and ρ are measured with the U from before the step, so they are not fitted to X.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.optimizers.matrices import MatrixShape, product

# η. The steep directions drift within a few steps, much sooner than their variances.
_TRACKING = 0.3
_VARIANCE_DECAY = 0.95
# Of the largest λ. Damping past it would leave little but rounding.
_LOWEST_LEVEL = 1e-5
# Each direction keeps this share of itself, so that the QR is well conditioned.
_INERTIA = 0.05
# Of the total variance. It holds a direction that has none in its place.
_LEAST_WEIGHT = 1e-8


class Subspaces(NamedTuple):
    """Both sides of each matrix.

    Attributes:
      bases: (matrices, rows + columns, k): U above V. A side of length d has at most
        d − 1 directions, and then columns of zeros.
      variances: (matrices, 2, k + 1): each side's λ, and then its ρ.
    """

    bases: jax.Array
    variances: jax.Array


class Sample(NamedTuple):
    """What one step shows of the covariances.

    Attributes:
      products: Each side's C, in the shape of `Subspaces.bases`.
      whitened: (matrices,): the squared norm of N with both sides whitened.
    """

    products: jax.Array
    whitened: jax.Array


def directions(shape: MatrixShape, rank: int) -> int:
    """k, for a matrix of this shape."""
    return min(rank, max(shape.rows, shape.columns) - 1)


def init(shape: MatrixShape, rank: int, dtype: np.dtype) -> Subspaces:
    """Cosines, which unlike coordinate axes see a gradient that is mostly zeros."""
    k = directions(shape, rank)
    j = jnp.arange(k, dtype=dtype) + 0.5

    def cosines(d: int) -> jax.Array:
        i = jnp.arange(d, dtype=dtype)[:, None] + 0.5
        return jnp.where(j < d - 1, (2 / d) ** 0.5 * jnp.cos(np.pi / d * i * j), 0)

    bases = jnp.concatenate([cosines(shape.rows), cosines(shape.columns)])
    return Subspaces(
        jnp.broadcast_to(bases, (shape.matrices, *bases.shape)),
        jnp.zeros((shape.matrices, 2, k + 1), dtype),
    )


def sides(both: jax.Array, shape: MatrixShape) -> list[jax.Array]:
    """The part for the rows, and the part for the columns."""
    return jnp.split(both, [shape.rows], 1)


def damping(variances: jax.Array) -> jax.Array:
    """(matrices, 2, k): the share of its variance that whitening leaves a direction."""
    steep, rest = variances[..., :-1], variances[..., -1:]
    level = jnp.maximum(rest, _LOWEST_LEVEL * steep.max(-1, keepdims=True))
    return jnp.where(steep > level, level / steep, 1)


@functools.partial(jax.jit, static_argnums=0)
def tracked(
    shape: MatrixShape, count: jax.Array, old: Subspaces, sample: Sample
) -> Subspaces:
    """The subspaces after step `count`. Meta-gradients treat them as constants."""
    old, sample = jax.lax.stop_gradient((old, sample))
    dtype, k = old.bases.dtype, old.bases.shape[-1]
    lengths = np.array([shape.rows, shape.columns], dtype)
    bases, products = sides(old.bases, shape), sides(sample.products, shape)
    pairs = list(zip(bases, products, strict=True))

    steep = jnp.stack([jnp.sum(u * c, 1) for u, c in pairs], 1).clip(0)
    whitened = sample.whitened[:, None] / lengths[::-1]
    rest = (whitened - jnp.sum(damping(old.variances) * steep, 2)).clip(0)
    seen = jnp.concatenate([steep, (rest / (lengths - k).clip(1))[..., None]], 2)
    first_steps = 1 / count.astype(dtype)
    share = jnp.maximum(1 - _VARIANCE_DECAY, first_steps)
    variances = (1 - share) * old.variances + share * seen

    # In units of the total variance, so that the squares of these stay in range.
    eta = jnp.maximum(_TRACKING, first_steps)
    total = rest + jnp.sum(steep + old.variances[..., :-1], 2) + jnp.finfo(dtype).tiny
    kept = (1 - eta) * old.variances[..., :-1] / total[..., None] + _LEAST_WEIGHT
    iterates = []
    for side, (u, c) in enumerate(pairs):
        pull = eta * c / total[:, side, None, None]
        inertia = _INERTIA * jnp.linalg.norm(pull, axis=1)
        iterates.append(u * (kept[:, side] + inertia)[:, None] + pull)
    found = jnp.concatenate(_orthonormal(iterates), 1)
    # One whose Cholesky factorisation failed keeps its last basis.
    return Subspaces(jnp.where(jnp.isfinite(found), found, old.bases), variances)


def _orthonormal(iterates: list[jax.Array]) -> list[jax.Array]:
    """The Q of each one's QR, by Cholesky, which needs only thin products."""
    grams = jnp.stack([product(y, y, "AᵀB") for y in iterates], 1)
    limits = jnp.finfo(grams.dtype)
    identity = jnp.broadcast_to(
        jnp.eye(grams.shape[-1], dtype=grams.dtype), grams.shape
    )
    # The shift outweighs rounding, and lets columns of zeros through.
    shifted = grams + identity * (16 * limits.eps * grams + limits.tiny**0.75)
    lower = jax.lax.linalg.cholesky(shifted, symmetrize_input=False)
    inverses = jax.lax.linalg.triangular_solve(
        lower, identity, left_side=True, lower=True
    )
    return [product(y, inverses[:, side], "ABᵀ") for side, y in enumerate(iterates)]

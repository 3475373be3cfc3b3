"""The steepest directions of a matrix's two sides, and the variances along them.

A side of length d models the covariance of X = N R, where R whitens the other side, by
k orthonormal directions U with variances λ, and one variance ρ for all the rest:

    C = X Xᵀ U / columns
    U ← the Q of a QR of (1 − η) U diag(λ) + η C          one step of subspace iteration
    λ ← average of diag(Uᵀ C)
    ρ ← average of what U leaves of ‖X‖² / columns, over d − k

λ and ρ are measured with the U from before the step, so they are not fitted to X.
`_INERTIA` and `_LEAST_WEIGHT` add a little more of that U before the QR.

The new U mixes the columns of the span [U, C]. Their inner products are all that it
takes to find the mix, so that work has one size, and is done for all leaves at once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.optimizers.matrices import MatrixShape, product

# η. The steep directions drift within a few steps, much sooner than their variances.
_TRACKING = 0.4
_VARIANCE_DECAY = 0.96
# Of the largest λ. Damping past it would leave little but rounding.
_LOWEST_LEVEL = 1e-5
# The silent rows of a sparse side, such as a vocabulary, drag ρ down. Its common rows
# would be damped until the others' leak was all that moved them. A side counts as
# sparse if it is longer than this, or if more than this share of its rows are silent.
_LONG_SIDE, _MOSTLY, _LOWEST_IF_SPARSE = 2048, 0.8, 1e-2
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
    """What one step shows of the covariances. Each is (matrices, 2, …), by side.

    Attributes:
      grams: The inner products of the span, in which C is divided by `units`.
      units: About the total variance. They keep the squares of C in range.
      whitened: ‖L N R‖² / columns.
      others: d − k.
      lowest: The least ρ, as a share of the largest λ.
      variances: λ and ρ before the step.
    """

    grams: jax.Array
    units: jax.Array
    whitened: jax.Array
    others: jax.Array
    lowest: jax.Array
    variances: jax.Array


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


def sampled(
    shape: MatrixShape,
    old: Subspaces,
    products: list[jax.Array],
    whitened: jax.Array,
    silent: jax.Array,
) -> tuple[list[jax.Array], Sample]:
    """Each side's span, and the sample, from each side's X Xᵀ U and from ‖L N R‖².

    `silent` is the share of rows with no gradient. Meta-gradients treat the results as
    constants.
    """
    old, products, whitened = jax.lax.stop_gradient((old, products, whitened))
    dtype, k = old.bases.dtype, old.bases.shape[-1]
    lengths = np.array([shape.rows, shape.columns], dtype)
    whitened = whitened[:, None] / lengths[::-1]
    units = whitened + old.variances[..., :-1].sum(2) + jnp.finfo(dtype).tiny
    divisors = (units * lengths[::-1]).T[..., None, None]
    spans = [
        jnp.concatenate([u, c / divisor], 2)
        for u, c, divisor in zip(
            sides(old.bases, shape), products, divisors, strict=True
        )
    ]
    grams = jnp.stack([product(span, span, "AᵀB") for span in spans], 1)
    others = jnp.broadcast_to((lengths - k).clip(1), units.shape)
    by_side = jnp.stack([silent, jnp.zeros_like(silent)], 1)
    lowest = _LOWEST_IF_SPARSE * ((by_side > _MOSTLY) | (lengths > _LONG_SIDE)).astype(
        dtype
    )
    return spans, Sample(grams, units, whitened, others, lowest, old.variances)


@jax.jit
def tracked(count: jax.Array, sample: Sample) -> tuple[jax.Array, jax.Array]:
    """The variances after step `count`, and the mix of each span that is the new U."""
    variances = sample.variances
    k, units = variances.shape[-1] - 1, sample.units[..., None]
    steep = units * jnp.diagonal(sample.grams, k, 2, 3).clip(0)
    rest = (sample.whitened - jnp.sum(damping(variances) * steep, 2)).clip(0)
    rest = jnp.maximum(rest / sample.others, sample.lowest * steep.max(2))
    seen = jnp.concatenate([steep, rest[..., None]], 2)
    first_steps = 1 / count.astype(variances.dtype)
    share = jnp.maximum(1 - _VARIANCE_DECAY, first_steps)

    eta = jnp.maximum(_TRACKING, first_steps)
    pulls = eta * jnp.sqrt(jnp.diagonal(sample.grams, 0, 2, 3)[..., k:])
    kept = (1 - eta) * variances[..., :-1] / units + _INERTIA * pulls + _LEAST_WEIGHT
    old, new = (jnp.eye(2 * k, k, -start, dtype=kept.dtype) for start in (0, k))
    mix = _orthonormal(old * kept[..., None, :] + new * eta, sample.grams)
    # A side whose Cholesky factorisation failed keeps its directions.
    mix = jnp.where(jnp.isfinite(mix), mix, old)
    return (1 - share) * variances + share * seen, mix


@jax.jit
def mixed(spans: list[jax.Array], mix: jax.Array) -> jax.Array:
    """The new bases."""
    return jnp.concatenate([product(x, mix[:, i]) for i, x in enumerate(spans)], 1)


def _orthonormal(mix: jax.Array, grams: jax.Array) -> jax.Array:
    """The mix that gives the Q of a QR of what `mix` gives, by Cholesky."""
    inner = product(mix, product(grams, mix), "AᵀB")
    limits, identity = jnp.finfo(mix.dtype), np.eye(mix.shape[-1], dtype=mix.dtype)
    # The shift outweighs rounding, and lets columns of zeros through.
    shifted = inner + identity * (16 * limits.eps * inner + limits.tiny**0.75)
    lower = jax.lax.linalg.cholesky(shifted, symmetrize_input=False)
    return jax.lax.linalg.triangular_solve(lower, mix, lower=True, transpose_a=True)

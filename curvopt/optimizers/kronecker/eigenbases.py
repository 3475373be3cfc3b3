"""The refresh of each basis to its factor's eigenvectors, by blocks of one width."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.core.sharding import replicated
from curvopt.core.trees import group_indices, ungroup
from curvopt.optimizers.kronecker.blocks import Blocks
from curvopt.optimizers.matrices import product

# Eigenvalues that differ by less than this share of their mean count as equal.
_TIE = 1e-4
# Rows share no basis vector across a gap of this factor in their sorted variances.
_GAP = 25


class Refreshed(NamedTuple):
    """One side after a refresh: Uᵀ L U, P U, and the eigenvectors U of L."""

    factor: jax.Array
    basis: jax.Array
    rotation: jax.Array


def refreshed(
    sides: Sequence[Blocks], factors: Sequence[jax.Array], bases: Sequence[jax.Array]
) -> tuple[list[Refreshed], jax.Array]:
    """Each side refreshed, and how many blocks failed to decompose."""
    groups = group_indices((factor.shape[-1], factor.dtype) for factor in factors)
    results, failures = [], jnp.zeros((), jnp.int32)
    for group in groups:
        widths = [np.tile(sides[i].unpadded_widths, len(factors[i])) for i in group]
        batch, failed = _refreshed_blocks(
            _as_one_batch([factors[i] for i in group]),
            _as_one_batch([bases[i] for i in group]),
            np.concatenate(widths),
        )
        results.append(_split_batch(batch, [factors[i].shape for i in group]))
        failures += failed
    return ungroup(groups, results), failures


def _refreshed_blocks(
    factors: jax.Array, bases: jax.Array, unpadded_widths: np.ndarray
) -> tuple[Refreshed, jax.Array]:
    apart = jax.lax.stop_gradient(_with_scales_apart(factors, bases))
    vectors = _eigenvectors(apart, unpadded_widths)
    width, dtype = vectors.shape[-1], vectors.dtype
    # Signs are made repeatable, by giving each vector a positive weighted sum.
    weights = jnp.asarray(np.sqrt(np.arange(1, width + 1))[:, None], dtype)
    sums = jnp.sum(weights * vectors, 1, keepdims=True)
    finite = jnp.isfinite(sums.sum(2, keepdims=True))
    signed = jnp.where(sums < 0, -vectors, vectors)
    # A block that failed keeps its basis.
    rotations = jnp.where(finite, signed, jnp.eye(width, dtype=dtype))
    bases = product(bases, rotations)
    # One Newton–Schulz step keeps the basis orthogonal, over many refreshes.
    bases = 1.5 * bases - 0.5 * product(bases, product(bases, bases, "AᵀB"))
    factors = product(rotations, product(factors, rotations), "AᵀB")
    return Refreshed(factors, bases, rotations), jnp.sum(~finite, dtype=jnp.int32)


def _with_scales_apart(factors: jax.Array, bases: jax.Array) -> jax.Array:
    """Without the covariances of loud rows with quiet ones, which would starve."""
    unrotated = product(bases, product(factors, bases, "ABᵀ"))
    variances = jnp.diagonal(unrotated, axis1=1, axis2=2)
    # A row is just below a gap if no other is a little louder. Rows with as many gaps
    # above them form a group.
    each, other = variances[:, :, None], variances[:, None]
    below_a_gap = ~jnp.any((each < other) & (other <= _GAP * each), 2)
    gaps_above = jnp.sum(below_a_gap[:, None] & (each <= other), 2)
    dropped = jnp.where(gaps_above[:, :, None] != gaps_above[:, None], unrotated, 0)
    return factors - product(bases, product(dropped, bases), "AᵀB")


def _eigenvectors(factors: jax.Array, unpadded_widths: np.ndarray) -> jax.Array:
    """As columns, from the largest eigenvalue down, with the padding left last."""
    width, dtype = factors.shape[-1], factors.dtype
    index = np.arange(width)
    mean = jnp.trace(factors, axis1=1, axis2=2)[:, None, None] / width
    # A slight slope along the diagonal breaks ties in favour of the basis in use, so
    # that a factor of low rank has repeatable eigenvectors. Padding sinks below all.
    padding = index >= unpadded_widths[:, None, None]
    slope = jnp.asarray(np.where(padding, -1, _TIE * (1 - index / width)), dtype)
    untied = factors / jnp.where(mean > 0, mean, 1) + slope * jnp.eye(
        width, dtype=dtype
    )
    # On a CPU, a batch waits for threads that other devices' collectives may hold.
    return jax.lax.platform_dependent(
        -untied, cpu=lambda blocks: jax.lax.map(_ascending, blocks), default=_ascending
    )


def _ascending(blocks: jax.Array) -> jax.Array:
    return jnp.linalg.eigh(blocks, symmetrize_input=False)[1]


def _as_one_batch(sides: Sequence[jax.Array]) -> jax.Array:
    """All their blocks, along one axis."""
    return replicated(
        jax.lax.concatenate([jax.lax.collapse(side, 0, 2) for side in sides], 0)
    )


def _split_batch(
    batch: Refreshed, shapes: Sequence[tuple[int, ...]]
) -> list[Refreshed]:
    """Undoes `_as_one_batch`."""
    counts = [matrices * blocks for matrices, blocks, *_ in shapes]
    parts = zip(shapes, *(jax.lax.split(x, counts) for x in batch), strict=True)
    return [Refreshed._make(x.reshape(shape) for x in part) for shape, *part in parts]

"""One leaf's update. For each of its matrices, with gradient g:

    m ← b1 m + (1 − b1) g
    N = (1 − ν) m̂ + ν g                       quasi-hyperbolic momentum
    L = I − U diag(1 − √damping) Uᵀ           and R likewise, from V
    W = L N R
    r ← b2 r + (1 − b2) row means of W²
    c ← b2 c + (1 − b2) column means of W² / r̂
    update = scale W / (√(r̂ c / mean c) + ε)

Hats undo the bias of a zero start. `subspaces` supplies U and the damping. Neither L
nor R is formed: both corrections are one product of rank 2k. `spikes` clips g first,
and two limits below bound each entry of the update.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.core.arithmetic import safe_sqrt
from curvopt.optimizers import spikes
from curvopt.optimizers.low_rank import subspaces
from curvopt.optimizers.low_rank.subspaces import Sample, Subspaces
from curvopt.optimizers.matrices import MatrixShape, as_leaf, as_real, product
from curvopt.optimizers.view import TransposedView, View

# ν. Nesterov's is 1 − b1, but tracking the subspaces needs more of the new gradient.
_GRADIENT_SHARE = 0.3
# These make one rate suit all leaves. Matrices up to `_NARROW` wide share one scale.
_VECTOR_SCALE, _NARROW_SCALE, _NARROW = 0.4, 36 / 64, 64
# Whitening mixes the entries. None takes more than this multiple of its own N, so one
# whose gradient is always zero stays where it is.
_MOST_MIXED = 100
# In root mean squares. Rows and columns cannot tell a sparse gradient's large entries.
_LARGEST_STEP = 10


class Coefficients(NamedTuple):
    """A step's scalars: N = `m_weight` m + ν g, and r̂ = `v_weight` r."""

    b1: jax.Array
    b2: jax.Array
    eps: jax.Array
    m_weight: jax.Array
    v_weight: jax.Array

    @classmethod
    def at(
        cls, t: jax.Array, b1: jax.Array, b2: jax.Array, eps: jax.Array
    ) -> "Coefficients":
        """Those of step `t`."""
        return cls(b1, b2, eps, (1 - _GRADIENT_SHARE) / (1 - b1**t), 1 / (1 - b2**t))


class Step(NamedTuple):
    """The update, the next m and second moments, and what `subspaces` learns from."""

    update: jax.Array
    mu: jax.Array
    nu: jax.Array
    spans: list[jax.Array]
    sample: Sample


def scale(shape: MatrixShape) -> float:
    """The root mean square of a matrix's updates: inverse to its width, as in μP.

    The shorter side stands for the width, since a shape does not tell the fan-in.
    """
    return _NARROW_SCALE * _NARROW / max(min(shape.rows, shape.columns), _NARROW)


@jax.jit
def vector_update(
    c: Coefficients, grads: jax.Array, mu: jax.Array, nu: jax.Array
) -> tuple[jax.Array, ...]:
    """Adam's update with N for its momentum, and the next m and v."""
    g = spikes.clipped(as_real(grads.astype(mu.dtype)))
    m, n = _momentum(c, g, as_real(mu))
    v = c.b2 * as_real(nu) + (1 - c.b2) * g**2
    update = _VECTOR_SCALE * n / (safe_sqrt(c.v_weight * v) + c.eps)
    return tuple(as_leaf(x, like=grads) for x in (update, m, v))


@functools.partial(jax.jit, static_argnums=0)
def matrix_update(
    shape: MatrixShape,
    c: Coefficients,
    grads: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    steep: Subspaces,
) -> Step:
    """One step for a leaf, or for a stack of like ones."""
    g = as_real(grads.astype(mu.dtype))
    view = TransposedView(g, shape) if shape.transposed else View.of(g, shape)
    rows, columns, norm = jnp.split(nu, [shape.rows, shape.rows + shape.columns], 1)

    grad_squares = jax.lax.stop_gradient(view.row_sums(g**2))
    limit = spikes.limit(c.v_weight * norm[:, 0], grad_squares, c.eps)
    g = spikes.clipped(g, view.by_matrix(limit))
    # Nearly that of the clipped gradient, with no second pass for it.
    squared_norm = jnp.minimum(grad_squares, limit[:, None] ** 2).sum(1)
    m, n = _momentum(c, g, as_real(mu))
    damping = subspaces.damping(jax.lax.stop_gradient(steep.variances))
    w, products = _whitened(view, n, steep.bases, damping)

    def average(old: jax.Array, new: jax.Array) -> jax.Array:
        return c.b2 * old + (1 - c.b2) * new

    row_squares = view.row_sums(w**2)
    rows = average(rows, row_squares / shape.columns)
    row_sizes = safe_sqrt(c.v_weight * rows)
    by_row = w * view.by_row(1 / row_sizes)
    columns = average(columns, view.column_sums(by_row**2) / shape.rows)
    column_sizes = safe_sqrt(columns) / safe_sqrt(columns.mean(1, keepdims=True))
    # ε is in the gradient's units, so it shrinks as much as any part of N has.
    eps = view.by_matrix(c.eps * jnp.sqrt(damping.min(2).prod(1)))
    sizes = view.by_row(row_sizes) * view.by_column(column_sizes) + eps

    own = _MOST_MIXED * jnp.abs(n)
    step = w.clip(-own, own) / jnp.maximum(sizes, jnp.finfo(w.dtype).tiny ** 0.5)
    update = scale(shape) * step.clip(-_LARGEST_STEP, _LARGEST_STEP)
    nu = jnp.concatenate([rows, columns, average(norm, squared_norm[:, None])], 1)
    silent = jnp.mean(grad_squares == 0, 1, dtype=w.dtype)
    spans, sample = subspaces.sampled(
        shape, steep, products, row_squares.sum(1), silent
    )
    return Step(as_leaf(update, like=grads), as_leaf(m, like=grads), nu, spans, sample)


def _momentum(
    c: Coefficients, g: jax.Array, m: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The next m, and N."""
    m = c.b1 * m + (1 - c.b1) * g
    return m, c.m_weight * m + _GRADIENT_SHARE * g


def _whitened(
    view: View | TransposedView, n: jax.Array, bases: jax.Array, damping: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """L N R, and for each side its X Xᵀ U: N R² Nᵀ U, and Nᵀ L² N V."""
    u, v = subspaces.sides(bases, view.shape)
    left, right = damping[:, :1], damping[:, 1:]
    nv, ntu = view.times(n, v), view.transposed_times(n, u)
    core = product(u, nv, "AᵀB")

    def moved(
        thin: jax.Array, basis: jax.Array, inside: jax.Array, by: jax.Array
    ) -> jax.Array:
        """`thin`, with its part `inside` the basis multiplied `by` these factors."""
        return thin + product(basis, (by.mT - 1) * inside)

    lnv = moved(nv, u, core, jnp.sqrt(left))
    correction = view.outer(
        jnp.concatenate([u * (jnp.sqrt(left) - 1), lnv * (jnp.sqrt(right) - 1)], 2),
        jnp.concatenate([ntu, v], 2),
    )
    products = [
        view.times(n, moved(ntu, v, core.mT, right)),
        view.transposed_times(n, moved(nv, u, core, left)),
    ]
    return n + correction, products

"""SOAP's equations for one leaf (Vyas et al., 2024, arXiv:2409.11321).

Each matrix has a factor L for its rows and R for its columns, and orthogonal bases P
and Q that were their eigenvectors at the last refresh. The moments m and v, and L and R
too, are held in those bases. With g the gradient, and G = Pᵀ g Q:

    `adam_in_bases`     m ← b1 m + (1 − b1) G
                        v ← b2 v + (1 − b2) G²
                        update = P (m̂ / (√v̂ + ε)) Qᵀ
    `updated_factors`   L ← b2⁴ L + (1 − b2⁴) G diag(column means of v̂)⁻¹ Gᵀ
                        R ← b2⁴ R + (1 − b2⁴) Gᵀ diag(row means of v̂)⁻¹ G
    `eigenbases`        U = the eigenvectors of L;  P ← P U;  L ← Uᵀ L U
                        W = the eigenvectors of R;  Q ← Q W;  R ← Wᵀ R W
    `rotated_moments`   m ← Uᵀ m W;  v ← (U²)ᵀ v W², with element-wise squares

`step` says when each applies. Unlike in the paper, m̂ is Nesterov's, v is rotated too,
ε stays above rounding, and each factor is whitened by the other side's scales, as in
KL-Shampoo. A rotation spreads each entry over all the others, so spikes are clipped
before it, and entries that have never had a gradient are zeroed after it. A leaf with
no factors gets Nesterov Adam.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.core.arithmetic import safe_sqrt
from curvopt.core.sharding import sharded_like
from curvopt.optimizers import spikes
from curvopt.optimizers.kronecker import blocks
from curvopt.optimizers.kronecker.blocks import BlockDiagonals, Layout, Sides
from curvopt.optimizers.matrices import as_leaf, as_real
from curvopt.optimizers.view import View

# The factors are updated in the last 1/4 of each period, so each update decays them by
# b2⁴. The first period updates them at every step, and so forgets its start sooner.
STEPS_PER_FACTOR_UPDATE = 4
# Added to a row's or column's mean of v, as a share of the whole matrix's. It keeps
# whitening from raising an idle row more than a hundredfold.
_WHITENING_FLOOR = 1e-4
# In roundings of a typical entry: well above the √128 of a product with a basis.
_ROTATION_ERROR = 100

# Each function is traced once for all leaves of a shape.
_per_layout = functools.partial(jax.jit, static_argnums=0)


class LeafState(NamedTuple):
    """One leaf's m, v, (L, R) and (P, Q)."""

    mu: jax.Array
    nu: jax.Array
    factors: BlockDiagonals
    bases: BlockDiagonals


class Coefficients(NamedTuple):
    """A step's scalars: m̂ = `m_weight` m + `g_weight` G, and v̂ = `v_weight` v."""

    b1: jax.Array
    b2: jax.Array
    eps: jax.Array
    m_weight: jax.Array
    g_weight: jax.Array
    v_weight: jax.Array

    @classmethod
    def at(
        cls, t: jax.Array, b1: jax.Array, b2: jax.Array, eps: jax.Array
    ) -> "Coefficients":
        """With the bias corrections of `optax.nadam` at step `t`."""
        m_weight, g_weight = b1 / (1 - b1 ** (t + 1)), (1 - b1) / (1 - b1**t)
        return cls(b1, b2, eps, m_weight, g_weight, v_weight=1 / (1 - b2**t))


@_per_layout
def adam_in_bases(
    layout: Layout, grads: jax.Array, state: LeafState, c: Coefficients
) -> tuple[jax.Array, LeafState, jax.Array]:
    """The update, the state with its new moments, and G."""
    g, m, v = map(as_real, (grads.astype(state.mu.dtype), state.mu, state.nu))
    if not layout.factored:
        g = spikes.clipped(g)
        update, m, v = _adam(g, m, v, c, lambda v: c.eps)
    else:
        view, trained, v = View.of(g, layout.shape), (v > 0) | (g != 0), jnp.abs(v)
        limit = spikes.limit(c.v_weight * view.sums(v), view.row_sums(g**2), c.eps)
        g = spikes.clipped(g, view.by_matrix(limit))
        g = sharded_like(blocks.into_bases(g, view, state.bases), m)
        eps = functools.partial(_eps_above_rounding, view, c)
        direction, m, v = _adam(g, m, v, c, eps)
        update = blocks.out_of_bases(direction, view, state.bases)
        update, v = jnp.where(trained, update, 0), _signed(v, trained)
    update, m, v = (as_leaf(x, like=grads) for x in (update, m, v))
    return update, state._replace(mu=m, nu=v), g


@_per_layout
def updated_factors(
    layout: Layout, factors: BlockDiagonals, g: jax.Array, v: jax.Array, c: Coefficients
) -> BlockDiagonals:
    """L and R, given the G and v of `adam_in_bases`. Meta-gradients skip G and v."""
    g, v = jax.lax.stop_gradient((g, jnp.abs(as_real(v))))
    view, weight = View.of(g, layout.shape), jax.lax.stop_gradient(c.v_weight)
    decay = c.b2**STEPS_PER_FACTOR_UPDATE

    def scales(means: jax.Array) -> jax.Array:
        return safe_sqrt(
            weight * (means + _WHITENING_FLOOR * means.mean(1, keepdims=True))
        )

    left, right = factors
    if left is not None:
        whitened = g / view.by_column(scales(view.column_sums(v) / layout.shape.rows))
        left = decay * left + (1 - decay) * blocks.row_gram(whitened, view, left)
    if right is not None:
        whitened = g / view.by_row(scales(view.row_sums(v) / layout.shape.columns))
        right = decay * right + (1 - decay) * blocks.column_gram(whitened, view, right)
    return Sides(left, right)


@_per_layout
def rotated_moments(
    layout: Layout, state: LeafState, rotations: BlockDiagonals
) -> LeafState:
    """The state with m and v in the new bases. `rotations` are U and W."""
    m, v = as_real(state.mu), as_real(state.nu)
    view = View.of(m, layout.shape)
    m = sharded_like(blocks.into_bases(m, view, rotations), m)
    # The variances of uncorrelated coordinates mix by the squares of the weights.
    squares = jax.tree.map(jnp.square, rotations)
    v = _signed(blocks.into_bases(jnp.abs(v), view, squares), v > 0)
    return state._replace(mu=as_leaf(m, like=state.mu), nu=as_leaf(v, like=state.nu))


def _adam(
    g: jax.Array, m: jax.Array, v: jax.Array, c: Coefficients, eps: Callable
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The direction and the next moments. `eps` is a function of the next v."""
    m = c.b1 * m + (1 - c.b1) * g
    v = c.b2 * v + (1 - c.b2) * g**2
    m_hat, v_hat = c.m_weight * m + c.g_weight * g, c.v_weight * v
    return m_hat / (safe_sqrt(v_hat) + eps(v)), m, v


def _signed(v: jax.Array, trained: jax.Array) -> jax.Array:
    """v as it is stored. Its sign is free, so it says which entries are trained."""
    return jnp.where(trained, jnp.maximum(v, jnp.finfo(v.dtype).tiny), -v)


def _eps_above_rounding(view: View, c: Coefficients, v: jax.Array) -> jax.Array:
    """Pᵀ g Q leaves rounding where G is zero, which Adam must not scale up."""
    mean = view.sums(jax.lax.stop_gradient(v)) / (view.shape.rows * view.shape.columns)
    typical = safe_sqrt(c.v_weight * mean)
    return view.by_matrix(c.eps + _ROTATION_ERROR * jnp.finfo(v.dtype).eps * typical)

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
KL-Shampoo. A leaf with no factors gets Nesterov Adam.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.core.arithmetic import largest, safe_sqrt, saturate
from curvopt.optimizers.kronecker import blocks
from curvopt.optimizers.kronecker.blocks import BlockDiagonals, Layout, Sides
from curvopt.optimizers.matrices import as_leaf, as_matrices, as_real

# The factors are updated in the last 1/4 of each period, so each update decays them by
# b2⁴. The first period updates them at every step, and so forgets its start sooner.
STEPS_PER_FACTOR_UPDATE = 4
# Added to a row's or column's mean of v, as a share of the whole matrix's. It keeps
# whitening from raising an idle row more than a hundredfold.
_WHITENING_FLOOR = 1e-4
# Gradients are capped at this power of the largest float: 1e15 in float32, where 3e8
# squares still have a finite sum. Adam's ratio does not depend on their size.
_GRADIENT_CAP_POWER = 0.39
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
    g = saturate(g, largest(g) ** _GRADIENT_CAP_POWER, source=g)

    g = _change_basis(blocks.into_bases, g, layout, state.bases)
    m = c.b1 * m + (1 - c.b1) * g
    v = c.b2 * v + (1 - c.b2) * g**2
    m_hat, v_hat = c.m_weight * m + c.g_weight * g, c.v_weight * v
    direction = m_hat / (safe_sqrt(v_hat) + _eps_above_rounding(layout, v, c))
    update = _change_basis(blocks.out_of_bases, direction, layout, state.bases)

    update, m, v = (as_leaf(x, like=grads) for x in (update, m, v))
    return update, state._replace(mu=m, nu=v), g


@_per_layout
def updated_factors(
    layout: Layout, factors: BlockDiagonals, g: jax.Array, v: jax.Array, c: Coefficients
) -> BlockDiagonals:
    """L and R, given the G and v of `adam_in_bases`. Meta-gradients skip G and v."""
    g, v = (as_matrices(x, layout.shape) for x in jax.lax.stop_gradient((g, v)))
    floor = _WHITENING_FLOOR * v.mean((1, 2), keepdims=True)
    decay = c.b2**STEPS_PER_FACTOR_UPDATE

    def whitened(mean_over: int) -> jax.Array:
        scales = v.mean(mean_over, keepdims=True) + floor
        return g / safe_sqrt(jax.lax.stop_gradient(c.v_weight) * scales)

    left, right = factors
    if left is not None:
        left = decay * left + (1 - decay) * blocks.row_gram(whitened(1), left)
    if right is not None:
        right = decay * right + (1 - decay) * blocks.column_gram(whitened(2), right)
    return Sides(left, right)


@_per_layout
def rotated_moments(
    layout: Layout, state: LeafState, rotations: BlockDiagonals
) -> LeafState:
    """The state with m and v in the new bases. `rotations` are U and W."""
    m = blocks.into_bases(as_matrices(state.mu, layout.shape), rotations)
    # The variances of uncorrelated coordinates mix by the squares of the weights.
    squares = jax.tree.map(jnp.square, rotations)
    v = blocks.into_bases(as_matrices(state.nu, layout.shape), squares)
    return state._replace(mu=as_leaf(m, like=state.mu), nu=as_leaf(v, like=state.nu))


def _change_basis(
    change: Callable, x: jax.Array, layout: Layout, bases: BlockDiagonals
) -> jax.Array:
    """Reshapes only around the product: XLA cannot write a reshaped moment in place."""
    if not layout.factored:
        return x
    return change(as_matrices(x, layout.shape), bases).reshape(x.shape)


def _eps_above_rounding(layout: Layout, v: jax.Array, c: Coefficients) -> jax.Array:
    """Pᵀ g Q leaves rounding where G is zero, which Adam must not scale up."""
    if not layout.factored:
        return c.eps
    matrices = jax.lax.stop_gradient(as_matrices(v, layout.shape))
    typical = safe_sqrt(c.v_weight * matrices.mean((1, 2), keepdims=True))
    eps = c.eps + _ROTATION_ERROR * jnp.finfo(v.dtype).eps * typical
    return jnp.broadcast_to(eps, layout.shape).reshape(v.shape)

"""Robust losses, as changes to the residuals. The losses ρ(z) are SciPy's.

With z = |r / scale|², the residual r √(ρ(z) / z) has the square scale² ρ(z). So a
robust fit is a plain one, and shares its every part.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

Loss = Literal["linear", "huber", "soft_l1", "cauchy"]
Reweighting = Callable[[jax.Array, Loss, jax.Array], jax.Array]


class _Shape(NamedTuple):
    """ρ(z) / z, and the curvature ρ' + 2 z ρ'' along a residual."""

    share: Callable[[jax.Array], jax.Array]
    curvature: Callable[[jax.Array], jax.Array]


def _huber(z: jax.Array) -> jax.Array:
    inverse = jax.lax.rsqrt(jnp.where(z > 1, z, 1))
    return inverse * (2 - inverse)


def _cauchy(z: jax.Array) -> jax.Array:
    z = jnp.maximum(z, jnp.finfo(z.dtype).eps)
    return jnp.log1p(z) / z


_SHAPES = {
    "huber": _Shape(_huber, lambda z: (z <= 1).astype(z.dtype)),
    "soft_l1": _Shape(lambda z: 2 / (1 + jnp.sqrt(1 + z)), lambda z: (1 + z) ** -1.5),
    "cauchy": _Shape(_cauchy, lambda z: (1 - z) / (1 + z) / (1 + z)),
}


def to_same_loss(residuals: jax.Array, loss: Loss, scale: jax.Array) -> jax.Array:
    """Residuals whose sum of squares is the robust loss."""
    if loss == "linear":
        return residuals
    return residuals * jnp.sqrt(_SHAPES[loss].share(_squares(residuals, scale)))


def to_same_curvature(residuals: jax.Array, loss: Loss, scale: jax.Array) -> jax.Array:
    """Residuals whose JᵀJ is the robust loss's curvature, where that is positive."""
    if loss == "linear":
        return residuals
    z = jax.lax.stop_gradient(_squares(residuals, scale))
    return residuals * jnp.sqrt(jnp.maximum(_SHAPES[loss].curvature(z), 0))


def _squares(residuals: jax.Array, scale: jax.Array) -> jax.Array:
    scaled = residuals / jnp.asarray(scale, residuals.real.dtype)
    return (scaled * scaled.conj()).real

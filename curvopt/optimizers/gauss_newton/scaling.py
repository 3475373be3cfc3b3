"""The params' scales, which make a step independent of their units."""

import jax
import jax.numpy as jnp

from curvopt.optimizers.gauss_newton.model import Model
from curvopt.optimizers.gauss_newton.residuals import norm

_FADING, _LIGHT_DAMPING = 0.5, 1e-2
_EVENING = 10


def remembered(scales: jax.Array, damping: jax.Array) -> jax.Array:
    """Moré keeps a column's largest norm. Here that fades while steps go well."""
    return jnp.where(damping < _LIGHT_DAMPING, _FADING, 1) * scales


def mobility(model: Model, scales: jax.Array, held: jax.Array) -> jax.Array:
    """The inverse scales, in the model's unit, and 0 for what cannot move."""
    return jnp.where(held | (scales == 0), 0, model.unit / scales)


def scaled(step: jax.Array | int, mobility: jax.Array) -> jax.Array:
    """A step in the params' scales, and 0 for what cannot move."""
    return jnp.where(mobility > 0, step / mobility, 0)


def evened(mobility: jax.Array) -> jax.Array:
    """A network trains best with one scale. Each stays within a factor of its own."""
    scales = scaled(1, mobility)
    typical = jnp.sqrt(jnp.count_nonzero(scales).astype(scales.dtype)) / norm(scales)
    even = jnp.clip(typical, mobility / _EVENING, mobility * _EVENING)
    return jnp.where(mobility > 0, even, 0)

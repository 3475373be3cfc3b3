"""From a radius to a step, at any granularity."""

import jax
import jax.numpy as jnp

from curvopt.history.precision import saturate


def clipped(radius: jax.Array, s_min: jax.Array, s_max: jax.Array) -> jax.Array:
    """S. Unlike `jnp.clip`, this sends a NaN radius to the floor."""
    return jnp.where(radius > s_min, jnp.minimum(radius, s_max), s_min)


def scaled(g: jax.Array, scale: jax.Array) -> jax.Array:
    """S·g. It saturates, since the learning rate may yet bring it into range."""
    return saturate(scale.astype(g.dtype) * g, g, jnp.finfo(g.dtype).max)

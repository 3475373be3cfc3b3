"""Element-wise functions that stay finite, and keep finite derivatives."""

from typing import Any

import jax
import jax.numpy as jnp


def largest(x: jax.Array) -> float:
    """The largest finite number of the array's dtype."""
    return float(jnp.finfo(x.dtype).max)


def saturate(value: jax.Array, limit: Any, *, source: jax.Array) -> jax.Array:
    """Clips `value` to ±limit, but lets a NaN or infinite `source` show through."""
    return jnp.where(jnp.isfinite(source), jnp.clip(value, -limit, limit), source)


def tally(total: jax.Array, events: jax.Array) -> jax.Array:
    """Counts events, and saturates."""
    return total + jnp.minimum(events, jnp.iinfo(total.dtype).max - total)


def safe_sqrt(square: jax.Array) -> jax.Array:
    """A square root that is never zero, and has a finite derivative at zero."""
    return jnp.sqrt(jnp.maximum(square, jnp.finfo(square.dtype).tiny))


def safe_divide(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """Divides with 0/0 = 0 and x/0 = ∞, and a finite derivative at both."""
    undefined = denominator == 0
    quotient = numerator / jnp.where(undefined, 1, denominator)
    return jnp.where(undefined & (numerator > 0), jnp.inf, quotient)


def tanh_up_to_one(x: jax.Array) -> jax.Array:
    """tanh on [−1, 1], to rounding, in far fewer CPU cycles than the general one."""
    if x.dtype != jnp.float32:
        return jnp.tanh(x)
    # Lambert's continued fraction, cut after five terms.
    square = x * x
    return x * (945 + square * (105 + square)) / (945 + square * (420 + 15 * square))

"""Central differences, for the entries of a Jacobian that JAX gives as NaN.

A model such as 1 / (1 + (k / dose) ** n) has a value at a dose of zero, and smooth
derivatives along its params. The chain rule meets 0 × ∞ on the way to them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from curvopt.core.branching import changed_if

# Each param costs six evaluations, all held at once.
MOST_PARAMS = 32
# Shorter steps serve where a longer one would cross a kink nearby.
_SHARES = 1, 2**-5, 2**-10
# Of a column's largest entry. Slopes on the two sides that differ by more are a kink.
_AGREEMENT = 0.02


def mended(
    jacobian: jax.Array, residuals: jax.Array, function: Callable, x: jax.Array
) -> jax.Array:
    """`jacobian`, of shape (shards, rows, params). At a kink its NaNs stay."""

    def slopes(lengths: jax.Array) -> jax.Array:
        moved = jax.vmap(function, out_axes=-1)(x + jnp.diag(lengths))
        return (moved - residuals[..., None]) / lengths

    def with_differences(jacobian: jax.Array) -> jax.Array:
        known = jnp.where(jnp.isfinite(jacobian), jnp.abs(jacobian), 0)
        effects = jax.lax.stop_gradient(known.max((0, 1)))
        lengths = jnp.outer(jnp.array(_SHARES, x.dtype), _longest_steps(effects, x))
        both = jax.vmap(jax.vmap(slopes))(jnp.stack([lengths, -lengths], 1))
        for ahead, behind in both:
            central = (ahead + behind) / 2
            smooth = jnp.abs(ahead - behind) <= _AGREEMENT * (
                effects + jnp.abs(central)
            )
            jacobian = jnp.where(jnp.isnan(jacobian) & smooth, central, jacobian)
        return jacobian

    # Sums find a NaN sooner than a test of each entry.
    undefined = jnp.isnan(jacobian.sum()) & jnp.isfinite(residuals.sum())
    return changed_if(undefined, with_differences, jacobian)


def _longest_steps(effects: jax.Array, x: jax.Array) -> jax.Array:
    """A share of each param, but enough to show beside the others' rounding."""
    sizes = jnp.abs(jax.lax.stop_gradient(x))
    matching = jnp.where(effects > 0, jnp.max(effects * sizes) / effects, 0)
    sizes = jnp.maximum(sizes, matching)
    return jnp.finfo(x.dtype).eps ** (1 / 3) * jnp.where(sizes > 0, sizes, 1)

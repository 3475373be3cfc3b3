"""Central differences, for the entries of a Jacobian that JAX gives as NaN.

A model such as 1 / (1 + (k / dose) ** n) has a value at a dose of zero, and smooth
derivatives along its params. The chain rule meets 0 × ∞ on the way to them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from curvopt.core.branching import changed_if


def mended(
    jacobian: jax.Array, residuals: jax.Array, function: Callable, x: jax.Array
) -> jax.Array:
    """`jacobian`, which has the axes of `function(x)` and then one for `x`."""

    def with_differences(jacobian: jax.Array) -> jax.Array:
        lengths = jax.lax.stop_gradient(_step_lengths(jacobian, x))
        ahead, behind = jax.vmap(jax.vmap(function, out_axes=-1))(
            x + jnp.stack([jnp.diag(lengths), -jnp.diag(lengths)])
        )
        return jnp.where(
            jnp.isnan(jacobian), (ahead - behind) / (2 * lengths), jacobian
        )

    undefined = jnp.isnan(jacobian) & jnp.isfinite(residuals)[..., None]
    return changed_if(undefined.any(), with_differences, jacobian)


def _step_lengths(jacobian: jax.Array, x: jax.Array) -> jax.Array:
    """A share of each param, but enough to show beside the others' rounding."""
    share = jnp.finfo(x.dtype).eps ** (1 / 3)
    effects = jnp.where(jnp.isfinite(jacobian), jnp.abs(jacobian), 0).max((0, 1))
    matching = jnp.where(effects > 0, jnp.max(effects * jnp.abs(x)) / effects, 0)
    sizes = jnp.maximum(jnp.abs(x), matching)
    return share * jnp.where(sizes > 0, sizes, 1)

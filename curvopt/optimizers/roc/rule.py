"""ROC's equations, with Δ the change since the last step.

    R = ‖Δθ‖² / (‖Δg‖² + ε)        `radius`
    S = clip(R, S_min, S_max)      `step_scale`
    v ← μ v + α S g                `scaled_gradient`, and then `roc`'s chain
    θ ← θ − v

The first step has no Δ. It takes R = 0, and so S = S_min.
"""

import jax
import jax.numpy as jnp

from curvopt.core.arithmetic import largest, safe_divide, safe_sqrt, saturate

# Our extension averages each coordinate's squares over about ten steps.
ELEMENT_DECAY = 0.9


def radius(
    squared_param_change: jax.Array, squared_grad_change: jax.Array, eps: jax.Array
) -> jax.Array:
    """R. On a quadratic it is 1/curvature²."""
    eps = eps.astype(squared_grad_change.dtype)
    return safe_divide(squared_param_change, squared_grad_change + eps)


def step_scale(radius: jax.Array, s_min: jax.Array, s_max: jax.Array) -> jax.Array:
    """S. Unlike `jnp.clip`, this sends a NaN radius to the floor."""
    return jnp.where(radius > s_min, jnp.minimum(radius, s_max), s_min)


def scaled_gradient(g: jax.Array, scale: jax.Array) -> jax.Array:
    """S g. It saturates, since the learning rate may yet bring it into range."""
    return saturate(scale.astype(g.dtype) * g, largest(g), source=g)


def secant_step(
    squared_param_change: jax.Array, squared_grad_change: jax.Array, eps: jax.Array
) -> jax.Array:
    """√R, which is 1/curvature. Our extension clips this for each coordinate, not R."""
    return safe_sqrt(radius(squared_param_change, squared_grad_change, eps))

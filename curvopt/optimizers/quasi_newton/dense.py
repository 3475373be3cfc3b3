"""The dense model: a whole inverse Hessian, by self-scaled Broyden updates."""

import jax
import jax.numpy as jnp
import optax

from curvopt.core import sharding
from curvopt.core.arithmetic import safe_sqrt
from curvopt.core.vectors import Space
from curvopt.optimizers.quasi_newton import limited


def from_pairs(model: limited.LimitedModelState, space: Space) -> jax.Array:
    """The matrix that a limited-memory model stands for."""
    identity = jnp.eye(space.size, dtype=space.dtype)
    matrix = jax.vmap(lambda row: limited.times(model, space, [row])[0])(identity)
    return sharding.replicated(matrix / 2 + matrix.T / 2)


def learn(
    matrix: jax.Array, pair: limited.Pair, expected: jax.Array, wanted: jax.Array
) -> jax.Array:
    """Al-Baali's update, in the form of Urbán, Stefanou and Pons (2025).

    Args:
      matrix: The inverse Hessian H.
      pair: What to learn.
      expected: sᵀH⁻¹s, the curvature that the matrix predicted.
      wanted: If false, the matrix stays as it is.
    """
    (s,), (y,), sy = optax.tree.where(wanted, tuple(pair), ([0], [0], 1))
    hy = times(matrix, y)
    yhy, expected = optax.tree.where(wanted, (jnp.sum(y * hy), expected), (1, 1))
    tau, phi = _scaling_and_family(expected / sy, yhy / sy, len(s))
    tau = jnp.where(wanted, tau, 1)
    # The three rank-one terms, as two. Each is a square, so H stays symmetric.
    weight = 1 / sy + phi * (yhy / sy) / (sy * tau)
    shift = phi / (sy * tau) / weight
    rest = (phi - 1) / (yhy * tau) - shift * (shift * weight)
    u, v = safe_sqrt(jnp.abs(weight)) * (s - shift * hy), safe_sqrt(jnp.abs(rest)) * hy
    change = jnp.sign(weight) * jnp.outer(u, u) + jnp.sign(rest) * jnp.outer(v, v)
    return sharding.replicated(matrix * (1 / tau) + change)


def times(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """The inverse Hessian times a vector."""
    return jnp.matmul(matrix, vector, precision=jax.lax.Precision.HIGHEST)


def _scaling_and_family(
    b: jax.Array, h: jax.Array, size: int
) -> tuple[jax.Array, jax.Array]:
    """τ, which divides H, and φ, which is 1 for BFGS and 0 for DFP."""
    a = jnp.maximum(b * h - 1, jnp.finfo(b.dtype).eps ** 0.5)
    # h (1 − √(a/(1 + a))), in a form that does not cancel when a is large.
    rho = jnp.minimum(1, h / (1 + a) / (1 + jnp.sqrt(a / (1 + a))))
    theta = jnp.maximum((rho - 1) / a, jnp.minimum(1 / rho, (1 - b) / b))
    sigma = jnp.maximum(1 + a * theta, rho)
    spread = sigma ** (1 / (1 - max(size, 2)))
    # The published rule never shrinks H, and in a winding valley it then overshoots
    # on every step. So H shrinks gently once it is over twice too large.
    size_ratio = jnp.where(b < 1, jnp.maximum(1, 0.5 / b) ** 0.25, 1 / b)
    tau = jnp.where(
        theta <= 0,
        jnp.minimum(size_ratio * spread, sigma),
        size_ratio * spread / jnp.maximum(1, theta * spread),
    )
    return tau, (1 - theta) / sigma

"""Derivatives of a step, for meta-gradients. The search itself has none."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from curvopt.core.precision import at_full_precision
from curvopt.core.tracing import closure_converted
from curvopt.optimizers.gauss_newton.residuals import Residuals


def with_tangent(
    step: jax.Array,
    residuals: Residuals,
    bounds: tuple[jax.Array, jax.Array] | None,
    mobility: jax.Array,
    damping: jax.Array,
) -> jax.Array:
    """`step`, with the derivative of a step at a fixed damping and fixed scales."""
    x = residuals.x
    closed, inputs = closure_converted(residuals.at, x)
    if bounds is None:
        return _damped(closed, step, mobility, damping, x, inputs)
    lower, upper = bounds[0] - x, bounds[1] - x
    free = (lower < step) & (step < upper)
    damped = _damped(closed, step, mobility * free, damping, x, inputs)
    return jnp.where(
        free | ~jnp.isfinite(x), damped, jnp.where(step <= lower, lower, upper)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _damped(residuals: Callable, step: jax.Array, *_: Any) -> jax.Array:
    return step


@_damped.defjvp
@at_full_precision
def _implicit_function_theorem(
    residuals: Callable, primals: tuple, tangents: tuple
) -> Any:
    """Jᵀ(r + J δ) + λ δ / M² stays at zero."""
    step, mobility, damping, x, inputs = primals

    def pulled(x: jax.Array, inputs: list, step: jax.Array, share: int) -> jax.Array:
        r, push = jax.linearize(lambda x: residuals(x, *inputs), x)
        return mobility * jax.linear_transpose(push, x)(share * r + push(step))[0]

    def product(t: jax.Array) -> jax.Array:
        return pulled(x, inputs, mobility * t, 0) + damping * t

    pull = jax.jvp(
        lambda x, inputs: pulled(x, inputs, step, 1), (x, inputs), tangents[-2:]
    )[1]
    tolerance = float(jnp.finfo(x.dtype).eps) ** 0.75
    moved = jax.lax.custom_linear_solve(
        product,
        pull,
        lambda product, right: jax.scipy.sparse.linalg.cg(
            product, right, tol=tolerance
        )[0],
        symmetric=True,
    )
    return step, -mobility * moved

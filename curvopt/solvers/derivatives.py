"""What the Hessian at a solution gives: its derivatives, and its covariance."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from curvopt.core.forms import Leaves
from curvopt.core.precision import at_full_precision
from curvopt.core.trees import Tree
from curvopt.core.vectors import as_reals
from curvopt.optimizers.bounds import Bounds, broadcast_bound

# Maps the free leaves and the arrays that they are solved for to the loss and its aux.
Objective = Callable[..., tuple[jax.Array, Tree]]
# Real coordinates: the most whose Hessian is formed for a derivative, and for errors.
_DENSE_AT_MOST, COVARIANCE_AT_MOST = 1_000, 10_000
_COLUMNS_AT_ONCE = 16
# Rounds of random products that find the params' scales. Each halves their log error.
_SCALING_ROUNDS, _SCALING_PROBES = 8, 4


class Solution(NamedTuple):
    """A stationary point.

    Attributes:
      params: The free leaves.
      outputs: The loss and its aux there.
    """

    params: Leaves
    outputs: tuple[jax.Array, Tree]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicit(
    objective: Objective, solution: Solution, inputs: list, bounds: Bounds | None
) -> tuple[Leaves, tuple]:
    """The solution's params and outputs, as functions of the inputs and the bounds."""
    return solution.params, solution.outputs


@implicit.defjvp
@at_full_precision
def _implicit_function_theorem(
    objective: Objective, primals: tuple, tangents: tuple
) -> Any:
    """A param on a bound moves with it. The rest keep their gradient at 0."""
    (solution, inputs, bounds), (_, input_tangents, bound_tangents) = primals, tangents
    params, outputs = implicit(objective, solution, inputs, bounds)
    x, unravel = as_reals(params)
    gradient = jax.grad(lambda x, inputs: objective(unravel(x), *inputs)[0])
    free, held_tangent = jnp.ones(x.shape, bool), jnp.zeros_like(x)
    if bounds is not None:
        on_lower, on_upper = _active(x, gradient(x, inputs), bounds, params)
        lower, upper = (spread(side, params) for side in bound_tangents)
        free = ~on_lower & ~on_upper
        held_tangent = jnp.where(on_lower, lower, jnp.where(on_upper, upper, 0))
    pull = jax.jvp(gradient, (x, inputs), (held_tangent, input_tangents))[1]

    def solve(product: Callable, right: jax.Array) -> jax.Array:
        if x.size <= _DENSE_AT_MOST:
            return _pseudo_inverse(product, x)[0] @ right
        return _conjugate_gradients(product, right)

    product = _hessian_product(lambda x: gradient(x, inputs), x, free)
    moved = jax.lax.custom_linear_solve(
        product, jnp.where(free, -pull, 0), solve, symmetric=True
    )
    tangent = unravel(jnp.where(free, moved, held_tangent))
    changes = jax.jvp(objective, (params, *inputs), (tangent, *input_tangents))[1]
    return (params, outputs), (tangent, changes)


def inverse_hessian(
    loss: Callable[[Leaves], jax.Array], params: Leaves, bounds: Bounds | None
) -> jax.Array:
    """As a covariance. A param along which the loss curves down has NaN."""
    x, unravel = as_reals(params)
    gradient = jax.grad(lambda x: loss(unravel(x)))
    free = off_bounds(x, gradient(x), bounds, params)
    inverse, flat, concave = _pseudo_inverse(_hessian_product(gradient, x, free), x)
    inverse = jnp.where(concave | concave[:, None], jnp.nan, inverse)
    return as_covariance(inverse, free, flat & ~concave)


def as_covariance(inverse: jax.Array, free: jax.Array, flat: jax.Array) -> jax.Array:
    """With infinite variance where the loss is flat, and none where a bound holds."""
    inverse = jnp.where(flat | flat[:, None], jnp.nan, inverse)
    inverse = jnp.where(jnp.diag(flat), jnp.inf, inverse)
    return jnp.where(free & free[:, None], inverse, 0)


def off_bounds(
    x: jax.Array, g: jax.Array, bounds: Bounds | None, params: Leaves
) -> jax.Array:
    """Which coordinates no bound holds against the gradient `g`."""
    if bounds is None:
        return jnp.ones(x.shape, bool)
    return ~jnp.logical_or(*_active(x, g, bounds, params))


def spread(side: Leaves, params: Leaves) -> jax.Array:
    """One side of the bounds, for each real coordinate."""
    return as_reals(list(map(broadcast_bound, side, params)))[0]


def _active(x: jax.Array, g: jax.Array, bounds: Bounds, params: Leaves) -> tuple:
    """Which coordinates their lower bound holds, and which their upper."""
    lower, upper = (spread(side, params) for side in bounds)
    return (x == lower) & ((g > 0) | (lower == upper) & (g == 0)), (x == upper) & (
        g < 0
    )


def _hessian_product(gradient: Callable, x: jax.Array, free: jax.Array) -> Callable:
    """Among the free coordinates. For the others it is the identity."""

    def product(v: jax.Array) -> jax.Array:
        return jnp.where(free, jax.jvp(gradient, (x,), (jnp.where(free, v, 0),))[1], v)

    return product


def _pseudo_inverse(
    product: Callable, x: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Also which coordinates have a part in a flat direction, and in a concave one."""
    eps, batch = jnp.finfo(x.dtype).eps, min(x.size, _COLUMNS_AT_ONCE)

    def times(basis: jax.Array) -> jax.Array:
        return jax.lax.map(product, basis.T, batch_size=batch).T

    # With a unit diagonal, what counts as flat does not depend on the params' units.
    matrix = times(jnp.eye(x.size, dtype=x.dtype))
    diagonal = jnp.abs(jnp.diag(matrix))
    scale = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))[:, None]
    values, vectors = jnp.linalg.eigh(scale * matrix * scale.T)
    # The matrix loses a shallow valley to rounding, but a product along it does not.
    floor = eps * jnp.maximum(jnp.abs(values).max(), 1)
    basis = scale * vectors * jax.lax.rsqrt(jnp.maximum(jnp.abs(values), floor))
    values, vectors = jnp.linalg.eigh(basis.T @ times(basis))
    flat, basis = jnp.abs(values) <= 8 * eps**0.5, basis @ vectors
    inverse = (basis * jnp.where(flat, 0, 1 / jnp.where(flat, 1, values))) @ basis.T
    squares = (basis / scale) ** 2 / jnp.sum((basis / scale) ** 2, 0)
    shares = (jnp.sum(squares * part, 1) for part in (flat, ~flat & (values < 0)))
    in_flat, in_concave = (share > eps**0.5 for share in shares)
    return inverse, in_flat, in_concave


def _conjugate_gradients(product: Callable, right: jax.Array) -> jax.Array:
    """NaN, rather than a wrong answer, if they do not converge."""
    eps = jnp.finfo(right.dtype).eps

    def equilibrated(scale: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        signs = jax.random.rademacher(key, (_SCALING_PROBES, right.size), right.dtype)
        rows = scale * jnp.abs(jax.vmap(product)(scale * signs)).mean(0)
        return scale * jax.lax.rsqrt(jnp.where(rows > 0, rows, 1)), None

    keys = jax.random.split(jax.random.key(0), _SCALING_ROUNDS)
    scale, _ = jax.lax.scan(equilibrated, jnp.ones(right.shape, right.dtype), keys)

    def scaled(v: jax.Array) -> jax.Array:
        return scale * product(scale * v)

    found, _ = jax.scipy.sparse.linalg.cg(scaled, scale * right, tol=float(eps) ** 0.75)
    residual, size = map(
        jnp.linalg.norm, (scaled(found) - scale * right, scale * right)
    )
    return jnp.where(residual <= eps**0.25 * size, scale * found, jnp.nan)

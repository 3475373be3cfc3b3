"""One evaluation, reduced to the scalars that the search judges it by."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.core.branching import when
from curvopt.core.dtypes import Rounding
from curvopt.core.vectors import Space, Vector
from curvopt.optimizers.bounds import Box


class Point(NamedTuple):
    """Params, and the gradient there."""

    x: Vector
    g: Vector


class Evaluation(NamedTuple):
    """What one call shows, with s the step from the best point to its params x.

    Attributes:
      value: The loss.
      value_eps: The relative rounding of the loss.
      finite: Whether the loss and the gradient g are.
      outside: Whether x is outside the bounds.
      met_bound: Whether the step ended on a bound.
      moved: Whether x is not where the last update put it, or the bounds have moved.
      at_best: Whether x is the best point, to rounding.
      grad_norm: ‖g‖, for g projected by the bounds.
      scaled_grad_norm: The same, weighted by the model's diagonal.
      grad_change: The fall in the loss that the change in g alone would promise.
      slope_before: The best point's gradient times s.
      slope_after: g·s.
      sensitivity: Σ|gᵢxᵢ| at the best point: the first-order change in the loss if
        each free parameter changed by its own size.
      stiffness: Σ xᵢ² ∂²f/∂xᵢ², by the model's diagonal: the second-order change.
    """

    value: jax.Array
    value_eps: float
    finite: jax.Array
    outside: jax.Array
    met_bound: jax.Array
    moved: jax.Array
    at_best: jax.Array
    grad_norm: jax.Array
    scaled_grad_norm: jax.Array
    grad_change: jax.Array
    slope_before: jax.Array
    slope_after: jax.Array
    sensitivity: jax.Array
    stiffness: jax.Array


def measure(
    space: Space,
    box: Box,
    value: jax.Array,
    points: tuple[Point, Point, Vector],
    scale: tuple[Vector, jax.Array],
    rounding: Rounding,
    trying: jax.Array,
) -> Evaluation:
    """Measures a call.

    Args:
      space: Of the vectors.
      box: The bounds.
      value: The loss at the params.
      points: The params, the best point, and where the params should be.
      scale: The model's diagonal, and the unit of loss that it is in.
      rounding: Within which two points are the same.
      trying: Whether a trial point was asked for.
    """
    info, (diagonal, unit) = jnp.finfo(space.dtype), jax.lax.stop_gradient(scale)
    (x, g), (best, best_g), aimed = points
    s = jax.tree.map(jnp.subtract, x, best)
    slopes = space.dot(best_g, s), space.dot(g, s)
    # The rest only decide between branches.
    (x, g), (best, best_g), aimed = jax.lax.stop_gradient(points)
    free, share = box.free_gradient(x, g), 0.5 / max(space.size, 1)
    # The gradient's squares could leave the range that the gradient itself is in.
    mean = space.sum(lambda g, free: jnp.abs(free) * share + 0 * g, g, free)
    typical = jnp.where(mean > 0, jnp.clip(mean, info.tiny, 1 / info.tiny), 1)
    norm = typical * jnp.sqrt(space.sum(lambda g: (g / typical) ** 2, free))

    def promised(d: jax.Array, g: jax.Array) -> jax.Array:
        return d * (g / unit) * (g / unit)

    def apart(x: jax.Array, point: jax.Array, best: jax.Array) -> jax.Array:
        # The way to a point may have led from a trial 100 times as far out.
        size = jnp.abs(point) + 100 * jnp.abs(point - best)
        return jnp.abs(x - point) > 4 * (rounding.eps * size + rounding.tiny)

    ends = [side for side in box if side is not None]

    def arrived(x: jax.Array, best: jax.Array, *ends: jax.Array) -> jax.Array:
        return (x != best) & ((x == ends[0]) | (x == ends[1]))

    def infeasible(point: Vector) -> jax.Array:
        if not box.bounded:
            return jnp.array(False)
        return space.any(jnp.not_equal, point, box.project(point))

    stiffness = space.sum(lambda d, x: jnp.where(d > 0, x * (x / d), 0), diagonal, best)

    def against_best() -> tuple[jax.Array, jax.Array]:
        change = space.sum(lambda d, a, b: promised(d, a - b), diagonal, g, best_g)
        return ~space.any(apart, x, best, best), unit * change

    # A trial downhill is judged without these, which spares two passes over memory.
    downhill = trying & (slopes[0] < 0)
    at_best, grad_change = when(~downhill, against_best, lambda: (~downhill, 0 * unit))
    return Evaluation(
        value=value.astype(space.dtype),
        value_eps=max(float(info.eps), Rounding.of(value).eps),
        finite=jnp.isfinite(mean) & jnp.isfinite(value.astype(space.dtype)),
        outside=infeasible(x),
        met_bound=space.any(arrived, x, best, *ends) if ends else jnp.array(False),
        moved=space.any(apart, x, aimed, best) | infeasible(best),
        at_best=at_best,
        grad_norm=jnp.minimum(norm, info.max),
        scaled_grad_norm=jnp.sqrt(
            jnp.fmin(space.sum(promised, diagonal, free), info.max)
        ),
        grad_change=grad_change,
        slope_before=slopes[0],
        slope_after=slopes[1],
        sensitivity=space.sum(
            lambda g, x: jnp.abs(g * x), box.free_gradient(best, best_g), best
        ),
        stiffness=jnp.minimum(unit * stiffness, info.max),
    )

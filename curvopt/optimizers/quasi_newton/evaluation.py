"""One evaluation, reduced to the scalars that the step search judges it by."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.core.trees import Tree
from curvopt.core.vectors import Space, Vector


class Rounding(NamedTuple):
    """The relative and the absolute error with which an update can place params."""

    eps: float
    tiny: float

    @classmethod
    def of(cls, tree: Tree) -> "Rounding":
        """That of the tree's coarsest dtype."""
        infos = [jnp.finfo(leaf.dtype) for leaf in jax.tree.leaves(tree)]
        return cls(max(float(i.eps) for i in infos), max(float(i.tiny) for i in infos))


class Evaluation(NamedTuple):
    """What one call shows, with s the step from the best point to its params.

    Attributes:
      value: The loss, or None.
      value_eps: The relative rounding of the loss.
      eps: The relative rounding of the params.
      finite: Whether the loss and the gradient g are.
      moved: Whether the params are not where the last update put them.
      at_best: Whether they are the best point.
      grad_norm: ‖g‖.
      grad_differs: Whether g is clearly not the best point's gradient.
      slope_before: The best point's gradient times s.
      slope_after: g·s.
      distance: ‖s‖.
      size: ‖params‖.
      sensitivity: How far the loss can change if each parameter changes by its size.
    """

    value: jax.Array | None
    value_eps: float
    eps: float
    finite: jax.Array
    moved: jax.Array
    at_best: jax.Array
    grad_norm: jax.Array
    grad_differs: jax.Array
    slope_before: jax.Array
    slope_after: jax.Array
    distance: jax.Array
    size: jax.Array
    sensitivity: jax.Array


def measure(
    space: Space,
    points: tuple[Vector, Vector, Vector],
    grads: tuple[Vector, Vector],
    value: jax.Array | None,
    rounding: Rounding,
) -> Evaluation:
    """Measures a call.

    Args:
      space: Of the vectors.
      points: The params, the best point, and where the params should be.
      grads: The gradients at the first two.
      value: The loss at the params, or None.
      rounding: Within which two points are the same.
    """
    (x, best, aimed), (g, best_g) = points, grads
    s = jax.tree.map(jnp.subtract, x, best)
    info, share = jnp.finfo(space.dtype), 1 / max(space.size, 1)
    # The gradient's squares could leave the range that the gradient itself is in.
    typical = jax.lax.stop_gradient(space.sum(lambda g: jnp.abs(g) * (share / 2), g))
    unit = jnp.where(typical > 0, jnp.clip(typical, info.tiny, 1 / info.tiny), 1)
    norm = jnp.minimum(unit * space.norm(jax.tree.map(lambda g: g / unit, g)), info.max)
    change = space.sum(lambda g, old: jnp.abs(g - old) * (share / 2), g, best_g)
    finite, value_eps = jnp.isfinite(typical), float(info.eps)
    if value is not None:
        value_eps = max(value_eps, Rounding.of(value).eps)
        value = value.astype(space.dtype)
        finite &= jnp.isfinite(value)

    def apart(x: jax.Array, point: jax.Array, best: jax.Array) -> jax.Array:
        # The way to a point may have led from a trial 100 times as far out.
        scale = jnp.abs(point) + 100 * jnp.abs(point - best)
        allowed = 4 * (rounding.eps * scale + rounding.tiny)
        return (jnp.abs(x - point) > allowed).astype(x.dtype)

    return Evaluation(
        value=value,
        value_eps=value_eps,
        eps=rounding.eps,
        finite=finite,
        moved=space.sum(apart, x, aimed, best) > 0,
        at_best=space.sum(apart, x, best, best) == 0,
        grad_norm=norm,
        grad_differs=change > 1e-3 * typical,
        slope_before=space.dot(best_g, s),
        slope_after=space.dot(g, s),
        distance=space.norm(s),
        size=space.norm(x),
        sensitivity=space.sum(lambda g, x: jnp.abs(g * x), best_g, best),
    )

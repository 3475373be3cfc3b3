"""A transformation that measures curvature, and changes no update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core import assembly, checks, norms
from curvopt.core.arithmetic import safe_divide, safe_sqrt
from curvopt.core.sharding import full_like
from curvopt.core.trees import Tree
from curvopt.history.differences import inner_products
from curvopt.history.record import Point, record


class TrackCurvatureState(NamedTuple):
    """State of `track_curvature`. Its measurements are 0 until the second step.

    Attributes:
      count: Steps taken.
      prev_params: The params that the last step was given.
      prev_grads: The gradients that the last step was given.
      prev_grad_norm: Their norm.
      path_curvature: Δθ·Δg / ‖Δθ‖².
      radius: ‖Δθ‖² / ‖Δg‖².
      grad_angle: The angle between the last two gradients, in radians.
    """

    count: jax.Array  # type: ignore[assignment]
    prev_params: optax.Params
    prev_grads: optax.Updates
    prev_grad_norm: jax.Array
    path_curvature: jax.Array
    radius: jax.Array
    grad_angle: jax.Array


def track_curvature(*, axis_name: Any = None) -> optax.GradientTransformationExtraArgs:
    """Measures curvature for `curvopt.diagnostics`, and passes updates through.

    It takes what reaches it for the gradient, so put it first in a chain.

    Args:
      axis_name: As for `roc`.

    Returns:
      A transformation whose `update` needs `params`.

    Examples:
      >>> import curvopt, jax.numpy as jnp, optax
      >>> tx = optax.chain(curvopt.track_curvature(), optax.adam(0.1))
      >>> x = jnp.array([1.0, -2.0])
      >>> state = tx.init(x)
      >>> for _ in range(2):
      ...     updates, state = tx.update(3 * x, state, x)
      ...     x = optax.apply_updates(x, updates)
      >>> print(f"{curvopt.diagnostics(state)['curvature/along_path']:.3f}")
      3.000
    """

    def update(grads: Tree, state: TrackCurvatureState, params: Tree) -> Any:
        return _update(grads, state, params, norms.leaf_axes(axis_name, grads))

    init = functools.partial(_init, axis_name=axis_name)
    return assembly.transformation(init, update, params_needed_by="track_curvature")


def _init(params: Tree, axis_name: Any) -> TrackCurvatureState:
    return TrackCurvatureState(
        jnp.zeros((), jnp.int32),
        full_like(params),
        full_like(params),
        *(norms.zero_total(params, axis_name) for _ in range(4)),
    )


@functools.partial(jax.jit, static_argnames="axes")
def _update(
    grads: Tree, state: TrackCurvatureState, params: Tree, axes: norms.LeafAxes
) -> tuple[Tree, TrackCurvatureState]:
    checks.check_same_tree(grads, state.prev_grads, "the state")
    # No update depends on what is measured, so meta-gradients need not either.
    current = jax.lax.stop_gradient(Point(params, grads))
    previous = Point(state.prev_params, state.prev_grads)
    (ss, yy, sy, gg), tokens = inner_products(
        (("Δθ", "Δθ"), ("Δg", "Δg"), ("Δθ", "Δg"), ("g", "g")), current, previous, axes
    )
    grad_norm = jnp.sqrt(gg)

    def after_first_step(value: jax.Array) -> jax.Array:
        return jnp.where(state.count > 0, value, 0)

    recorded, updates = record(current, previous, tokens, grads)
    return updates, TrackCurvatureState(
        count=optax.safe_increment(state.count),
        prev_params=recorded.params,
        prev_grads=recorded.grads,
        prev_grad_norm=grad_norm,
        path_curvature=after_first_step(safe_divide(jnp.where(ss > 0, sy, 0), ss)),
        radius=after_first_step(safe_divide(ss, yy)),
        grad_angle=after_first_step(
            _angle(grad_norm, state.prev_grad_norm, jnp.sqrt(yy))
        ),
    )


def _angle(a: jax.Array, b: jax.Array, opposite: jax.Array) -> jax.Array:
    """A triangle's angle from its sides. Unlike arccos, this resolves small ones."""
    gap = jnp.abs(a - b)
    half_sine = safe_sqrt((opposite - gap) * (opposite + gap))
    half_cosine = safe_sqrt((a + b - opposite) * (a + b + opposite))
    return jnp.where((a == 0) | (b == 0), 0, 2 * jnp.arctan2(half_sine, half_cosine))

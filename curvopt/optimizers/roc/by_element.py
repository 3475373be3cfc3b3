"""Our extension of ROC to one radius for each coordinate: a smoothed secant step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.history import buffers
from curvopt.history.precision import (
    Tree,
    cast_all,
    map_coordinates,
    ratio,
    root,
    scalar_dtype,
    widen,
)
from curvopt.optimizers import checks
from curvopt.optimizers.roc.bounds import clipped, scaled

SMOOTHING = 0.9


class ScaleByElementRocState(NamedTuple):
    """State of `scale_by_roc` with `granularity="element"`.

    Attributes:
      count: Steps taken.
      prev_params: The params that the last step was given.
      prev_grads: The gradients that the last step was given.
      squared_param_change: The moving average of Δθ².
      squared_grad_change: The moving average of Δg².
      last_settings: The last step's `s_min`, `s_max` and `eps`. With them,
        `diagnostics` works out its statistics, so that no step pays for them.
    """

    count: jax.Array  # type: ignore[assignment]
    prev_params: optax.Params
    prev_grads: optax.Updates
    squared_param_change: optax.Params
    squared_grad_change: optax.Updates
    last_settings: tuple[jax.Array, ...]


def radius(moved: jax.Array, turned: jax.Array, eps: jax.Array) -> jax.Array:
    """1/curvature, from the averages of Δθ² and Δg²."""
    return root(ratio(moved, turned + eps.astype(turned.dtype)))


def init(params: Tree) -> ScaleByElementRocState:
    """The state before the first step."""
    return ScaleByElementRocState(
        jnp.zeros((), jnp.int32),
        buffers.full_like(params),
        buffers.full_like(params),
        buffers.full_like(widen(params)),
        buffers.full_like(widen(params)),
        tuple(jnp.zeros((), scalar_dtype(params)) for _ in range(3)),
    )


@jax.jit
def update(
    grads: Tree, state: ScaleByElementRocState, params: Tree, hyperparameters: tuple
) -> tuple[Tree, ScaleByElementRocState]:
    """S·g, and the next state."""
    checks.check_same_tree(grads, state.prev_grads, "the state")
    s_min, s_max, eps = cast_all(hyperparameters, scalar_dtype(grads))

    def smooth(average: jax.Array, change: jax.Array) -> jax.Array:
        # fmin caps ∞ − ∞ too, which would otherwise stay in the average for good.
        square = jnp.fmin(change**2, jnp.finfo(change.dtype).max / 2)
        square = jnp.where(state.count > 0, square, 0)
        return SMOOTHING * average + (1 - SMOOTHING) * square

    def rule(g: jax.Array, moved: jax.Array, turned: jax.Array) -> jax.Array:
        return scaled(g, clipped(radius(moved, turned, eps), s_min, s_max))

    step = buffers.change(params, state.prev_params)
    turn = buffers.change(grads, state.prev_grads)
    moved = map_coordinates(smooth, state.squared_param_change, step)
    turned = map_coordinates(smooth, state.squared_grad_change, turn)
    updates = map_coordinates(rule, grads, moved, turned)

    prev_params = buffers.overwrite(state.prev_params, params, after=moved)
    return buffers.once_recorded(
        updates, prev_params, after=moved
    ), ScaleByElementRocState(
        optax.safe_increment(state.count),
        prev_params,
        buffers.overwrite(state.prev_grads, grads, after=turned),
        moved,
        turned,
        # A bare argument would come back as the caller's own buffer.
        tuple(map(jnp.abs, (s_min, s_max, eps))),
    )

"""Our extension of ROC to one radius for each coordinate: a smoothed secant step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core import checks
from curvopt.core.arithmetic import largest
from curvopt.core.dtypes import cast_all, map_coordinates, scalar_dtype, widen
from curvopt.core.sharding import full_like
from curvopt.core.trees import Tree
from curvopt.history.record import Point, change, record
from curvopt.optimizers.roc import rule


class ScaleByElementRocState(NamedTuple):
    """State of `scale_by_roc` with `granularity="element"`.

    Attributes:
      count: Steps taken.
      prev_params: The params that the last step was given.
      prev_grads: That step's gradients, in the params' dtypes.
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


def init(params: Tree) -> ScaleByElementRocState:
    """The state before the first step."""
    return ScaleByElementRocState(
        count=jnp.zeros((), jnp.int32),
        prev_params=full_like(params),
        prev_grads=full_like(params),
        squared_param_change=full_like(widen(params)),
        squared_grad_change=full_like(widen(params)),
        last_settings=tuple(jnp.zeros((), scalar_dtype(params)) for _ in range(3)),
    )


@jax.jit
def update(
    grads: Tree, state: ScaleByElementRocState, params: Tree, hyperparameters: tuple
) -> tuple[Tree, ScaleByElementRocState]:
    """S g, and the next state."""
    checks.check_same_tree(grads, state.prev_grads, "the state")
    s_min, s_max, eps = cast_all(hyperparameters, scalar_dtype(grads))
    current, previous = Point(params, grads), Point(state.prev_params, state.prev_grads)

    def averaged(average: jax.Array, delta: jax.Array) -> jax.Array:
        # fmin caps ∞ − ∞ too, which would otherwise stay in the average for good.
        square = jnp.fmin(delta**2, largest(delta) / 2)
        square = jnp.where(state.count > 0, square, 0)
        return rule.ELEMENT_DECAY * average + (1 - rule.ELEMENT_DECAY) * square

    def scaled(g: jax.Array, of_params: jax.Array, of_grads: jax.Array) -> jax.Array:
        secant = rule.secant_step(of_params, of_grads, eps)
        return rule.scaled_gradient(g, rule.step_scale(secant, s_min, s_max))

    squares = Point(state.squared_param_change, state.squared_grad_change)
    squares = map_coordinates(averaged, squares, change(current, previous))
    updates = map_coordinates(scaled, grads, squares.params, squares.grads)

    recorded, updates = record(current, previous, tokens=squares, updates=updates)
    return updates, ScaleByElementRocState(
        count=optax.safe_increment(state.count),
        prev_params=recorded.params,
        prev_grads=recorded.grads,
        squared_param_change=squares.params,
        squared_grad_change=squares.grads,
        # `abs` only copies: the caller's own buffers must stay out of a donated state.
        last_settings=tuple(map(jnp.abs, (s_min, s_max, eps))),
    )

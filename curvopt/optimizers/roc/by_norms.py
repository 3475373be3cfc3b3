"""The published radius, a ratio of norms, over the whole tree or each leaf."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core import checks, norms
from curvopt.core.dtypes import cast_all, map_coordinates
from curvopt.core.sharding import full_like
from curvopt.core.trees import Tree, with_leaves
from curvopt.history import sketch
from curvopt.history.differences import inner_products
from curvopt.history.record import Point, record
from curvopt.optimizers.roc import rule


class ScaleByRocState(NamedTuple):
    """State of `scale_by_roc`.

    With a radius for each leaf, the last four are means over the leaves. They are kept
    for `diagnostics` alone.

    Attributes:
      count: Steps taken.
      prev_params: The params that the last step was given, or their sketch.
      prev_grads: That step's gradients, in the params' dtypes, or their sketch.
      radius: The last R, before clipping. It is 0 on the first step.
      step_scale: The last S.
      floor_fraction: The share of all steps on which S was `s_min`.
      ceiling_fraction: The share of all steps on which S was `s_max`.
    """

    count: jax.Array  # type: ignore[assignment]
    prev_params: optax.Params
    prev_grads: optax.Updates
    radius: jax.Array
    step_scale: jax.Array
    floor_fraction: jax.Array
    ceiling_fraction: jax.Array


def init(params: Tree, *, sketched: bool, axis_name: Any) -> ScaleByRocState:
    """The state before the first step."""
    empty = sketch.zeros_like if sketched else full_like
    zeros = (norms.zero_total(params, axis_name) for _ in range(4))
    return ScaleByRocState(
        jnp.zeros((), jnp.int32), empty(params), empty(params), *zeros
    )


@functools.partial(jax.jit, static_argnames=("axes", "per_leaf", "sketched"))
def update(
    grads: Tree,
    state: ScaleByRocState,
    params: Tree,
    hyperparameters: tuple,
    *,
    axes: norms.LeafAxes,
    per_leaf: bool,
    sketched: bool,
) -> tuple[Tree, ScaleByRocState]:
    """S g, and the next state."""
    s_min, s_max, eps = cast_all(hyperparameters, state.radius.dtype)
    changes, recording = measure(grads, state, params, axes, per_leaf, sketched)
    radius = rule.radius(*changes, eps)
    radius = jnp.where(state.count > 0, radius, 0)
    scale = rule.step_scale(radius, s_min, s_max)
    recorded, updates = recording(scaled_gradients(grads, scale))
    count = optax.safe_increment(state.count)
    return updates, ScaleByRocState(
        count=count,
        prev_params=recorded.params,
        prev_grads=recorded.grads,
        radius=radius.mean(),
        step_scale=scale.mean(),
        floor_fraction=_running_mean(state.floor_fraction, scale == s_min, count),
        ceiling_fraction=_running_mean(state.ceiling_fraction, scale == s_max, count),
    )


def measure(
    grads: Tree,
    state: Any,
    params: Tree,
    axes: norms.LeafAxes,
    per_leaf: bool,
    sketched: bool,
) -> tuple[tuple[jax.Array, jax.Array], Callable[[Tree], tuple[Point, Tree]]]:
    """‖Δθ‖² and ‖Δg‖², and `history.record` for this point, to be given the updates."""
    current, previous = Point(params, grads), Point(state.prev_params, state.prev_grads)
    if sketched:
        _check_not_split(params, axes)
        current = sketch.sketch(current)
    history = "the state (as sketches)" if sketched else "the state"
    checks.check_same_tree(current.grads, previous.grads, history)
    (of_params, of_grads), tokens = inner_products(
        (("Δθ", "Δθ"), ("Δg", "Δg")), current, previous, axes, per_leaf
    )
    return (of_params, of_grads), functools.partial(record, current, previous, tokens)


def scaled_gradients(grads: Tree, scale: jax.Array) -> Tree:
    """`scale` is one for all leaves, or a vector of one for each."""
    leaves = jax.tree.leaves(grads)
    scales = scale if scale.ndim else [scale] * len(leaves)
    return with_leaves(grads, map(_scaled_leaf, leaves, scales))


# The jit traces it once for all leaves of one shape.
@jax.jit
def _scaled_leaf(g: jax.Array, scale: jax.Array) -> jax.Array:
    return map_coordinates(functools.partial(rule.scaled_gradient, scale=scale), g)


def _running_mean(mean: jax.Array, events: jax.Array, count: jax.Array) -> jax.Array:
    return mean + (jnp.mean(events, dtype=mean.dtype) - mean) / count


def _check_not_split(params: Tree, axes: norms.LeafAxes) -> None:
    if any(norms.splitting_axes(jax.tree.leaves(params), axes)):
        raise ValueError(
            'history="sketch" cannot take params that are split by hand (shard_map, '
            "or `axis_name`), since the result would depend on the split. Shard them "
            'under jit, or use history="exact".'
        )

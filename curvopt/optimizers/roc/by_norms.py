"""The published radius, a ratio of norms, over the whole tree or each leaf."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.history import buffers, norms
from curvopt.history.differences import inner_products
from curvopt.history.precision import Tree, cast_all, map_coordinates, ratio
from curvopt.history.sketch import sketch
from curvopt.optimizers import checks
from curvopt.optimizers.roc.bounds import clipped, scaled


class ScaleByRocState(NamedTuple):
    """State of `scale_by_roc`. With a radius for each leaf, scalars average those.

    Attributes:
      count: Steps taken.
      prev_params: The params that the last step was given, or their sketch.
      prev_grads: The gradients that the last step was given, or their sketch.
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
    seen = sketch(params) if sketched else params
    return ScaleByRocState(
        jnp.zeros((), jnp.int32),
        buffers.full_like(seen),
        buffers.full_like(seen),
        *(norms.zero(params, axis_name) for _ in range(4)),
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
    """S·g, and the next state."""
    s_min, s_max, eps = cast_all(hyperparameters, state.radius.dtype)
    if sketched and any(norms.splitting_axes(jax.tree.leaves(params), axes)):
        raise ValueError(
            'history="sketch" cannot take params that are split by hand (shard_map, '
            "or `axis_name`), since the result would depend on the split. Shard them "
            'under jit, or use history="exact".'
        )
    seen_params, seen_grads = sketch((params, grads)) if sketched else (params, grads)
    checks.check_same_tree(
        seen_grads, state.prev_grads, "the state" + sketched * " (as sketches)"
    )
    moved, turned = inner_products(
        _squares,
        (seen_params, seen_grads),
        (state.prev_params, state.prev_grads),
        axes,
        per_leaf,
    )

    radius = ratio(moved.value, turned.value + eps)
    radius = jnp.where(state.count > 0, radius, 0)
    scale = clipped(radius, s_min, s_max)
    leaves, structure = jax.tree.flatten(grads)
    scales = jax.tree.unflatten(
        structure, scale if scale.ndim else [scale] * len(leaves)
    )
    updates = jax.tree.map(_scaled_leaf, grads, scales)

    count = optax.safe_increment(state.count)

    def running_share(share: jax.Array, bound: jax.Array) -> jax.Array:
        return share + (jnp.mean(scale == bound, dtype=share.dtype) - share) / count

    def recorded(previous: Tree, seen: Tree, after: Tree) -> Tree:
        # A sketch is stored as it is: `overwrite` would have XLA work it out twice.
        copies = buffers.overwrite(previous, seen, after=after)
        return jax.tree.map(
            lambda g, new, copy: copy if new.shape == g.shape else new,
            grads,
            seen,
            copies,
        )

    prev_params = recorded(state.prev_params, seen_params, moved.read)
    updates = buffers.once_recorded(updates, prev_params, after=moved.read)
    return updates, ScaleByRocState(
        count,
        prev_params,
        recorded(state.prev_grads, seen_grads, turned.read),
        radius.mean(),
        scale.mean(),
        running_share(state.floor_fraction, s_min),
        running_share(state.ceiling_fraction, s_max),
    )


def _squares(step: jax.Array, turn: jax.Array, g: jax.Array) -> list[tuple]:
    return [(step, step), (turn, turn)]


@jax.jit
def _scaled_leaf(g: jax.Array, scale: jax.Array) -> jax.Array:
    return map_coordinates(functools.partial(scaled, scale=scale), g)

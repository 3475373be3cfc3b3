"""One call: measure the evaluation, let the search judge it, and aim the next."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core import checks, norms, sharding
from curvopt.core.branching import when
from curvopt.core.dtypes import Rounding, cast_like
from curvopt.core.trees import Tree
from curvopt.core.vectors import Space, Vector
from curvopt.optimizers.bounds import Bounds, Box, landing_inside
from curvopt.optimizers.quasi_newton import (
    acceptance,
    control,
    direction,
    limited,
    scaling,
    search,
    step_length,
    stopping,
)
from curvopt.optimizers.quasi_newton.evaluation import Point, measure


class QuasiNewtonState(NamedTuple):
    """State of `quasi_newton`.

    Attributes:
      count: Calls to `update`.
      best_params: The last accepted point.
      best_grads: The gradient there.
      trial_params: Where the last update should have put the params.
      expected_curvature: sᵀH⁻¹s for the step s from the best point to there, or 0.
      step_search: The scalars of the search.
      limited_model: The latest pairs. The dense model starts from its first ones.
      inverse_hessian: The dense model over all real coordinates, or None.
    """

    count: jax.Array  # type: ignore[assignment]
    best_params: optax.Params
    best_grads: optax.Updates
    trial_params: optax.Params
    expected_curvature: jax.Array
    step_search: search.SearchState
    limited_model: limited.LimitedModelState
    inverse_hessian: jax.Array | None


class Call(NamedTuple):
    """The arguments of `update` beside the trees."""

    value: jax.Array
    objective_changed: jax.Array
    tolerance: jax.Array
    bounds: Bounds | None


class _Packed(NamedTuple):
    """The state, with vectors in place of trees."""

    best: Point
    aimed: Vector
    expected: jax.Array
    search: search.SearchState
    models: direction.Models


@functools.partial(jax.jit, static_argnames="axes")
def update(
    grads: Tree,
    state: QuasiNewtonState,
    params: Tree,
    call: Call,
    *,
    axes: norms.LeafAxes,
) -> tuple[Tree, QuasiNewtonState]:
    """The move to the next point to evaluate, and the next state."""
    checks.check_same_tree(grads, state.best_grads, "the state")
    if not jax.tree.leaves(grads):
        return grads, state
    step = sharding.with_auto_axes(
        functools.partial(_on_trees, axes=axes), like=(grads, state)
    )
    return step(grads, state, params, call)


def _on_trees(
    grads: Tree,
    state: QuasiNewtonState,
    params: Tree,
    call: Call,
    *,
    axes: norms.LeafAxes,
) -> tuple[Tree, QuasiNewtonState]:
    space = Space(state.best_params, axes, whole=state.inverse_hessian is not None)
    raw_x, raw_best = space.pack(params), space.pack(state.best_params)
    # An infinite parameter, such as a masked logit, is one that never moves.
    x, best, aimed = jax.tree.map(
        lambda piece: jnp.where(jnp.isfinite(piece), piece, 0),
        (raw_x, raw_best, space.pack(state.trial_params)),
    )
    # Otherwise XLA may merge the gradient's own factors with ours, and overflow.
    g = jax.tree.map(jax.lax.optimization_barrier, space.pack(grads))
    old = _Packed(
        Point(best, space.pack(state.best_grads)),
        aimed,
        state.expected_curvature,
        search.migrated(state.step_search),
        direction.Models(
            limited.packed(state.limited_model, space), state.inverse_hessian
        ),
    )
    box = Box.of(call.bounds, space, params)
    accepted, new = _on_vectors(
        space, box, old, Point(x, g), call, Rounding.of((params, grads))
    )

    updates = space.unpack(jax.tree.map(jnp.subtract, new.aimed, x), like=grads)
    updates = jax.tree.map(_within_range, updates, params)
    if call.bounds:
        updates = jax.tree.map(landing_inside, updates, params, *call.bounds)
    new_state = QuasiNewtonState(
        optax.safe_increment(state.count),
        space.unpack(optax.tree.where(accepted, raw_x, raw_best), state.best_params),
        space.unpack(new.best.g, state.best_grads),
        optax.apply_updates(params, updates),
        new.expected,
        new.search,
        limited.unpacked(new.models.limited, space, like=state.limited_model),
        new.models.matrix,
    )
    return updates, cast_like(new_state, state)


def _on_vectors(
    space: Space, box: Box, old: _Packed, here: Point, call: Call, rounding: Rounding
) -> tuple[jax.Array, _Packed]:
    """Whether `here` is accepted, and the next state."""
    model, state, eps = old.models.limited, old.search, rounding.eps
    scale = model.diagonal, state.reach
    points, trying = (here, old.best, old.aimed), state.is_in(search.Phase.TRIAL)
    seen = measure(space, box, call.value, points, scale, rounding, trying)
    verdict = acceptance.judge(state, seen, call.objective_changed, model.pairs > 0)
    best = optax.tree.where(verdict.accepted, here, old.best)
    s, y = jax.tree.map(jnp.subtract, tuple(here), tuple(old.best))

    progress = stopping.progress(state, seen, verdict, eps)
    probes = jnp.where(verdict.probe, state.rejected_in_a_row + 1, 0)
    test = when(
        progress.ended | verdict.probe,
        lambda: stopping.stationarity(
            space, box, (here, best), state.best_value, scale, probes, rounding
        ),
        lambda: stopping.Test.not_run(seen, model.diagonal),
    )
    move, state = control.advance(state, seen, verdict, progress, test, call.tolerance)
    # A new objective voids the trust region, unless it was found by backing off.
    voided = verdict.renewed & (model.pairs > 0) & (state.rejected_in_a_row < 2)

    def kept_scale() -> tuple[Vector, jax.Array, jax.Array]:
        early = (model.pairs == 0) & (old.search.rejected_in_a_row == 0)
        diagonal = scaling.grown(test.diagonal, here.g, y, verdict.too_short & early)
        room = jnp.where(voided | move.restart, jnp.finfo(space.dtype).max, state.room)
        return diagonal, state.reach, room

    unscaled = (model.pairs == 0) & (verdict.elsewhere | (seen.scaled_grad_norm == 0))
    diagonal, unit, room = when(
        (verdict.accepted | verdict.back) & unscaled,
        lambda: scaling.first_model(
            space, Point(here.x, box.free_gradient(*here)), seen.value, eps
        ),
        kept_scale,
    )
    state = state._replace(reach=unit, room=room)
    pairs = jnp.where(move.restart, 0, model.pairs)
    models = old.models._replace(limited=model._replace(diagonal=diagonal, pairs=pairs))

    y, g = jax.tree.map(lambda piece: piece / unit, (y, best.g))
    lesson = direction.Lesson(s, y, old.expected, verdict.shows_curvature(seen, eps))
    limits = step_length.limits(
        verdict.line, verdict.too_short, room, unit, old.search.rejected_in_a_row
    )
    models, aim, expected = direction.next_trial(
        models, space, box, lesson, Point(best.x, g), limits, move.new_direction
    )

    probing, limit = state.is_in(search.Phase.PROBE), jnp.finfo(space.dtype).max / 4

    def next_point(*pieces: jax.Array) -> jax.Array:
        x, best, aim, s, probe = pieces
        other = best + jnp.where(probing, probe, move.share * s)
        point = jnp.where(seen.outside, x, jnp.where(move.new_direction, aim, other))
        return jnp.where(jnp.isnan(point), best, jnp.clip(point, -limit, limit))

    aimed = box.project(jax.tree.map(next_point, here.x, best.x, aim, s, test.step))
    expected = jnp.where(move.new_direction, expected, move.share**2 * old.expected)
    return verdict.accepted, _Packed(best, aimed, expected, state, models)


def _within_range(update: jax.Array, param: jax.Array) -> jax.Array:
    """No update could bring a float16 parameter back from infinity."""
    if jnp.float16 not in (update.dtype, param.dtype):
        return update
    x, limit = param.astype(jnp.float32), float(jnp.finfo(jnp.float16).max) / 2
    least, most = (jnp.clip(end - x, -limit, limit) for end in (-limit, limit))
    bounded = jnp.clip(update, jnp.minimum(least, 0), jnp.maximum(most, 0))
    return bounded.astype(update.dtype)

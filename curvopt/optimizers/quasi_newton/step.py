"""One call: measure the evaluation, let the search judge it, and aim the next."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core import checks, norms, sharding
from curvopt.core.dtypes import cast_like
from curvopt.core.trees import Tree
from curvopt.core.vectors import Space, Vector
from curvopt.optimizers.quasi_newton import dense, limited, search
from curvopt.optimizers.quasi_newton.evaluation import Rounding, measure


class QuasiNewtonState(NamedTuple):
    """State of `quasi_newton`.

    Attributes:
      count: Calls to `update`.
      best_params: The last accepted point.
      best_grads: The gradient there.
      trial_params: Where the last update should have put the params.
      expected_curvature: sᵀH⁻¹s for the step s from the best point to there.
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


@functools.partial(jax.jit, static_argnames="axes")
def update(
    grads: Tree,
    state: QuasiNewtonState,
    params: Tree,
    value: jax.Array | None,
    announced: jax.Array,
    tolerance: jax.Array,
    *,
    axes: norms.LeafAxes,
) -> tuple[Tree, QuasiNewtonState]:
    """The move to the next point to evaluate, and the next state."""
    checks.check_same_tree(grads, state.best_grads, "the state")
    if not jax.tree.leaves(grads):
        return grads, state
    step = sharding.with_auto_axes(
        functools.partial(_update, axes=axes), like=(grads, state)
    )
    return step(grads, state, params, value, announced, tolerance)


def _update(
    grads: Tree,
    state: QuasiNewtonState,
    params: Tree,
    value: jax.Array | None,
    announced: jax.Array,
    tolerance: jax.Array,
    *,
    axes: norms.LeafAxes,
) -> tuple[Tree, QuasiNewtonState]:
    space = Space(state.best_params, axes, whole=state.inverse_hessian is not None)
    # An infinite parameter, such as a masked logit, is one that never moves.
    x, best, aimed = (
        jax.tree.map(
            lambda piece: jnp.where(jnp.isfinite(piece), piece, 0), space.pack(tree)
        )
        for tree in (params, state.best_params, state.trial_params)
    )
    # Otherwise XLA may merge the gradient's own factors with ours, and overflow.
    g = jax.tree.map(jax.lax.optimization_barrier, space.pack(grads))
    best_g = space.pack(state.best_grads)
    rounding = Rounding.of((params, grads))
    seen = measure(space, (x, best, aimed), (g, best_g), value, rounding)
    count = optax.safe_increment(state.count)
    move, step_search = search.decide(
        state.step_search, seen, count, announced, tolerance
    )

    s, y = jax.tree.map(jnp.subtract, x, best), jax.tree.map(jnp.subtract, g, best_g)
    best, best_g = optax.tree.where(move.accept, (x, g), (best, best_g))
    model, matrix, newton = _model_step(state, space, move, s, y, best_g)

    # Rounding can spoil a model. The gradient then stands in, and the model restarts.
    length, fall = space.norm(newton), space.dot(newton, best_g)
    spoiled = ~jnp.isfinite(length + fall) | (fall < 0)
    usable = ~spoiled & (fall > 0) & (model.pairs > 0) & ~move.steepest
    model = model._replace(
        pairs=jnp.where(move.new_direction & spoiled, 0, model.pairs)
    )
    long = usable & (length > move.reach)
    share = jnp.where(long, move.reach / jnp.where(long, length, 1), 1)
    norm = jnp.where(move.new_direction, step_search.best_grad_norm, 1)

    def to_next(*pieces: jax.Array) -> jax.Array:
        x, best, s, g, newton = pieces
        descent = jnp.where(usable, share * newton, move.plain_length * (g / norm))
        return (best + jnp.where(move.new_direction, -descent, move.stretch * s)) - x

    updates = space.unpack(
        jax.tree.map(to_next, x, best, s, best_g, newton), like=grads
    )
    updates = jax.tree.map(_within_range, updates, params)
    new_state = QuasiNewtonState(
        count,
        optax.tree.where(move.accept, params, state.best_params),
        optax.tree.where(move.accept, grads, state.best_grads),
        optax.apply_updates(params, updates),
        jnp.where(
            move.new_direction,
            share**2 * jnp.where(usable, fall, 0),
            move.stretch**2 * state.expected_curvature,
        ),
        step_search,
        limited.unpacked(model, space, like=state.limited_model),
        matrix,
    )
    return updates, cast_like(new_state, state)


def _within_range(update: jax.Array, param: jax.Array) -> jax.Array:
    """No update could bring a float16 parameter back from infinity."""
    if jnp.float16 not in (update.dtype, param.dtype):
        return update
    x, limit = param.astype(jnp.float32), float(jnp.finfo(jnp.float16).max) / 2
    least, most = (jnp.clip(end - x, -limit, limit) for end in (-limit, limit))
    bounded = jnp.clip(update, jnp.minimum(least, 0), jnp.maximum(most, 0))
    return bounded.astype(update.dtype)


def _model_step(
    state: QuasiNewtonState,
    space: Space,
    move: search.Move,
    s: Vector,
    y: Vector,
    g: Vector,
) -> tuple[limited.LimitedModelState, jax.Array | None, Vector]:
    """Both models after this pair, and the one in use times `g`."""
    model, matrix = limited.packed(state.limited_model, space), state.inverse_hessian
    model = model._replace(pairs=jnp.where(move.forget, 0, model.pairs))
    memory = len(model.pair_curvatures)
    warm = (model.pairs >= memory) & (matrix is not None)
    curvature, info = space.dot(s, y), jnp.finfo(space.dtype)
    learn = move.learn & (curvature > 1e3 * info.tiny) & (curvature < info.max)

    pair = limited.Pair(s, y, curvature)
    model = limited.learn(model, space, pair, wanted=learn & ~warm)
    newton = jax.lax.cond(
        move.new_direction & ~warm,
        lambda: limited.times(model, space, g),
        lambda: optax.tree.zeros_like(g),
    )
    if matrix is None:
        return model, None, newton
    # A third branch, that left the matrix as it is, would make XLA copy it.
    matrix = jax.lax.cond(
        ~warm & (model.pairs == memory),
        lambda old: dense.from_pairs(model, space),
        lambda old: dense.learn(old, pair, state.expected_curvature, learn & warm),
        matrix,
    )
    return model, matrix, optax.tree.where(warm, [dense.times(matrix, g[0])], newton)

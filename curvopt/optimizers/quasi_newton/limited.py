"""The limited-memory model: BFGS pairs in compact form, over a learned diagonal."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.history import buffers
from curvopt.history.precision import Tree, scalar_dtype, widen
from curvopt.history.space import Space, Vector, choose, combination, each


class Pair(NamedTuple):
    """A change s in the params, the change y in the gradient, and s·y."""

    s: Vector
    y: Vector
    curvature: jax.Array


class LimitedModelState(NamedTuple):
    """The latest curvature pairs, in a ring.

    Attributes:
      pairs: How many were learned. Past the ring's length it only marks the place.
      param_changes: Each pair's s, along a first axis.
      grad_changes: Each pair's y.
      diagonal: The inverse Hessian that the pairs correct.
      pair_curvatures: Each pair's s·y.
      inverse_triangle: The inverse of R, where R[i, j] = sᵢ·yⱼ unless i is the newer.
        A free place has a row and a column of zeros.
    """

    pairs: jax.Array
    param_changes: optax.Params
    grad_changes: optax.Updates
    diagonal: optax.Updates
    pair_curvatures: jax.Array
    inverse_triangle: jax.Array


def init(params: Tree, memory: int, zero: jax.Array) -> LimitedModelState:
    """A model with room for `memory` pairs, and scalars of the type of `zero`."""
    stack = jax.tree.map(lambda x: jnp.broadcast_to(x, (memory, *x.shape)), params)
    return LimitedModelState(
        zero.astype(jnp.int32),
        buffers.full_like(widen(stack)),
        buffers.full_like(widen(stack)),
        buffers.full_like(widen(params)),
        zero + jnp.zeros(memory, scalar_dtype(params)),
        zero + jnp.zeros((memory, memory), scalar_dtype(params)),
    )


def packed(model: LimitedModelState, space: Space) -> LimitedModelState:
    """The model with vectors in place of trees, as the functions below take it."""
    return LimitedModelState._make(
        [model.pairs, *map(space.pack, model[1:4]), *model[4:]]
    )


def unpacked(
    model: LimitedModelState, space: Space, like: LimitedModelState
) -> LimitedModelState:
    """Undoes `packed`."""
    trees = map(space.unpack, model[1:4], like[1:4])
    return LimitedModelState._make([model.pairs, *trees, *model[4:]])


def learn(
    model: LimitedModelState, space: Space, pair: Pair, wanted: jax.Array
) -> LimitedModelState:
    """Puts the pair in place of the oldest. If it is not wanted, the place is freed."""
    memory = len(model.pair_curvatures)
    place = model.pairs % memory

    def read() -> tuple[Vector, Pair, jax.Array]:
        new = _conjugated(model, space, pair)
        overlaps = space.dots(model.param_changes, new.y)
        return _next_diagonal(model, space, pair), new, overlaps

    def skip() -> tuple[Vector, Pair, jax.Array]:
        nothing = optax.tree.zeros_like(pair)._replace(
            curvature=jnp.ones_like(pair.curvature)
        )
        return model.diagonal, nothing, jnp.zeros_like(model.pair_curvatures)

    # The cond also keeps reads of the ring apart from writes, so XLA need not copy it.
    diagonal, (s, y, curvature), overlaps = jax.lax.cond(wanted, read, skip)
    steps = each(lambda ring, new: ring.at[place].set(new), model.param_changes, s)
    turns = each(lambda ring, new: ring.at[place].set(new), model.grad_changes, y)

    # The inverse of a triangle's later part is the later part of its inverse.
    new = jnp.arange(memory) == place
    kept = jnp.where(new | new[:, None] | (model.pairs == 0), 0, model.inverse_triangle)
    column = (new - jnp.sum(kept * overlaps, 1)) / curvature
    pairs = model.pairs + wanted
    return LimitedModelState(
        jnp.where(pairs == 2 * memory, memory, pairs),
        steps,
        turns,
        diagonal,
        jnp.where(new, curvature, model.pair_curvatures),
        jnp.where(new & wanted, column[:, None], kept),
    )


def times(model: LimitedModelState, space: Space, vector: Vector) -> Vector:
    """The inverse Hessian times a vector (Byrd, Nocedal and Schnabel, 1994).

    The product is taken factor by factor, so a new diagonal costs nothing extra.
    """
    steps, turns = model.param_changes, model.grad_changes
    first = jnp.sum(model.inverse_triangle * space.dots(steps, vector), 1)
    inner = each(
        lambda d, v, known: d * (v - known),
        model.diagonal,
        vector,
        combination(first, turns),
    )
    rest = model.pair_curvatures * first - space.dots(turns, inner)
    second = jnp.sum(model.inverse_triangle * rest[:, None], 0)
    return each(jnp.add, inner, combination(second, steps))


def _next_diagonal(model: LimitedModelState, space: Space, pair: Pair) -> Vector:
    """The diagonal of a rescaled BFGS update (Gilbert and Lemaréchal, 1989)."""
    (s, y, curvature), info = pair, jnp.finfo(space.dtype)
    # Any constant would do at first, but this one keeps products in range.
    start = space.dot(s, s) / curvature
    old = each(lambda d: jnp.where(model.pairs == 0, start, d), model.diagonal)
    stiffening = space.sum(lambda d, y: y * (d * y), old, y) / curvature
    energy = space.sum(lambda d, s: s * (s / d), old, s)

    def updated(d: jax.Array, s: jax.Array, y: jax.Array) -> jax.Array:
        unexplored = 1 - s * (s / d) / energy
        change = stiffening * unexplored + (d * y) * (y / curvature)
        new = d / jnp.maximum(change, info.eps)
        return jnp.clip(new, info.tiny, info.max)

    return each(updated, old, s, y)


def _conjugated(model: LimitedModelState, space: Space, pair: Pair) -> Pair:
    """Takes the last pair out of this one, where both fit one quadratic.

    The model then keeps both secant equations, as it would after an exact line
    search. The idea is Vlček and Lukšan's (2013).
    """
    s, y, curvature = pair
    place = (model.pairs - 1) % len(model.pair_curvatures)
    last_s, last_y = (each(lambda ring: ring[place], ring) for ring in model[1:3])
    last = jnp.where(model.pairs > 0, model.pair_curvatures[place], 1)
    along, across = space.dot(s, last_y) / last, space.dot(y, last_s) / last
    share = last / curvature
    left = 1 - along * across * share
    fits = (model.pairs > 0) & ((along - across) ** 2 * share < 0.01) & (left > 0.01)
    along, across, left = choose(fits, (along, across, left), (0, 0, 1))
    return Pair(
        each(lambda new, old: new - along * old, s, last_s),
        each(lambda new, old: new - across * old, y, last_y),
        curvature * left,
    )

"""The limited-memory model: BFGS pairs in compact form, over a learned diagonal."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core import sharding
from curvopt.core.dtypes import scalar_dtype, widen
from curvopt.core.partition_metadata import rename_axes
from curvopt.core.trees import Tree
from curvopt.core.vectors import Space, Vector, combination, contract

# On a quadratic, s·y' = s'·y for any two pairs. This is the largest squared difference,
# over the product of their curvatures, at which they are made conjugate.
_MOST_ASYMMETRY = 0.01
# The least share of its s·y that a pair must keep. Less would be mostly rounding.
_LEAST_REMAINDER = 0.01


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
      diagonal: The inverse Hessian that the pairs correct. A zero is not yet known.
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
    """A model that holds `memory` pairs, and scalars of the type of `zero`."""
    stack = jax.tree.map(lambda x: jnp.broadcast_to(x, (memory, *x.shape)), params)
    stack = rename_axes(lambda names: (None, *names), stack)
    return LimitedModelState(
        zero.astype(jnp.int32),
        sharding.full_like(widen(stack)),
        sharding.full_like(widen(stack)),
        sharding.full_like(widen(params)),
        zero + jnp.zeros(memory, scalar_dtype(params)),
        zero + jnp.zeros((memory, memory), scalar_dtype(params)),
    )


def packed(model: LimitedModelState, space: Space) -> LimitedModelState:
    """The model with vectors in place of trees, as the functions below take it."""
    return model._replace(
        param_changes=space.pack(model.param_changes),
        grad_changes=space.pack(model.grad_changes),
        diagonal=space.pack(model.diagonal),
    )


def unpacked(
    model: LimitedModelState, space: Space, like: LimitedModelState
) -> LimitedModelState:
    """Undoes `packed`."""
    return model._replace(
        param_changes=space.unpack(model.param_changes, like.param_changes),
        grad_changes=space.unpack(model.grad_changes, like.grad_changes),
        diagonal=space.unpack(model.diagonal, like.diagonal),
    )


class Entry(NamedTuple):
    """A pair as the ring takes it, and its y times each s there."""

    pair: Pair
    overlaps: jax.Array

    @classmethod
    def of(cls, model: LimitedModelState, space: Space, pair: Pair) -> "Entry":
        """Reads the ring apart from `learn`, so that XLA need not copy it."""
        pair = _conjugated(model, space, pair)
        return cls(pair, space.dots(model.param_changes, pair.y))


def learn(
    model: LimitedModelState, entry: Entry, wanted: jax.Array
) -> LimitedModelState:
    """Replaces the oldest entry. If the new is not wanted, the place is freed."""
    memory = len(model.pair_curvatures)
    place = model.pairs % memory
    (s, y, curvature), overlaps = entry
    param_changes = jax.tree.map(
        lambda ring, new: ring.at[place].set(new), model.param_changes, s
    )
    grad_changes = jax.tree.map(
        lambda ring, new: ring.at[place].set(new), model.grad_changes, y
    )

    # The inverse of a triangle's later part is the later part of its inverse.
    new = jnp.arange(memory) == place
    kept = jnp.where(new | new[:, None] | (model.pairs == 0), 0, model.inverse_triangle)
    column = (new - contract(kept, overlaps, 1)) / curvature
    pairs = model.pairs + wanted
    return LimitedModelState(
        jnp.where(pairs == 2 * memory, memory, pairs),
        param_changes,
        grad_changes,
        model.diagonal,
        jnp.where(new, curvature, model.pair_curvatures),
        jnp.where(new & wanted, column[:, None], kept),
    )


def times(model: LimitedModelState, space: Space, vector: Vector) -> Vector:
    """The inverse Hessian times a vector (Byrd, Nocedal and Schnabel, 1994).

    The product is taken factor by factor, so a new diagonal costs nothing extra.
    """
    param_changes, grad_changes = model.param_changes, model.grad_changes
    first = contract(model.inverse_triangle, space.dots(param_changes, vector), 1)
    inner = jax.tree.map(
        lambda d, v, known: d * (v - known),
        model.diagonal,
        vector,
        combination(first, grad_changes),
    )
    rest = model.pair_curvatures * first - space.dots(grad_changes, inner)
    second = contract(rest, model.inverse_triangle, 1)
    return jax.tree.map(jnp.add, inner, combination(second, param_changes))


def _conjugated(model: LimitedModelState, space: Space, pair: Pair) -> Pair:
    """Takes the last pair out of this one, where both fit one quadratic.

    The model then keeps both secant equations, as it would after an exact line
    search. The idea is Vlček and Lukšan's (2013).
    """
    s, y, curvature = pair
    place = (model.pairs - 1) % len(model.pair_curvatures)
    rings = model.param_changes, model.grad_changes
    last_s, last_y = jax.tree.map(lambda ring: ring[place], rings)
    last = jnp.where(model.pairs > 0, model.pair_curvatures[place], 1)
    along, across = space.dot(s, last_y) / last, space.dot(y, last_s) / last
    share = last / curvature
    left = 1 - along * across * share
    symmetric = (along - across) ** 2 * share < _MOST_ASYMMETRY
    fits = (model.pairs > 0) & symmetric & (left > _LEAST_REMAINDER)
    along, across, left = optax.tree.where(fits, (along, across, left), (0, 0, 1))
    return Pair(
        jax.tree.map(lambda new, old: new - along * old, s, last_s),
        jax.tree.map(lambda new, old: new - across * old, y, last_y),
        curvature * left,
    )

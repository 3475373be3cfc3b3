"""The model's step within bounds, by an active-set method on the dual problem.

To clip a step would undo the model's coupling of the params. So forces λ hold at their
bounds those that would cross them, and the rest respond: the step is −H (g − λ).
Conjugate gradients find λ from products with H alone, which is all the models give.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core.branching import when
from curvopt.core.vectors import Space, Vector
from curvopt.optimizers.bounds import Box
from curvopt.optimizers.quasi_newton.evaluation import Point

# Each costs a product with H. Past this many, what still crosses a bound is clipped.
_MOST_ITERATIONS = 8
# It stops once clipping the rest would change the step's curvature by this share.
_CLOSE = 1e-3
# A force that has shrunk to this share of itself is released.
_RELEASE = 1e-3


class _Dual(NamedTuple):
    """The iteration's point, its forces, and its last direction and residual."""

    aim: Vector
    force: Vector
    direction: Vector
    residual: jax.Array


def confined(
    space: Space,
    box: Box,
    best: Point,
    step: Vector,
    pull: Vector,
    times: Callable[[Vector], Vector],
    diagonal: Vector,
    needed: jax.Array,
) -> tuple[Vector, jax.Array]:
    """The model's lowest point within the bounds, and sᵀH⁻¹s for the step s to it.

    Args:
      space: Of the vectors.
      box: The bounds.
      best: Where the step starts.
      step: H times `pull`. Without bounds, the params would fall by this.
      pull: A multiple of the projected gradient.
      times: Multiplies by H.
      diagonal: About H's.
      needed: If false, nothing is worked out.
    """
    held = jax.tree.map(jnp.not_equal, best.g, box.free_gradient(*best))

    def allowed(dual: _Dual) -> Vector:
        """The aim, with each param that a bound constrains on that bound."""

        def entry(*pieces: jax.Array) -> jax.Array:
            aim, force, held, x, lower, upper = pieces
            goal = jnp.where(force > 0, lower, jnp.where(force < 0, upper, aim))
            return jnp.where(held, x, jnp.clip(goal, lower, upper))

        return jax.tree.map(entry, dual.aim, dual.force, held, best.x, *box)

    def curvature(dual: _Dual) -> jax.Array:
        vectors = dual.aim, best.x, dual.force, pull
        return space.sum(lambda aim, x, f, pull: (aim - x) * (f - pull), *vectors)

    def iterate(old: _Dual, _: None) -> tuple[_Dual, None]:
        gap = jax.tree.map(jnp.subtract, allowed(old), old.aim)
        push = jax.tree.map(
            lambda r, d: r / jnp.where(d > 0, d, jnp.inf), gap, diagonal
        )
        far = space.dot(gap, push) > _CLOSE * curvature(old)
        new = when(
            needed & far,
            lambda: _advance(space, old, gap, push, held, times),
            lambda: old,
        )
        return new, None

    aim, zeros = jax.tree.map(jnp.subtract, best.x, step), optax.tree.zeros_like(step)
    first = _Dual(aim, zeros, zeros, jnp.ones_like(space.dot(pull, step)))
    last, _ = jax.lax.scan(iterate, first, length=_MOST_ITERATIONS)
    return allowed(last), curvature(last)


def _advance(
    space: Space, old: _Dual, gap: Vector, push: Vector, held: Vector, times: Callable
) -> _Dual:
    """A step of conjugate gradients, which start afresh when the active set changes."""
    residual = space.dot(gap, push)
    joined = space.any(lambda p, d: (p != 0) & (d == 0), push, old.direction)
    kept = jnp.where(joined, 0, residual / old.residual)
    direction = optax.tree.add_scale(push, kept, old.direction)
    response = times(direction)
    size = space.dot(gap, direction) / space.dot(direction, response)
    size = jnp.where(jnp.isfinite(size), size, 0)

    def fading(force: jax.Array, change: jax.Array, held: jax.Array) -> jax.Array:
        fades = ~held & (jnp.sign(force) * change < 0)
        return jnp.where(fades, -change / jnp.where(fades, force, 1), 0)

    # A bound can only push, so the step ends before any force changes its sign.
    rate = space.sum(fading, old.force, direction, held)
    short = size * rate > 1
    size = jnp.where(short, 1 / jnp.where(short, rate, 1), size)
    aim, force = optax.tree.add_scale((old.aim, old.force), size, (response, direction))
    force = jax.tree.map(
        lambda new, f: jnp.where(short & (abs(new) < _RELEASE * abs(f)), 0, new),
        force,
        old.force,
    )
    return _Dual(aim, force, [piece * ~short for piece in direction], residual)

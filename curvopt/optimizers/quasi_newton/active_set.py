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
    aim: Vector,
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
      aim: Where it would end without bounds: best.x − H pull.
      pull: A multiple of the projected gradient.
      times: Multiplies by H.
      diagonal: About H's.
      needed: If false, nothing is worked out.
    """
    held = jax.tree.map(
        lambda g, free, lower, upper: (g != free) | (lower == upper),
        best.g,
        box.free_gradient(*best),
        *box,
    )

    def miss(aim: Vector, force: Vector) -> Vector:
        """From each param that a bound constrains, to that bound."""

        def entry(*pieces: jax.Array) -> jax.Array:
            aim, force, held, x, lower, upper = pieces
            goal = jnp.where(force > 0, lower, jnp.where(force < 0, upper, aim))
            return jnp.where(held, x, jnp.clip(goal, lower, upper))

        return jax.tree.map(entry, aim, force, held, best.x, *box)

    def scaled(goal: Vector, aim: Vector) -> tuple[Vector, Vector]:
        gap = jax.tree.map(jnp.subtract, goal, aim)
        return gap, jax.tree.map(
            lambda r, d: r / jnp.where(d > 0, d, jnp.inf), gap, diagonal
        )

    def curvature(aim: Vector, force: Vector) -> jax.Array:
        return space.sum(lambda a, x, f, p: (a - x) * (f - p), aim, best.x, force, pull)

    def iterate(old: _Dual, _: None) -> tuple[_Dual, None]:
        gap, push = scaled(miss(old.aim, old.force), old.aim)
        residual = space.dot(gap, push)

        def advance() -> _Dual:
            same = ~space.any(lambda p, d: (p != 0) & (d == 0), push, old.direction)
            beta = jnp.where(same, residual / old.residual, 0)
            direction = jax.tree.map(lambda p, d: p + beta * d, push, old.direction)
            response = times(direction)
            size = space.dot(gap, direction) / space.dot(direction, response)
            size = jnp.where(jnp.isfinite(size), size, 0)
            # A bound can only push. The iteration stops short where one would pull.
            rate = space.sum(
                lambda f, d, held: jnp.where(
                    held | (f * d >= 0), 0, -d / jnp.where(f == 0, 1, f)
                ),
                old.force,
                direction,
                held,
            )
            short = size * rate > 1
            size = jnp.where(short, 1 / jnp.where(short, rate, 1), size)
            aim, force = optax.tree.add_scale(old[:2], size, (response, direction))
            force = jax.tree.map(
                lambda new, f: jnp.where(
                    short & (jnp.abs(new) < 1e-3 * jnp.abs(f)), 0, new
                ),
                force,
                old.force,
            )
            return _Dual(
                aim, force, jax.tree.map(lambda d: d * ~short, direction), residual
            )

        far = residual > _CLOSE * curvature(old.aim, old.force)
        return when(needed & far, advance, lambda: old), None

    zeros = optax.tree.zeros_like(aim)
    first = _Dual(aim, zeros, zeros, jnp.ones_like(space.dot(zeros, zeros)))
    last, _ = jax.lax.scan(iterate, first, length=_MOST_ITERATIONS)
    return miss(last.aim, last.force), curvature(last.aim, last.force)

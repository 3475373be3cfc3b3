"""Direction: the models learn from a step, and give the next, within the bounds."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core.branching import either, when
from curvopt.core.vectors import Space, Vector
from curvopt.optimizers.bounds import Box
from curvopt.optimizers.quasi_newton import active_set, dense, limited, scaling
from curvopt.optimizers.quasi_newton.evaluation import Point
from curvopt.optimizers.quasi_newton.step_length import Limits


class Models(NamedTuple):
    """The limited-memory model, packed, and the dense matrix or None."""

    limited: limited.LimitedModelState
    matrix: jax.Array | None


class Lesson(NamedTuple):
    """The last step.

    Attributes:
      s: The change in the params.
      y: The change in the gradient.
      expected: sᵀH⁻¹s, or 0 if it is not known.
      wanted: Whether to learn from it.
    """

    s: Vector
    y: Vector
    expected: jax.Array
    wanted: jax.Array


def next_trial(
    models: Models,
    space: Space,
    box: Box,
    lesson: Lesson,
    best: Point,
    limits: Limits,
    needed: jax.Array,
) -> tuple[Models, Vector, jax.Array]:
    """The models after the lesson, where they lead, and the curvature they expect."""
    g = box.free_gradient(*best)
    models, pair = _learn(models, space, box, lesson, Point(best.x, g))
    diagonal, times = models.limited.diagonal, functools.partial(_times, models, space)

    def along(step: Vector, length: jax.Array) -> Vector:
        return jax.tree.map(lambda x, p: x - length * p, best.x, step)

    step = when(needed, lambda: times(g), lambda: optax.tree.zeros_like(g))
    fall = space.dot(step, g)
    # Rounding can spoil a model. Its diagonal then stands in, and it restarts.
    spoiled = needed & ~((fall > 0) & jnp.isfinite(fall))
    model = _restarted(models, pair, spoiled)
    length = limits.length(fall)
    if box.bounded:
        # The bounds may take away most of the fall, so the trust region comes last.
        pull, step = optax.tree.scale(jnp.maximum(length, 1), (g, step))
        aim, expected = active_set.confined(
            space, box, best, step, pull, times, diagonal, needed & ~spoiled
        )
        step = jax.tree.map(jnp.subtract, best.x, aim)
        fall = space.dot(step, g)
        spoiled |= needed & ~(fall > 0)
        length = jnp.minimum(limits.length(fall), 1)
        aim = optax.tree.where(length < 1, along(step, length), aim)
    else:
        aim, expected = along(step, length), fall
    expected = length * (length * expected)

    def by_diagonal() -> Vector:
        step = jax.tree.map(jnp.multiply, diagonal, g)
        return along(step, limits.length(space.dot(step, g)))

    aim = when(spoiled, by_diagonal, lambda: aim)
    return Models(model, models.matrix), aim, jnp.where(spoiled, 0, expected)


def _times(models: Models, space: Space, vector: Vector) -> Vector:
    """The inverse Hessian times a vector, by the model that is in use."""
    model, matrix = models
    if matrix is None:
        return limited.times(model, space, vector)
    return either(
        dense.is_warm(model),
        lambda: [dense.times(matrix, model, vector[0])],
        lambda: limited.times(model, space, vector),
    )


def _learn(
    models: Models, space: Space, box: Box, lesson: Lesson, best: Point
) -> tuple[Models, limited.Pair]:
    """Also the pair that they learned, whose curvature is 0 if there was none."""
    (model, matrix), info = models, jnp.finfo(space.dtype)
    s, y, expected, wanted = lesson
    if box.bounded:
        # The models learn the curvature among the params that are free to move.
        y = jax.tree.map(
            lambda y, s, x, *ends: jnp.where(
                (s == 0) & ((x == ends[0]) | (x == ends[1])), 0, y
            ),
            y,
            s,
            best.x,
            *box,
        )
    curvature = space.dot(s, y)
    wanted &= (curvature > 1e3 * info.tiny) & (curvature < info.max)
    pair = limited.Pair(s, y, jnp.where(wanted, curvature, 1))
    warm = dense.is_warm(model) & (matrix is not None)
    nothing = limited.Entry(
        optax.tree.zeros_like(pair)._replace(curvature=jnp.ones_like(curvature)),
        jnp.zeros_like(model.pair_curvatures),
    )

    def read() -> tuple[Vector, limited.Entry]:
        diagonal = scaling.learned(model, space, pair, best.g, ~warm)
        return diagonal, limited.Entry.of(model, space, pair)

    diagonal, entry = when(wanted, read, lambda: (model.diagonal, nothing))
    model = model._replace(diagonal=diagonal)
    if matrix is None:
        return Models(limited.learn(model, entry, wanted), None), pair

    model = when(~warm, lambda: limited.learn(model, entry, wanted), lambda: model)
    hy = when(
        wanted & warm, functools.partial(dense.times, matrix, model, y[0]), lambda: y[0]
    )
    update = dense.broyden(pair, hy, expected, wanted & warm)
    matrix, model = dense.learn(matrix, model, space, update, wanted & warm, warm)
    return Models(model, matrix), pair._replace(
        curvature=jnp.where(wanted, curvature, 0)
    )


def _restarted(
    models: Models, last: limited.Pair, spoiled: jax.Array
) -> limited.LimitedModelState:
    """A matrix is spoiled by a narrow valley, so the step along it is worth keeping."""
    model = models.limited._replace(pairs=jnp.where(spoiled, 0, models.limited.pairs))
    if models.matrix is None:
        return model
    entry = limited.Entry(last, jnp.zeros_like(model.pair_curvatures))
    kept = spoiled & (last.curvature > 0)
    return when(kept, lambda: limited.learn(model, entry, kept), lambda: model)

"""Stopping: when progress has ended, and whether the best point is then stationary.

A model can be wrong by any factor along a direction that no step has tried, so it
cannot vouch for a point. Probes do. A parameter is settled if a probe that is
negligible, in the loss and in the params' last digits, changes its slope by several
times that slope. No unit enters that test.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core.dtypes import Rounding
from curvopt.core.vectors import Space, Vector
from curvopt.optimizers.bounds import Box
from curvopt.optimizers.quasi_newton.acceptance import ROUNDINGS, SLIGHT, Verdict
from curvopt.optimizers.quasi_newton.evaluation import Evaluation, Point
from curvopt.optimizers.quasi_newton.search import SearchState

# Trials without progress before the test. If it fails, the model restarts from what
# the probes measured, and gets as many again.
PATIENCE = 20
# A trial whose step is all rounding counts as this many.
_ROUNDING_WEIGHT = 7
# By how many times itself a slope must change. Across a kink it changes by about two.
_MARGIN = 4
_MOST_PROBES, _MOST_RESIZING = 10, 1e3


class Progress(NamedTuple):
    """The new `idle_trials` and `least_grad_norm`, and whether to begin the test."""

    idle_trials: jax.Array
    least_grad_norm: jax.Array
    ended: jax.Array


class Test(NamedTuple):
    """Where the stationarity test stands.

    Attributes:
      passed: Every parameter is settled.
      failed: Some parameter will not be.
      misjudged: The first probe, which the model sized, did not settle them all.
      runaway: The params or the loss are near the end of their dtype's range.
      step: If it goes on, from the best point to the next probe.
      diagonal: The model's, with what the last probe measured.
    """

    passed: jax.Array
    failed: jax.Array
    misjudged: jax.Array
    runaway: jax.Array
    step: Vector
    diagonal: Vector

    @classmethod
    def not_run(cls, seen: Evaluation, diagonal: Vector) -> "Test":
        """Neither passed nor failed, in the types of a test that was run."""
        no = seen.finite & False
        return cls(no, no, no, no, optax.tree.zeros_like(diagonal), diagonal)


def progress(
    state: SearchState, seen: Evaluation, verdict: Verdict, eps: float
) -> Progress:
    """Counts trials that bring neither a new lowest loss nor a new least gradient."""
    fall = verdict.line.fall
    rounding = fall <= (ROUNDINGS * eps) ** 2 * seen.stiffness
    rounding &= fall <= SLIGHT * jnp.abs(state.best_value)
    # Among steps of rounding, small records come by chance.
    needed = jnp.where(rounding, SLIGHT, ROUNDINGS * seen.value_eps)
    fell = state.best_value - seen.value > needed * jnp.abs(state.best_value)
    fell = verdict.lower & fell | verdict.renewed
    record = jnp.where(rounding, 0.5, 0.9) * state.least_grad_norm
    flatter = verdict.lower & (seen.scaled_grad_norm < record)

    left = PATIENCE - state.idle_trials % PATIENCE
    spent = jnp.minimum(jnp.where(rounding, _ROUNDING_WEIGHT, 1), left)
    spent = jnp.where(
        (seen.slope_before == 0) | seen.at_best & (fall == 0), left, spent
    )
    idle = verdict.trial & ~fell & ~flatter
    # At a start there is no diagonal yet to measure the gradient by.
    least = jnp.where(verdict.renewed, jnp.finfo(fall.dtype).max, seen.scaled_grad_norm)
    return Progress(
        jnp.where(fell | flatter, 0, state.idle_trials + idle * spent),
        jnp.where(fell | flatter, least, state.least_grad_norm),
        idle & (spent == left),
    )


def stationarity(
    space: Space,
    box: Box,
    points: tuple[Point, Point],
    value: jax.Array,
    scale: tuple[Vector, jax.Array],
    probes: jax.Array,
    rounding: Rounding,
) -> Test:
    """Reads a probe, and aims the next. Each moves only the params not yet settled.

    Args:
      space: Of the vectors.
      box: The bounds.
      points: The probe, and the best point.
      value: The loss at the best point.
      scale: The model's diagonal, and the unit of loss that it is in.
      probes: How many have been evaluated. If none, the first point is not one.
      rounding: Of the params.
    """
    info, eps, first = jnp.finfo(space.dtype), rounding.eps, probes == 0
    (probe, (x, g)), value, (diagonal, unit) = jax.lax.stop_gradient(
        (points, value, scale)
    )
    s, y = jax.tree.map(jnp.subtract, tuple(probe), (x, g))
    g = box.free_gradient(x, g)
    # The relative change that is negligible: 3e-5 in float32, and 4e-11 in float64.
    negligible = min(max(256 * eps, eps ** (2 / 3)), eps**0.5)
    allowed = negligible * (space.sum(lambda x, y: jnp.abs(x * y), x, y) + abs(value))
    # At a minimum of exactly zero, nothing is negligible until numbers underflow.
    allowed += info.tiny / info.eps * jnp.clip(unit, 1, 1 / info.eps)
    energy, curvature = space.sum(lambda s, y: jnp.abs(s * y), s, y), space.dot(s, y)
    finite = jnp.isfinite(energy)
    counts = ~first & finite & (energy <= allowed) & (curvature >= 0)

    def next_size(*pieces: jax.Array) -> jax.Array:
        x, g, s, y, d = pieces
        newton = jnp.where(d > 0, d * jnp.abs(g / unit), negligible)
        least = jnp.maximum(max(negligible / 64, 2 * eps) * jnp.abs(x), 1e-3 * newton)
        least = jnp.maximum(least, 16 * rounding.tiny)
        # A slope may also die away, where the minimum lies at infinity.
        vanished = _MARGIN * jnp.abs(g + y) <= jnp.abs(g)
        settled = counts & ((jnp.abs(y) >= _MARGIN * jnp.abs(g)) | vanished)
        done = (g == 0) | ~first & (settled | (jnp.abs(s) < least / 2))
        most = jnp.where(energy <= allowed, _MOST_RESIZING, 1)
        factor = jnp.clip(2 * _MARGIN * jnp.abs(g / y), 1 / _MOST_RESIZING, most)
        size = jnp.where(finite, factor, 0.01) * jnp.abs(s)
        size = jnp.maximum(jnp.where(first, 4 * _MARGIN * newton, size), least)
        # Neighbours that moved alike could leave each other's slopes as they were.
        places = jnp.arange(x.size, dtype=x.dtype).reshape(x.shape)
        size *= 1 + jnp.sin(places * places + probes) ** 2
        return jnp.where(done, 0, jnp.minimum(size, info.max / 8))

    def heading(*pieces: jax.Array) -> jax.Array:
        size, g, downhill, uphill = pieces
        return jnp.sign(g) * jnp.where(
            downhill >= jnp.minimum(size, uphill), -size, size
        )

    def measured(d: jax.Array, g: jax.Array, s: jax.Array, y: jax.Array) -> jax.Array:
        secant = jnp.abs(s) / (jnp.maximum(jnp.abs(y), jnp.abs(g) / 100) / unit)
        return jnp.where(
            ~first & (passed | failed) & jnp.isfinite(secant), jnp.maximum(d, secant), d
        )

    sizes = jax.tree.map(next_size, x, g, s, y, diagonal)
    ways = box.distance(x, jax.tree.map(jnp.negative, g)), box.distance(x, g)
    passed = ~space.any(lambda size: size != 0, sizes)
    # Once a probe shows curvature, it tells how large one that settles would be.
    fall = space.sum(lambda g, s: jnp.abs(g * s), g, s)
    curved = finite & (jnp.abs(curvature) >= 0.1 * fall)
    hopeless = curved & (4 * _MARGIN**2 * fall * (fall / jnp.abs(curvature)) > allowed)
    failed = ~first & ~passed & (hopeless | (probes >= _MOST_PROBES))
    # A pass is in doubt only at the very end of the range, where probes are cut short.
    far = jnp.where(passed, float(info.eps * info.max), float(info.max) ** 0.5)
    return Test(
        passed,
        failed,
        probes > 1,
        (value < -far) | space.any(lambda x: jnp.abs(x) > far, x),
        jax.tree.map(heading, sizes, g, *ways),
        jax.tree.map(measured, diagonal, g, s, y),
    )

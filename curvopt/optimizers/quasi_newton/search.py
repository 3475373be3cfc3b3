"""The line search, which runs across calls. It sees only scalars, and no model."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.optimizers.quasi_newton.evaluation import Evaluation
from curvopt.optimizers.quasi_newton.line import WITH_VALUE, WITHOUT_VALUE, Line

# These numbers are part of the stored format.
START, TRIAL, CHECK, ANNOUNCED, CONVERGED = range(5)

# After this many rejections in a row, the best point is evaluated again.
_SUSPICIOUS = 4
# Noisy slopes can pass for progress, so without values that is also done this often.
_AUDIT = 50
# Trials without progress: first with the model, and then as many without it.
_PATIENCE = 20
# Errors of up to this many roundings are put down to noise.
_ROUNDINGS = 8


class SearchState(NamedTuple):
    """Where the line search stands.

    Attributes:
      phase: What the next evaluation is of: 0, the start; 1, a trial; 2, the best
        point, to see if the objective has changed; 3, the same, knowing that it
        has; 4, the best point, after convergence.
      best_value: The loss at the best point, or 0.
      has_value: Whether that loss was given.
      best_grad_norm: The gradient's norm there. It is infinite until the start.
      least_grad_norm: The least such norm that counted as progress.
      reach: The longest step that a new direction may take.
      room: The distance to a rejected point ahead, in trial steps, or 0 if none is.
      rejected_in_a_row: Rejections since the last accepted trial.
      idle_trials: Trials since the last progress.
      rejections: All rejected evaluations.
      surprises: Changes of the objective that were not announced.
    """

    phase: jax.Array
    best_value: jax.Array
    has_value: jax.Array
    best_grad_norm: jax.Array
    least_grad_norm: jax.Array
    reach: jax.Array
    room: jax.Array
    rejected_in_a_row: jax.Array
    idle_trials: jax.Array
    rejections: jax.Array
    surprises: jax.Array


class Move(NamedTuple):
    """What to do. With no stretch or new direction, the next point is the best one.

    Attributes:
      accept: Make these params the best point.
      forget: Empty the model.
      learn: Give the model this step's pair.
      stretch: If not 0, try the best point plus this multiple of the last step.
      new_direction: Try a new direction.
      steepest: Take that from the gradient, whatever the model holds.
      reach: The longest step along the model's direction.
      plain_length: The length of a step along the gradient.
    """

    accept: jax.Array
    forget: jax.Array
    learn: jax.Array
    stretch: jax.Array
    new_direction: jax.Array
    steepest: jax.Array
    reach: jax.Array
    plain_length: jax.Array


class _Verdict(NamedTuple):
    """What an evaluation turned out to be."""

    line: Line
    announced: jax.Array
    trial: jax.Array
    lower: jax.Array  # A trial that is accepted.
    clearly_lower: jax.Array  # Its loss says so, beyond rounding.
    back: jax.Array  # At the best point again.
    surprised: jax.Array
    renewed: jax.Array  # The new best point, not to be compared with the old.


def init(zero: jax.Array) -> SearchState:
    """The state before the start, with scalars of the type of `zero`."""
    count, far = zero.astype(jnp.int32), zero + jnp.inf
    return SearchState(count, zero, zero > 0, far, far, zero, zero, *[count] * 4)


def decide(
    state: SearchState,
    seen: Evaluation,
    count: jax.Array,
    announced: jax.Array,
    tolerance: jax.Array,
) -> tuple[Move, SearchState]:
    """Judges an evaluation, and says where the next one is to be."""
    policy = WITHOUT_VALUE if seen.value is None else WITH_VALUE
    line, announced, trial, lower, _, back, surprised, renewed = verdict = _judge(
        state, seen, announced
    )
    accept, higher = lower | renewed, trial & ~lower
    in_a_row = state.rejected_in_a_row + higher
    in_a_row = jnp.where(lower | surprised | seen.moved, 0, in_a_row)
    resolved, progress, idle, least_norm = _progress(state, seen, verdict)
    stalled = trial & (idle > 0) & (idle % _PATIENCE == 0)

    grad_norm = jnp.where(accept, seen.grad_norm, state.best_grad_norm)
    converged = (accept | back) & (grad_norm <= tolerance) | back & (
        idle >= 2 * _PATIENCE
    )
    short = lower & ~renewed & (line.slope < -policy.steep)
    # A step that did not start downhill comes of an inexact landing: it has no line.
    retreat = higher & (seen.slope_before < 0) & ~announced
    audit = lower & (seen.value is None) & (count % _AUDIT == 0)
    going = ~converged & ~stalled & ~audit
    onward = going & (short | retreat & (in_a_row % _SUSPICIOUS != 0))
    new_direction = going & (accept | back) & ~short

    distance = jnp.where(seen.distance > 0, seen.distance, 1)
    nearer = line.nearer(again=in_a_row > 1)
    further = line.further(policy.growth, state.reach / distance)
    ahead = jnp.where(lower, state.room - 1, 1)
    further = jnp.where(ahead > 0, jnp.minimum(further, ahead / 2), further)
    stretch = jnp.where(lower, further, nearer)

    unknown = jnp.maximum(1, seen.size / 10)
    reach = jnp.select(
        [
            # An objective that changes on every call must not undo the backtracking.
            renewed & (in_a_row < 2),
            stalled,
            lower,
            higher & (seen.slope_before < 0),
        ],
        [
            unknown,
            seen.eps**0.5 * seen.size,
            jnp.maximum(policy.growth * distance, state.reach / 2),
            nearer * distance,
        ],
        state.reach,
    )
    # Steps are kept so short that a great many of them have a finite square.
    longest = float(jnp.finfo(reach.dtype).max) ** (1 / 3)
    reach = jnp.minimum(reach, longest)

    move = Move(
        accept=accept,
        forget=progress & (state.idle_trials >= _PATIENCE),
        learn=resolved & ~short & (idle < _PATIENCE),
        stretch=jnp.where(
            onward, jnp.minimum(stretch, longest / jnp.maximum(distance, 1)), 0
        ),
        new_direction=new_direction,
        steepest=idle >= _PATIENCE,
        reach=reach,
        plain_length=jnp.minimum(reach, policy.first * unknown),
    )
    return move, SearchState(
        phase=jnp.select(
            [
                converged,
                onward | new_direction,
                state.phase == START,
                announced & ~accept,
            ],
            [CONVERGED, TRIAL, START, ANNOUNCED],
            CHECK,
        ),
        best_value=jnp.where(
            accept, 0 if seen.value is None else seen.value, state.best_value
        ),
        has_value=jnp.where(accept, seen.value is not None, state.has_value),
        best_grad_norm=grad_norm,
        least_grad_norm=least_norm,
        reach=reach,
        room=jnp.where(onward & (ahead > 0), ahead / stretch, 0),
        rejected_in_a_row=in_a_row,
        idle_trials=idle,
        rejections=_tally(state.rejections, higher | ~seen.finite),
        surprises=_tally(state.surprises, surprised),
    )


def _judge(state: SearchState, seen: Evaluation, announced: jax.Array) -> _Verdict:
    announced |= state.phase == ANNOUNCED
    elsewhere = seen.moved | (state.phase == START)
    trial = (state.phase == TRIAL) & ~elsewhere
    rise, noise = jnp.zeros_like(seen.size), jnp.full_like(seen.size, jnp.inf)
    if seen.value is not None:
        level = jnp.minimum(jnp.abs(seen.value), jnp.abs(state.best_value))
        rounding = _ROUNDINGS * seen.value_eps * (level + seen.sensitivity)
        comparable = state.has_value & ~announced
        rise = jnp.where(comparable, seen.value - state.best_value, rise)
        noise = jnp.where(comparable, rounding, noise)
    line = Line.through(seen, rise, noise)
    lower = trial & line.lower
    differs = announced | seen.grad_differs | (jnp.abs(rise) > noise)
    # A return from afar lands inexactly, and that must not pass for a new objective.
    back = ~trial & ~elsewhere & seen.finite & (seen.at_best | ~differs)
    surprised = ~announced & (lower & line.broken | back & differs)
    renewed = surprised | seen.finite & elsewhere | announced & (lower | back)
    return _Verdict(
        line, announced, trial, lower, rise < -noise, back, surprised, renewed
    )


def _progress(
    state: SearchState, seen: Evaluation, verdict: _Verdict
) -> tuple[jax.Array, ...]:
    """Tells real steps from the noise around a minimum.

    Returns:
      Whether this is an accepted step that stands clear of rounding, whether it is
      progress too, and the new `idle_trials` and `least_grad_norm`.
    """
    long = seen.distance > seen.eps ** (2 / 3) * seen.size
    significant = -seen.slope_before > _ROUNDINGS * seen.eps * seen.sensitivity
    resolved = verdict.lower & ~verdict.renewed & (long | significant)
    record = resolved & (seen.grad_norm < 0.9 * state.least_grad_norm)
    progress = record | resolved & (long | verdict.clearly_lower)
    # Once a step is below rounding, there is no point in waiting.
    below_rounding = (
        verdict.trial & ~(seen.slope_before < 0) & (~long | (seen.slope_before == 0))
    )
    idle = state.idle_trials
    idle += jnp.where(below_rounding, _PATIENCE - idle % _PATIENCE, verdict.trial)
    return (
        resolved,
        progress,
        jnp.where(progress | verdict.renewed, 0, idle),
        jnp.where(record | verdict.renewed, seen.grad_norm, state.least_grad_norm),
    )


def _tally(total: jax.Array, event: jax.Array) -> jax.Array:
    return total + (event & (total < jnp.iinfo(total.dtype).max))

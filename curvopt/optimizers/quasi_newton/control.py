"""The search's next phase, from the verdict and the stationarity test."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.core.arithmetic import tally
from curvopt.core.branching import first_of
from curvopt.optimizers.quasi_newton import step_length
from curvopt.optimizers.quasi_newton.acceptance import Verdict
from curvopt.optimizers.quasi_newton.evaluation import Evaluation
from curvopt.optimizers.quasi_newton.search import Phase, SearchState
from curvopt.optimizers.quasi_newton.stopping import PATIENCE, Progress, Test

# After this many rejections in a row, the best point is evaluated again.
_SUSPICIOUS = 4
# Mini-batches can agree by chance, so each surprise asks for more confirmations.
_CONFIRMATIONS_PER_SURPRISE, _MOST_SURPRISES = 16, 8
_STOPPED = Phase.CONFIRMING, Phase.CONVERGED, Phase.STALLED, Phase.UNBOUNDED


class Move(NamedTuple):
    """How to aim a trial point.

    Attributes:
      share: If not 0, it is this share of the rejected step.
      new_direction: It lies along the model's direction.
      restart: The model first forgets all but its diagonal.
    """

    share: jax.Array
    new_direction: jax.Array
    restart: jax.Array


def advance(
    state: SearchState,
    seen: Evaluation,
    verdict: Verdict,
    progress: Progress,
    test: Test,
    tolerance: jax.Array,
) -> tuple[Move, SearchState]:
    """Says what is to be evaluated next."""
    accepted, rejected, back = verdict.accepted, verdict.rejected, verdict.back
    grad_norm = jnp.where(accepted, seen.grad_norm, state.best_grad_norm)
    flat = (accepted | back) & (grad_norm <= tolerance)
    idle = jnp.where(flat & accepted, 0, progress.idle_trials)
    # A model that misjudged a scale may also have missed a valley, as probes do.
    doubted = test.failed | test.passed & test.misjudged
    restart = doubted & (idle < 2 * PATIENCE) & ~flat

    in_a_row = state.rejected_in_a_row + (rejected | verdict.probe)
    in_a_row = jnp.where(verdict.lower | verdict.surprised | seen.moved, 0, in_a_row)
    # A step that did not start downhill comes of an inexact landing: it has no line.
    retreat = rejected & (verdict.line.fall > 0) & (in_a_row % _SUSPICIOUS != 0)
    share = step_length.backtrack(verdict.line, in_a_row, seen.met_bound)

    # It stays stopped until the objective, the params or the tolerance change.
    stays = state.is_in(*_STOPPED) & ~verdict.renewed & ~verdict.elsewhere
    stays &= (seen.finite | ~seen.at_best) & (
        (idle >= PATIENCE) | (grad_norm <= tolerance)
    )
    confirming = stays & state.is_in(Phase.CONFIRMING)
    in_a_row += confirming & back
    needed = _CONFIRMATIONS_PER_SURPRISE * jnp.minimum(state.surprises, _MOST_SURPRISES)
    sure = flat & (grad_norm > 0) & (needed == 0) & ~verdict.surprised

    phase = first_of(
        (seen.outside, Phase.START),
        (verdict.elsewhere & ~accepted & ~_started(state), Phase.NON_FINITE_START),
        (verdict.announced & ~accepted, Phase.ANNOUNCED),
        (confirming & (in_a_row > needed), Phase.CONVERGED),
        (stays, state.phase),
        (sure, Phase.CONVERGED),
        (restart, Phase.TRIAL),
        (flat | test.passed & ~test.runaway, Phase.CONFIRMING),
        ((test.passed | test.failed) & test.runaway, Phase.UNBOUNDED),
        (test.failed, Phase.STALLED),
        (progress.ended | verdict.probe, Phase.PROBE),
        (accepted | back | retreat, Phase.TRIAL),
        otherwise=Phase.CHECK,
    )
    trial = phase == Phase.TRIAL
    move = Move(
        jnp.where(trial & retreat & ~restart, share, 0),
        trial & (accepted | back | restart),
        trial & restart,
    )
    searching = (
        (phase == Phase.TRIAL) | (phase == Phase.CHECK) | (phase == Phase.ANNOUNCED)
    )
    goes_on = (searching | (phase == state.phase)) & ~restart
    room = step_length.trust_region(
        state.room, verdict.line, verdict.lower, rejected, share
    )
    lowest = jnp.where(
        verdict.renewed, seen.value, jnp.minimum(seen.value, state.best_value)
    )
    return move, SearchState(
        phase=phase,
        best_value=jnp.where(accepted, lowest, state.best_value),
        has_value=state.has_value | accepted,
        best_grad_norm=grad_norm,
        # After a restart, only a fall in the loss is progress.
        least_grad_norm=jnp.where(restart, 0, progress.least_grad_norm),
        reach=state.reach,
        room=room,
        rejected_in_a_row=jnp.where(goes_on, in_a_row, 0),
        idle_trials=idle,
        rejections=tally(state.rejections, rejected | ~seen.finite & ~seen.outside),
        surprises=tally(state.surprises, verdict.surprised),
    )


def _started(state: SearchState) -> jax.Array:
    return ~state.is_in(Phase.START, Phase.NON_FINITE_START)

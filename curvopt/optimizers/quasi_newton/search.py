"""The search's stored scalars, and its phases. It runs across calls."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Phase(enum.IntEnum):
    """What the next evaluation is of. These numbers are part of the stored format."""

    START = 0  # Any point within the bounds.
    TRIAL = 5  # A trial point of the line search.
    PROBE = 6  # A point of the stationarity test.
    # All the rest are of the best point.
    CHECK = 7  # To see whether the objective has changed.
    ANNOUNCED = 8  # Knowing that it has.
    NON_FINITE_START = 9
    CONFIRMING = 10  # It is stationary, unless the objective has changed.
    CONVERGED = 11
    STALLED = 12
    UNBOUNDED = 13


class SearchState(NamedTuple):
    """Where the search stands.

    Attributes:
      phase: A `Phase`.
      best_value: The lowest accepted loss. The best point's equals it to rounding.
      has_value: Whether there is one yet.
      best_grad_norm: The projected gradient's norm there. It is infinite at first.
      least_grad_norm: Its least scaled norm since the loss last clearly fell.
      reach: The unit of loss in which the models work, so that they stay within
        float32's range: about what a move by the params' own sizes would change.
      room: The trust region: the most fall in the loss that a new step may promise.
      rejected_in_a_row: Rejections, probes or confirmations since the phase began.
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

    def is_in(self, *phases: Phase) -> jax.Array:
        """Whether the phase is one of these."""
        members = sum(1 << phase for phase in phases)
        return (members >> jnp.asarray(self.phase)) & 1 == 1


def init(zero: jax.Array) -> SearchState:
    """The state before the start, with scalars of the type of `zero`."""
    count, far = zero.astype(jnp.int32), zero + jnp.inf
    return SearchState(count, zero, zero > 0, far, far, zero + 1, zero, *[count] * 4)


def migrated(state: SearchState) -> SearchState:
    """Reads a state from 0.1.0 or 0.2.0, whose phases after the start were 1 to 4.

    Their models were in the loss's own unit, and their `reach` and `room` were lengths.
    A trial is judged as usual. From any other phase the search carries on, so that what
    they called converged is tested.
    """
    old = state.phase < Phase.TRIAL
    phase = jnp.where(state.phase == 3, Phase.ANNOUNCED, Phase.CHECK)
    phase = jnp.where(state.phase == 1, Phase.TRIAL, phase)
    return state._replace(
        phase=jnp.where(old & (state.phase > Phase.START), phase, state.phase),
        reach=jnp.where(old, 1, state.reach),
        room=jnp.where(old, jnp.finfo(state.room.dtype).max, state.room),
        idle_trials=jnp.where(old, 0, state.idle_trials),
    )

"""Acceptance: is this evaluation the new best point, and is the loss still the same?"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.optimizers.quasi_newton.evaluation import Evaluation
from curvopt.optimizers.quasi_newton.search import Phase, SearchState
from curvopt.optimizers.quasi_newton.step_length import Line

# Errors of up to this many roundings are put down to noise.
ROUNDINGS = 8
# A step that is worth more than this share of the loss never is. One param's rounding
# can be large beside what the others still have to gain.
SLIGHT = 1e-3
# The share of the promised fall that a trial must deliver: Armijo's condition.
_DECREASE = 1e-4
# One that ends where the loss is level must deliver far more, as a minimum would. If
# not, it has overshot onto a plateau, where no slope leads back.
_LEVEL, _DECREASE_IF_LEVEL = 0.01, 0.05
# The least relative noise allowed in a loss. An adaptive solver's is far above eps.
_SOLVER_NOISE = 1e-8


class Verdict(NamedTuple):
    """What an evaluation turned out to be.

    Attributes:
      line: The loss along the step to it.
      announced: Whether the user has said that the objective changed.
      elsewhere: A start, or a point that the user moved to.
      trial: The trial point that was asked for.
      probe: The probe that was asked for.
      back: The best point again.
      lower: A trial that is accepted.
      surprised: It shows a change of the objective that was not announced.
      renewed: The new best point, which cannot be compared with the old.
    """

    line: Line
    announced: jax.Array
    elsewhere: jax.Array
    trial: jax.Array
    probe: jax.Array
    back: jax.Array
    lower: jax.Array
    surprised: jax.Array
    renewed: jax.Array

    @property
    def accepted(self) -> jax.Array:
        """Whether it becomes the best point."""
        return self.lower | self.renewed

    @property
    def rejected(self) -> jax.Array:
        """Whether it is a trial that does not."""
        return self.trial & ~self.lower

    @property
    def too_short(self) -> jax.Array:
        """Whether it is an accepted trial that kept its slope."""
        return self.lower & ~self.renewed & self.line.steep

    def shows_curvature(self, seen: Evaluation, eps: float) -> jax.Array:
        """Whether the models should learn from the step to it."""
        resolved = self.line.fall > ROUNDINGS * eps * seen.sensitivity
        resolved |= self.line.fall > SLIGHT * jnp.abs(seen.value)
        return self.lower & ~self.renewed & ~self.line.steep & resolved


def judge(
    state: SearchState, seen: Evaluation, announced: jax.Array, has_model: jax.Array
) -> Verdict:
    """Judges by the loss where that stands clear of rounding, and else by slopes."""
    announced |= state.is_in(Phase.ANNOUNCED)
    starting = state.is_in(Phase.START, Phase.NON_FINITE_START)
    elsewhere = starting | seen.moved | seen.outside
    trial = state.is_in(Phase.TRIAL) & ~elsewhere
    probe = state.is_in(Phase.PROBE) & ~elsewhere

    comparable = state.has_value & ~announced & seen.finite
    rise = jnp.where(comparable, seen.value - state.best_value, 0)
    least, most = _noise(state, seen)
    most += jnp.where(trial, _cancellation(rise, state.reach, seen.value_eps), 0)
    # Only a step too short for the loss to resolve is left wholly to its slopes.
    short = jnp.abs(seen.slope_before) + jnp.abs(seen.slope_after) < most
    noise = jnp.where(comparable, jnp.where(short, most, least), jnp.inf)
    line = Line.through(seen, rise, noise)
    # Until slopes have shown some curvature, they may be of the wrong sign.
    unproven = ~has_model & line.steep & (rise > 0)
    needed = jnp.where(jnp.abs(line.slope) < _LEVEL, _DECREASE_IF_LEVEL, _DECREASE)
    lower = trial & line.readable & (line.height <= -needed) & ~unproven

    differs = announced | (seen.grad_change > most) | (jnp.abs(rise) > 2 * most)
    # A return from afar lands inexactly, and that must not pass for a new objective.
    back = ~(trial | probe | elsewhere) & seen.finite & (seen.at_best | ~differs)
    surprised = ~announced & (lower & line.broken | back & differs)
    renewed = surprised | elsewhere & seen.finite & ~seen.outside
    renewed |= (announced | ~state.has_value) & (lower | back)
    return Verdict(
        line, announced, elsewhere, trial, probe, back, lower, surprised, renewed
    )


def _noise(state: SearchState, seen: Evaluation) -> tuple[jax.Array, jax.Array]:
    """The rounding that any loss has, and the most that this one may have."""
    eps = seen.value_eps
    level = jax.lax.stop_gradient(
        jnp.fmin(*map(jnp.abs, (seen.value, state.best_value)))
    )
    unit = jax.lax.stop_gradient(state.reach)
    least = ROUNDINGS * eps * (level + seen.sensitivity)
    # Residuals are rounded as the model's values are, and terms of a sum may cancel.
    residuals = jnp.sqrt(seen.stiffness) * jnp.sqrt(level) + eps * seen.stiffness
    terms = jnp.minimum(seen.stiffness, 10 * unit)
    relative = max(eps ** (2 / 3), _SOLVER_NOISE)
    return least, least + relative * level + ROUNDINGS * eps * (residuals + terms)


def _cancellation(rise: jax.Array, unit: jax.Array, eps: float) -> jax.Array:
    """The rounding of terms that cancel, as in 1 − cos x. Its last bits show it."""
    rise, unit = jax.lax.stop_gradient((rise, unit))
    whole = jnp.dtype(f"int{8 * rise.dtype.itemsize}")
    bits = (jnp.frexp(rise)[0] * (2 / jnp.finfo(rise.dtype).eps)).astype(whole)
    last_bit = rise * ((bits & -bits) / bits)
    return ROUNDINGS * jnp.fmin(last_bit, eps * unit)

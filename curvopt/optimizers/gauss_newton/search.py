"""The search for a damping whose step lowers the loss. Gains are shares of the loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.optimizers.gauss_newton import scaling, trial
from curvopt.optimizers.gauss_newton.model import Model

FIRST_DAMPING = 1e-3
# Stands for the last gain when rounding did not hide it. No gain is as large.
NOT_HIDDEN = 2.0
_LEAST_RATIO = 1e-4
# After a step, the damping falls by Nielsen's rule but at most to this share. After a
# step that the model foresaw almost exactly, it may fall to the second.
_FALL, _STEEPEST_FALL = 0.2, 0.01
_STEEPEST_RISE = 16
# A first step is no longer than the params, unless that leaves it this little to gain.
_TIMID = 1e-3
# Past this damping, a param that still moves by many times its size is to blame.
_HEAVY_DAMPING, _MANY_TIMES = 1e3, 10
# A step that rounding hides must promise at most this share of what the last one did.
_CONTRACTION = 0.95


class Setting(NamedTuple):
    """What holds through one search.

    Attributes:
      model: At the params x.
      bounds: Of x, or None.
      noise: The gain that rounding could hide.
      last_gain: Of the last step, if rounding hid that too. Otherwise, `NOT_HIDDEN`.
      first: Whether no step has been taken yet.
      budget: Evaluations. With 0, it still sees whether any step is left to try.
    """

    model: Model
    bounds: tuple[jax.Array, jax.Array] | None
    noise: jax.Array
    last_gain: jax.Array
    first: jax.Array
    budget: jax.Array


class Search(NamedTuple):
    """Where a search stands.

    Attributes:
      damping: For the next trial, in this search or the next.
      mobility: The same.
      rise: The factor on the damping at the next rejection.
      bottomed: Whether the least damping has been tried.
      going: Whether to try again.
      ended: Whether no step is left that could show a gain.
      close: Whether the least damped step was slight beside the params.
      step: The one accepted, or zeros.
      norm: ‖r‖ after it.
      hidden_gain: Its predicted gain if rounding hid that, and otherwise `NOT_HIDDEN`.
      evaluations: So far.
      rejections: So far.
    """

    damping: jax.Array
    mobility: jax.Array
    rise: jax.Array
    bottomed: jax.Array
    going: jax.Array
    ended: jax.Array
    close: jax.Array
    step: jax.Array
    norm: jax.Array
    hidden_gain: jax.Array
    evaluations: jax.Array
    rejections: jax.Array


def run(
    setting: Setting,
    damping: jax.Array,
    mobility: jax.Array,
    wanted: jax.Array,
    bottomed: jax.Array,
) -> Search:
    """Tries dampings until one is accepted, none is left, or the budget is spent."""
    model, no, count = setting.model, jnp.array(False), jnp.int32(0)
    start = Search(
        damping=jnp.maximum(damping, model.least_damping),
        mobility=mobility,
        rise=jnp.full_like(damping, 2),
        bottomed=bottomed,
        going=wanted,
        ended=no,
        close=no,
        step=jnp.zeros_like(mobility),
        norm=model.norm,
        hidden_gain=setting.last_gain,
        evaluations=count,
        rejections=count,
    )
    return jax.lax.while_loop(lambda s: s.going, lambda s: _tried(setting, s), start)


def _tried(setting: Setting, old: Search) -> Search:
    model, bounds, noise = setting.model, setting.bounds, setting.noise
    x, eps = model.x, model.residuals.rounding.eps
    limits = bounds and (bounds[0] - x, bounds[1] - x)
    proposal = trial.propose(model, old.mobility, old.damping, limits)
    step, gain = proposal.step, model.gain(proposal.step)
    at_bottom = old.damping <= model.least_damping
    bottomed = old.bottomed | at_bottom

    def within(share: float) -> jax.Array:
        return jnp.all(jnp.abs(step) <= share * jnp.abs(x))

    # The loss cannot judge such a step, but steps that keep shrinking still converge.
    hidden = jnp.abs(gain) <= noise
    polishes = (gain > 0) & ~within(eps ** (2 / 3))
    polishes &= gain < _CONTRACTION * setting.last_gain
    # A param belongs on the bound that holds it, however near it is.
    lands = jnp.any((proposal.mobility == 0) & (step != 0))
    polishes = (polishes | lands) & bottomed & (old.rejections == 0)
    reckless = setting.first & (gain > _TIMID) & _outgrows(step, x, old.mobility)
    worth_trying = old.going & jnp.where(hidden, polishes, (gain > 0) & ~reckless)

    def point_at(step: jax.Array) -> jax.Array:
        return x + step if bounds is None else jnp.clip(x + step, *bounds)

    left = setting.budget - old.evaluations
    enough = model.unit * jnp.sqrt(jnp.maximum(1 - model.good * gain, 0) + 2 * noise)
    tried = trial.accelerated(
        model, proposal, limits, point_at, enough, jnp.where(worth_trying, left, 0)
    )
    fall = 1 - (tried.norm / model.unit) ** 2
    accepted = fall > jnp.where(hidden, -noise, _LEAST_RATIO * gain)
    rejected = (tried.evaluations > 0) & ~accepted
    starved = worth_trying & (left <= 0)

    # Such a param's column has all but vanished, and says nothing of its curvature.
    blamed = (jnp.abs(step) > _MANY_TIMES * jnp.abs(x)) & (x != 0)
    blamed &= (old.damping > _HEAVY_DAMPING) & rejected & jnp.isfinite(tried.norm)
    damping = jnp.select(
        [starved | blamed.any(), hidden, accepted],
        [
            old.damping,
            jnp.full_like(old.damping, model.least_damping),
            old.damping * _fall(fall / gain, tried.evaluations),
        ],
        old.damping * old.rise,
    )
    ended = hidden & bottomed | (damping * eps**2 > 1)
    ended &= ~accepted & ~starved
    return Search(
        damping=damping,
        mobility=jnp.where(blamed, old.mobility / 4, old.mobility),
        rise=jnp.where(hidden, 2, jnp.minimum(2 * old.rise, _STEEPEST_RISE)),
        bottomed=bottomed,
        going=~(accepted | ended | starved),
        ended=ended,
        close=old.close | at_bottom & within(eps**0.5),
        step=jnp.where(accepted, tried.step, 0),
        norm=jnp.where(accepted, tried.norm, model.norm),
        hidden_gain=jnp.where(
            accepted, jnp.where(hidden, gain, NOT_HIDDEN), old.hidden_gain
        ),
        evaluations=old.evaluations + tried.evaluations,
        rejections=old.rejections + rejected,
    )


def _outgrows(step: jax.Array, x: jax.Array, mobility: jax.Array) -> jax.Array:
    """Such a step can carry a rate onto a plateau, where it no longer matters."""
    moved, size = (jnp.linalg.norm(scaling.scaled(v, mobility)) for v in (step, x))
    return (moved > size) & (size > 0)


def _fall(ratio: jax.Array, evaluations: jax.Array) -> jax.Array:
    """The factor on the damping, from the ratio of the gain found to that foreseen."""
    least = jnp.clip(10 * jnp.abs(1 - ratio), _STEEPEST_FALL, _FALL)
    least = jnp.where(evaluations == 1, least, _FALL)
    return jnp.maximum(1 - (2 * jnp.minimum(ratio, 1) - 1) ** 3, least)

"""A damped step within the bounds, and its correction for the residuals' curvature."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core.branching import changed_if, for_any_member
from curvopt.core.trees import Tree
from curvopt.optimizers.gauss_newton import scaling
from curvopt.optimizers.gauss_newton.model import Model

# How often a step is solved again with the params that crossed a bound held on it.
_MOST_ROUNDS = 8
# A correction longer than this share of the step shows that the model does not hold.
_LONGEST_CORRECTION = 0.5

# The least and the most that each coordinate may move.
Limits = tuple[jax.Array, jax.Array] | None


class Proposal(NamedTuple):
    """A step, with the mobility and the factor that gave its free part."""

    step: jax.Array
    mobility: jax.Array
    factor: Tree


class Trial(NamedTuple):
    """The best step tried, ‖r‖ there, and the evaluations that it took."""

    step: jax.Array
    norm: jax.Array
    evaluations: jax.Array


def propose(
    model: Model, mobility: jax.Array, damping: jax.Array, limits: Limits
) -> Proposal:
    """Levenberg and Marquardt's step."""

    def solved(mobility: jax.Array, held: jax.Array, reduced: jax.Array) -> Proposal:
        factor = model.factor(mobility, damping)
        return Proposal(held + model.solve(factor, reduced), mobility, factor)

    first = solved(mobility, jnp.zeros_like(mobility), model.reduced)
    if limits is None:
        return first

    def crossing(step: jax.Array) -> jax.Array:
        return (step < limits[0]) | (step > limits[1])

    def again(carry: tuple) -> tuple:
        rounds, (step, mobility, _) = carry
        mobility = jnp.where(crossing(step), 0, mobility)
        held = jnp.where(mobility == 0, jnp.clip(step, *limits), 0)
        return rounds + 1, solved(mobility, held, model.reduced + model.image(held))

    _, last = jax.lax.while_loop(
        lambda c: (c[0] < _MOST_ROUNDS) & crossing(c[1].step).any(), again, (0, first)
    )
    return last._replace(step=_within(last.step, limits))


class _Correcting(NamedTuple):
    """The next step to evaluate, the last correction and its change, and the best."""

    step: jax.Array
    corrected: jax.Array
    change: jax.Array
    best: Trial
    going: jax.Array


def accelerated(
    model: Model,
    proposal: Proposal,
    limits: Limits,
    point_at: Any,
    enough: jax.Array,
    most: jax.Array,
) -> Trial:
    """Evaluates a step v, and bends it until ‖r‖ is below `enough`.

    What the model missed at a step δ is e(δ) = r(x + δ) − r − J δ, and e(v) is half the
    second derivative along v. So v + solve(e(v)) is the geodesic step. Repeating that
    with e(δ) adds the higher orders, at no more Jacobians or factorisations.

    Args:
      model: At x.
      proposal: Holds v.
      limits: Of a step.
      point_at: Gives x + δ.
      enough: The norm at which to stop.
      most: Evaluations. With 0, the norm is infinite.
    """
    velocity, mobility, factor = proposal
    scaled = functools.partial(scaling.scaled, mobility=mobility)
    longest = _LONGEST_CORRECTION * jnp.linalg.norm(scaled(velocity))

    def corrected(old: _Correcting, kept: Any) -> _Correcting:
        missed = model.reduce(point_at(old.step), kept) - model.reduced
        bend = model.solve(factor, missed - model.image(old.step))
        new, change = velocity + bend, scaled(velocity + bend - old.step)
        # Anderson's extrapolation, from the last two corrections.
        turn = change - old.change
        weight = jnp.where(old.best.evaluations > 1, change @ turn / (turn @ turn), 0)
        step = _within(new - weight * (new - old.corrected), limits)
        sound = (jnp.linalg.norm(scaled(bend)) <= longest) & jnp.isfinite(weight)
        return _Correcting(step, new, change, old.best, old.going & sound)

    def evaluate(old: _Correcting) -> _Correcting:
        norm, kept = model.evaluate(point_at(old.step))
        count = old.best.evaluations + old.going
        better = old.going & (norm < old.best.norm)
        best = optax.tree.where(better, Trial(old.step, norm, count), old.best)
        going = better & (norm > enough) & (count < most) & (count <= model.corrections)
        new = old._replace(best=best._replace(evaluations=count), going=going)
        return changed_if(going, lambda new: corrected(new, kept), new)

    untried = Trial(velocity, jnp.full_like(enough, jnp.inf), jnp.zeros_like(most))
    start = _Correcting(velocity, velocity, jnp.zeros_like(velocity), untried, most > 0)
    return jax.lax.while_loop(lambda c: for_any_member(c.going), evaluate, start).best


def _within(step: jax.Array, limits: Limits) -> jax.Array:
    return step if limits is None else jnp.clip(step, *limits)

"""One update: linearize at the params, search for a step, and see whether to stop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core import forms, sharding, tracing
from curvopt.core.arithmetic import tally
from curvopt.core.branching import first_of
from curvopt.core.dtypes import cast_like
from curvopt.core.precision import at_full_precision
from curvopt.core.trees import Tree
from curvopt.core.vectors import Space
from curvopt.optimizers.bounds import Bounds, Box, landing_inside
from curvopt.optimizers.gauss_newton import scaling, search
from curvopt.optimizers.gauss_newton.model import Model
from curvopt.optimizers.gauss_newton.objective import Objective
from curvopt.optimizers.gauss_newton.residuals import Residuals, norm
from curvopt.optimizers.gauss_newton.solvers import Solver, model_for
from curvopt.optimizers.gauss_newton.state import GaussNewtonState, Phase
from curvopt.optimizers.gauss_newton.tangents import with_tangent

_ROUNDINGS = 8
# The factor on the damping when a step has led to a Jacobian that is not finite. It
# is more than any one step can take away again.
_BACKING_OFF = 1000
# A column that has shrunk to this share of its scale puts a stop in doubt.
_STALE = 0.1


class Call(NamedTuple):
    """The arguments of `update` beside the trees."""

    objective: Objective
    solver: Solver
    tolerance: Any
    bounds: Bounds | None
    budget: Any


@at_full_precision
def update(
    grads: Tree, state: GaussNewtonState, params: Tree, call: Call
) -> tuple[Tree, GaussNewtonState]:
    """The step to a point with a lower loss, or zeros, and the next state."""
    _, given, form = forms.parted((grads, state, params, call))
    if any(map(sharding.varying_axes, given)):
        raise ValueError(
            "gauss_newton cannot take params or data that are split by hand "
            "(shard_map), since it relates all of them to each other. Shard under jit."
        )
    step = sharding.with_auto_axes(
        lambda given: _on_trees(*form.joined([], given)), (grads, state), beside=given
    )
    return step(given)


def _on_trees(
    grads: Tree, state: GaussNewtonState, params: Tree, call: Call
) -> tuple[Tree, GaussNewtonState]:
    space = Space(params, None, whole=True)
    box = Box.of(call.bounds, space, params)
    [x] = space.pack(params)
    bounds = (box.lower[0], box.upper[0]) if box.lower and box.upper else None
    inside = x if bounds is None else jnp.clip(x, *bounds)
    residuals = Residuals(call.objective, params).moved_to(inside)
    old = state._replace(
        previous_params=space.pack(state.previous_params)[0],
        scales=space.pack(state.scales)[0],
    )
    step, metric, new = tracing.undifferentiated(
        lambda: _on_vectors(residuals, bounds, old, call)
    )
    step = with_tangent(step, residuals, bounds, *metric)
    step += 0 if bounds is None else jnp.where(inside == x, 0, inside - x)
    updates = space.unpack([step], like=grads)
    if call.bounds:
        updates = jax.tree.map(landing_inside, updates, params, *call.bounds)
    new = new._replace(
        previous_params=space.unpack([new.previous_params], state.previous_params),
        scales=space.unpack([new.scales], state.scales),
    )
    return updates, cast_like(new, state)


def _on_vectors(
    residuals: Residuals, bounds: Any, old: GaussNewtonState, call: Call
) -> tuple[jax.Array, tuple, GaussNewtonState]:
    """The step, the mobility and damping that gave it, and the next state."""
    x = residuals.x
    lower, upper = bounds or (-jnp.inf, jnp.inf)
    pinned = jnp.broadcast_to(lower == upper, x.shape)
    model = model_for(call.solver, residuals.size, x.size)(residuals, pinned)
    held = (x <= lower) & (model.gradient > 0) | (x >= upper) & (model.gradient < 0)
    seen = _measure(model, held, old, call.tolerance)
    fresh = (old.phase == Phase.START) | (old.phase >= Phase.CONFIRMING)
    scales = jnp.where(fresh, 0, scaling.remembered(old.scales, old.damping))
    scales = jnp.maximum(scales, model.unit * model.columns)
    own = scaling.mobility(model, scales, held)
    mobility = scaling.evened(own) if model.evens_scales else own
    model.prepare(mobility)
    last_gain = jnp.where(fresh, search.NOT_HIDDEN, old.hidden_gain)
    found = search.run(
        search.Setting(model, bounds, seen.noise, last_gain, fresh, call.budget),
        jnp.where(fresh, search.FIRST_DAMPING, old.damping),
        mobility,
        wanted=seen.finite & ~seen.flat & ~seen.unchanged,
        # Less damping would only lead back to where the Jacobian is not finite.
        bottomed=old.phase == Phase.BACKED_OFF,
    )
    slowed = jnp.where(found.mobility < mobility, found.mobility / mobility, 1)
    phase = _next_phase(model, old.phase, seen, found, own, slowed)
    backs_off = phase == Phase.BACKED_OFF
    new = GaussNewtonState(
        count=optax.safe_increment(old.count),
        phase=phase,
        previous_params=jnp.where(seen.finite, x, old.previous_params),
        scales=jnp.where(seen.finite, scales / slowed, old.scales),
        damping=jnp.where(backs_off, _BACKING_OFF, 1) * found.damping,
        residual_norm=jnp.where(backs_off, old.residual_norm, found.norm),
        grad_norm=jnp.where(backs_off, old.grad_norm, seen.grad_norm),
        cosine=jnp.where(seen.finite & ~seen.unchanged, seen.cosines.max(), old.cosine),
        hidden_gain=found.hidden_gain,
        evaluations=tally(old.evaluations, found.evaluations),
        rejections=tally(old.rejections, found.rejections + backs_off),
    )
    back = jnp.where(backs_off & jnp.isfinite(x), old.previous_params - x, 0)
    metric = jnp.where(seen.finite, found.mobility, 0), found.damping
    return found.step + back, metric, new


class _Seen(NamedTuple):
    """What the model shows before any trial.

    Attributes:
      finite: Whether the residuals and their Jacobian are.
      grad_norm: Of the projected gradient, in the user's units.
      cosines: Between the residuals and each column that no bound holds.
      noise: The share of the loss that rounding could hide.
      flat: Whether the gradient is within the tolerance.
      unchanged: Whether it has stopped, and nothing has changed since.
    """

    finite: jax.Array
    grad_norm: jax.Array
    cosines: jax.Array
    noise: jax.Array
    flat: jax.Array
    unchanged: jax.Array


def _measure(
    model: Model, held: jax.Array, old: GaussNewtonState, tolerance: Any
) -> _Seen:
    slopes = jnp.where(held, 0, model.gradient)
    cosines = jnp.where(model.columns > 0, jnp.abs(slopes) / model.columns, 0)
    grad_norm = model.norm * (model.norm * norm(slopes))
    # Rounding the params moves the residuals by this share of their norm.
    eps, tiny = model.residuals.rounding
    sizes = jnp.where(model.columns > 0, model.columns * model.x, 0)
    level = jnp.minimum(eps * norm(sizes) + tiny / eps / model.unit, 1)
    noise = _ROUNDINGS * (eps + level + level**2)
    unchanged = (old.phase == Phase.CONVERGED) | (old.phase == Phase.STALLED)
    unchanged &= jnp.abs(old.residual_norm - model.norm) <= noise * model.unit
    unchanged &= cosines.max() ** 2 <= 4 * old.cosine**2 + noise
    return _Seen(
        finite=jnp.isfinite(model.columns + model.gradient + model.norm).all(),
        grad_norm=grad_norm,
        cosines=cosines,
        noise=noise,
        flat=~slopes.any() | (tolerance > 0) & (grad_norm <= tolerance),
        unchanged=unchanged,
    )


def _next_phase(
    model: Model,
    phase: jax.Array,
    seen: _Seen,
    found: search.Search,
    mobility: jax.Array,
    slowed: jax.Array,
) -> jax.Array:
    """Where no step gains, it is stationary if no param alone could gain much."""
    slight = jnp.maximum(model.residuals.rounding.eps**0.5, _ROUNDINGS * seen.noise)
    gains = (slowed * seen.cosines) ** 2
    shrinkage = jnp.where(mobility > 0, mobility * model.columns, 1)
    stationary = (found.close | (gains.max() <= slight)) & (shrinkage.min() > _STALE)
    # A column that vanishes at the minimum keeps a large cosine, but not in its scale.
    in_scale = found.close | (jnp.max(gains * shrinkage**2) <= slight)
    return first_of(
        (~seen.finite & (phase == Phase.STEPPED), Phase.BACKED_OFF),
        (~seen.finite, Phase.NON_FINITE_START),
        (seen.flat, Phase.WITHIN_TOLERANCE),
        (seen.unchanged, phase),
        (found.ended & model.out_of_depth & (mobility > 0).all(), Phase.STALLED),
        (found.ended & (stationary | (phase == Phase.CONFIRMING)), Phase.CONVERGED),
        (found.ended & in_scale, Phase.CONFIRMING),
        (found.ended, Phase.STALLED),
        (found.step.any(), Phase.STEPPED),
        otherwise=Phase.WAITED,
    )

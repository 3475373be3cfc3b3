"""`quasi_newton`, its choice of model, and `best_params`."""

from typing import Any, Literal, NoReturn, get_args

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from curvopt.core import assembly, checks, norms, sharding
from curvopt.core.dtypes import widen
from curvopt.core.trees import Tree, nodes_of
from curvopt.core.vectors import Space
from curvopt.optimizers.bounds import Bounds, check_form, moved_inside, per_param
from curvopt.optimizers.quasi_newton import limited, search, step
from curvopt.optimizers.quasi_newton.step import QuasiNewtonState

Model = Literal["auto", "dense", "limited"]

# Real coordinates: the most that get the dense model unasked, and the most it takes.
DENSE_BY_DEFAULT = 3_000
DENSE_AT_MOST = 20_000
DENSE_START = 20
# The pairs have a matrix of their own, which each step passes over.
MOST_PAIRS = 10_000


def quasi_newton(
    *,
    bounds: Bounds | None = None,
    tolerance: ArrayLike = 0.0,
    model: Model = "auto",
    memory: int | None = None,
    axis_name: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """A quasi-Newton optimizer for full-batch problems, with or without bounds.

    It has no learning rate. Each `update(grads, state, params, value=loss)` judges one
    evaluation, and moves the params to the next point to try. Until it stops, they may
    be a trial point that will be rejected: `best_params` gives the last accepted point.
    `minimize` runs this loop in one call.

    `update` also takes `objective_changed`, a flag that may be traced, for the first
    call on a new loss.

    Give it raw gradients, and apply its updates unchanged.

    Args:
      bounds: (lower, upper). Each is None, a scalar, or a prefix of the params tree
        that holds those or arrays. No update leads outside them.
      tolerance: It has converged once the projected gradient's norm is at most this,
        or else where the gradient is zero to within rounding.
      model: "dense" keeps a whole inverse Hessian, for at most 20,000 coordinates.
        "limited" keeps recent pairs and a diagonal. "auto" is dense up to 3,000.
      memory: The pairs that "limited" keeps: by default 10 to 64, as many as the
        size allows. The dense model starts from this many, by default 20. It is at
        most 10,000.
      axis_name: As for `roc`. Params that are split by hand need "limited".

    Returns:
      A transformation whose `update` needs `params`.

    Examples:
      >>> import curvopt, jax, jax.numpy as jnp, optax
      >>> loss = lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2
      >>> tx, params = curvopt.quasi_newton(), jnp.array([-1.2, 1.0])
      >>> state = tx.init(params)
      >>> for _ in range(60):
      ...     value, grads = jax.value_and_grad(loss)(params)
      ...     updates, state = tx.update(grads, state, params, value=value)
      ...     params = optax.apply_updates(params, updates)
      >>> print(curvopt.best_params(state).round(3))
      [1. 1.]

    References:
      Urbán, Stefanou and Pons, 2025, J. Comput. Phys. 523, 113656
    """
    checks.check_non_negative(tolerance=tolerance)
    checks.check_option("model", model, get_args(Model))
    if memory is not None:
        checks.check_count("memory", memory, least=2)
        if memory > MOST_PAIRS:
            raise ValueError(
                f"`memory` must be at most {MOST_PAIRS:,}; got {memory:,}. Its pairs "
                'take the square of that in numbers. For no limit, pass model="dense".'
            )
    check_form(bounds)

    def init(params: Tree) -> QuasiNewtonState:
        space = Space(params, norms.leaf_axes(axis_name, params))
        zero = norms.zero_total(params, axis_name)
        matrix = None
        pairs = max(10, min(2**22 // max(space.size, 1), 4 * space.size, 64))
        if model == "dense" or (model == "auto" and space.size <= DENSE_BY_DEFAULT):
            _check_dense(space)
            side = max(space.size, 1)
            matrix = sharding.replicated(zero + jnp.zeros((side, side), space.dtype))
            pairs = DENSE_START
        start = jax.tree.map(lambda x: jnp.array(x, x.dtype), params)
        return QuasiNewtonState(
            count=jnp.zeros((), jnp.int32),
            best_params=moved_inside(start, per_param(bounds, params)),
            best_grads=sharding.full_like(widen(params)),
            trial_params=sharding.full_like(params),
            expected_curvature=zero,
            step_search=search.init(zero),
            limited_model=limited.init(params, memory or pairs, zero),
            inverse_hessian=matrix,
        )

    def update(
        grads: Tree,
        state: QuasiNewtonState,
        params: Tree,
        *,
        value: ArrayLike | None = None,
        objective_changed: ArrayLike = False,
        **extra_args: Any,
    ) -> tuple[Tree, QuasiNewtonState]:
        if value is None:
            raise TypeError(
                "quasi_newton needs `value`, the loss at `params`, since slopes alone "
                "can lead uphill. Get it from jax.value_and_grad, and call "
                "`update(grads, state, params, value=value)`, or use curvopt.minimize."
            )
        checks.check_scalar("value", value, jnp.floating, "the loss, a real scalar")
        checks.check_scalar("objective_changed", objective_changed, bool, "one boolean")
        scalars = map(jnp.asarray, (value, objective_changed, tolerance))
        call = step.Call._make((*scalars, per_param(bounds, params)))
        return step.update(
            grads, state, params, call, axes=norms.leaf_axes(axis_name, params)
        )

    return assembly.checked(init, update, params_needed_by="quasi_newton")


def best_params(opt_state: optax.OptState, params: optax.Params = None) -> optax.Params:
    """The last point that `quasi_newton` accepted, eagerly or under jit.

    Args:
      opt_state: Its state, or that of any chain or wrapper that holds one. Under
        `optax.partition` it may hold several, for different leaves.
      params: The current params. They supply the leaves that `optax.partition` or
        `optax.masked` kept from `quasi_newton`.

    Returns:
      A copy, which stays valid after the state is donated.

    Examples:
      >>> import curvopt, jax.numpy as jnp
      >>> print(curvopt.best_params(curvopt.quasi_newton().init(jnp.ones(2))))
      [1. 1.]
    """
    points = [state.best_params for state in nodes_of(opt_state, QuasiNewtonState)]

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    def refuse() -> NoReturn:
        raise ValueError(
            "`opt_state` must hold one quasi_newton state for a leaf, but holds "
            f"{len(points)}. Pass the optimizer's state, or the part that you mean."
        )

    def merged(first: Any, second: Any) -> Any:
        if is_masked(first) or is_masked(second):
            return second if is_masked(first) else first
        refuse()

    if not points:
        refuse()
    best, *others = points
    for other in others:
        best = jax.tree.map(merged, best, other, is_leaf=is_masked)
    if nodes_of(best, optax.MaskedNode):
        if params is None:
            raise ValueError(
                "quasi_newton has only some of the leaves, under optax.partition or "
                "optax.masked. Supply the rest: `best_params(opt_state, params)`."
            )
        best = jax.tree.map(
            lambda own, given: given if is_masked(own) else own,
            best,
            params,
            is_leaf=is_masked,
        )
    return jax.tree.map(jnp.array, best)


def _check_dense(space: Space) -> None:
    way_out = 'Pass model="limited".'
    if space.size > DENSE_AT_MOST:
        gigabytes = space.size**2 * space.dtype.itemsize / 1e9
        raise ValueError(
            f'model="dense" takes at most {DENSE_AT_MOST:,} coordinates, and these '
            f"params have {space.size:,}: its matrix would need {gigabytes:,.1f} GB. "
            + way_out
        )
    if space.split:
        raise ValueError(
            "The dense model cannot take params that are split by hand (shard_map, or "
            f"`axis_name`), since it relates all of them to each other. {way_out}"
        )

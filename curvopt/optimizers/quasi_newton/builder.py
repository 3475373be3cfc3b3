"""`quasi_newton`, its choice of model, and `best_params`."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from curvopt.core import assembly, checks, norms, sharding
from curvopt.core.dtypes import widen
from curvopt.core.trees import Tree, nodes_of
from curvopt.core.vectors import Space
from curvopt.optimizers.quasi_newton import limited, search, step
from curvopt.optimizers.quasi_newton.step import QuasiNewtonState

Model = Literal["auto", "dense", "limited"]

# Real coordinates: the most that get the dense model unasked, and the most it takes.
DENSE_BY_DEFAULT = 3_000
DENSE_AT_MOST = 20_000
DENSE_START = 20


def quasi_newton(
    *,
    tolerance: ArrayLike = 0.0,
    model: Model = "auto",
    memory: int | None = None,
    axis_name: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """A quasi-Newton optimizer for full-batch, unconstrained problems.

    It has no learning rate. Each `update(grads, state, params)` judges one
    evaluation, and moves the params to the next point to try. They may therefore be
    a trial that will be rejected: `best_params` gives the last accepted point.

    `update` takes two optional keywords. `value` is the loss at `params`, which makes
    the search faster and safer. `objective_changed` is a flag, which may be traced,
    for the first call on a new loss.

    Give it raw gradients, and apply its updates unchanged.

    Args:
      tolerance: It stops once the gradient's norm is at most this. It also stops
        where rounding leaves no more progress to make.
      model: "dense" keeps a whole inverse Hessian, for at most 20,000 coordinates.
        "limited" keeps recent pairs and a diagonal. "auto" is dense up to 3,000.
      memory: The pairs that "limited" keeps: by default 10 to 64, as many as the
        size allows. The dense model starts from this many, by default 20.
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
        return QuasiNewtonState(
            count=jnp.zeros((), jnp.int32),
            best_params=jax.tree.map(lambda x: jnp.array(x, x.dtype), params),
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
        if value is not None:
            checks.check_scalar("value", value, jnp.floating, "the loss, a real scalar")
            value = jnp.asarray(value)
        checks.check_scalar("objective_changed", objective_changed, bool, "one boolean")
        axes = norms.leaf_axes(axis_name, params)
        return step.update(
            grads,
            state,
            params,
            value,
            jnp.asarray(objective_changed),
            tolerance,
            axes=axes,
        )

    return assembly.checked(init, update, params_needed_by="quasi_newton")


def best_params(opt_state: optax.OptState) -> optax.Params:
    """The last point that `quasi_newton` accepted, eagerly or under jit.

    Args:
      opt_state: Its state, or that of any chain or wrapper that holds one.

    Returns:
      A copy, which stays valid after the state is donated.

    Examples:
      >>> import curvopt, jax.numpy as jnp
      >>> print(curvopt.best_params(curvopt.quasi_newton().init(jnp.ones(2))))
      [1. 1.]
    """
    states = nodes_of(opt_state, QuasiNewtonState)
    if len(states) != 1:
        raise ValueError(
            f"`opt_state` must hold one quasi_newton state, but holds {len(states)}. "
            "Pass the optimizer's state, or the part of it that you mean."
        )
    return jax.tree.map(jnp.array, states[0].best_params)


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

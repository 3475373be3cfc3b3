"""`gauss_newton`."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from curvopt.core import assembly, checks, forms, sharding
from curvopt.core.dtypes import scalar_dtype, widen
from curvopt.core.trees import Tree
from curvopt.optimizers.bounds import Bounds, check_form, per_param
from curvopt.optimizers.gauss_newton import objective, step
from curvopt.optimizers.gauss_newton.losses import Loss
from curvopt.optimizers.gauss_newton.search import FIRST_DAMPING, NOT_HIDDEN
from curvopt.optimizers.gauss_newton.solvers import Solver
from curvopt.optimizers.gauss_newton.state import GaussNewtonState

_UNLIMITED = np.int32(np.iinfo(np.int32).max)


def gauss_newton(
    *,
    bounds: Bounds | None = None,
    loss: Loss = "linear",
    loss_scale: ArrayLike = 1.0,
    tolerance: ArrayLike = 0.0,
    solver: Solver = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Levenberg–Marquardt with geodesic acceleration, for a sum of squares.

    It has no learning rate. Each `update(None, state, params, residual_fn=f)` takes one
    Jacobian of `f(params)`, and tries steps until one lowers the loss. `least_squares`
    runs this loop in one call.

    `update` also takes `data` and `args` as `least_squares` does, and
    `max_evaluations`, a limit on the trial points of that call. It does not read the
    gradients, so they may be None. Apply its updates unchanged.

    Args:
      bounds: (lower, upper), as for `quasi_newton`. No update leads outside them.
      loss: "linear" for plain squares, or "huber", "soft_l1" or "cauchy".
      loss_scale: The size of residual beyond which those three discount it.
      tolerance: It has converged once the projected gradient's norm is at most this,
        or else where the gradient is zero to within rounding.
      solver: The linear algebra: "qr", "cholesky", "kernel" or "cg". "auto" picks one
        from the numbers of params and residuals.

    Returns:
      A transformation whose `update` needs `params` and `residual_fn`.

    Examples:
      >>> import curvopt, jax.numpy as jnp, optax
      >>> residuals = lambda p: (1 - p[0], 10 * (p[1] - p[0] ** 2))
      >>> tx, params = curvopt.gauss_newton(), jnp.array([-1.2, 1.0])
      >>> state = tx.init(params)
      >>> for _ in range(20):
      ...     updates, state = tx.update(None, state, params, residual_fn=residuals)
      ...     params = optax.apply_updates(params, updates)
      >>> print(params.round(3))
      [1. 1.]

    References:
      Transtrum and Sethna, 2012, arXiv:1201.5885
    """
    checks.check_non_negative(tolerance=tolerance)
    checks.check_option("solver", solver, get_args(Solver))
    objective.check_loss(loss, loss_scale)
    check_form(bounds)

    def init(params: Tree) -> GaussNewtonState:
        def scalar(value: float) -> jax.Array:
            return jnp.full((), value, scalar_dtype(params))

        def counter() -> jax.Array:
            return jnp.zeros((), jnp.int32)

        return GaussNewtonState(
            count=counter(),
            phase=counter(),
            previous_params=sharding.full_like(params),
            scales=sharding.full_like(widen(params)),
            damping=scalar(FIRST_DAMPING),
            residual_norm=scalar(jnp.inf),
            grad_norm=scalar(jnp.inf),
            cosine=scalar(1),
            hidden_gain=scalar(NOT_HIDDEN),
            evaluations=counter(),
            rejections=counter(),
        )

    def update(
        grads: Tree,
        state: GaussNewtonState,
        params: Tree,
        *,
        residual_fn: Callable | Sequence[Callable] | None = None,
        data: Tree = None,
        args: tuple = (),
        max_evaluations: ArrayLike = _UNLIMITED,
        **extra_args: Any,
    ) -> tuple[Tree, GaussNewtonState]:
        if residual_fn is None:
            raise TypeError(
                "gauss_newton needs `residual_fn`, which maps the params to residuals. "
                "Call `update(None, state, params, residual_fn=residuals)`, or use "
                "curvopt.least_squares."
            )
        checks.check_same_tree(grads, state.previous_params, "the state")
        checks.check_scalar(
            "max_evaluations", max_evaluations, jnp.integer, "an integer"
        )
        if not optax.tree.size(params):
            return grads, state
        fitted = objective.checked(
            "residual_fn", residual_fn, data, args, loss, loss_scale
        )
        limits = per_param(bounds, params)
        call = step.Call(fitted, solver, tolerance, limits, jnp.int32(max_evaluations))
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(params)):
            return step.update(grads, state, params, call)
        return forms.compiled_call(step.update, grads, state, params, call)

    checked = assembly.checked(init, update, params_needed_by="gauss_newton")

    def update_without_grads(
        grads: Tree, state: GaussNewtonState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, GaussNewtonState]:
        """The gradients only give the updates their form, as the params can."""
        if grads is None:
            grads = state.previous_params
        return checked.update(grads, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(checked.init, update_without_grads)

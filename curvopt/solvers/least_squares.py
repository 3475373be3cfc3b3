"""`least_squares`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from curvopt.core import checks, forms, sharding
from curvopt.core.forms import Leaves
from curvopt.core.reuse import reachable
from curvopt.core.trees import Tree
from curvopt.optimizers.bounds import Bounds
from curvopt.optimizers.gauss_newton import objective
from curvopt.optimizers.gauss_newton.builder import gauss_newton
from curvopt.optimizers.gauss_newton.losses import Loss
from curvopt.optimizers.gauss_newton.residuals import Residuals
from curvopt.optimizers.gauss_newton.solvers import Solver
from curvopt.optimizers.gauss_newton.state import Phase
from curvopt.solvers import driver, loop, problem, uncertainty
from curvopt.solvers.problem import Arrays
from curvopt.solvers.result import Result, Status

_NON_FINITE = Status.named("non_finite_start").code
_ENDINGS = {
    Phase.WITHIN_TOLERANCE: "converged",
    Phase.CONVERGED: "converged",
    Phase.STALLED: "stalled",
    Phase.NON_FINITE_START: "non_finite_start",
}


def least_squares(
    residuals: Callable[..., Tree] | Sequence[Callable[..., Tree]],
    params: Tree,
    *,
    args: tuple = (),
    data: Tree = None,
    bounds: Bounds | None = None,
    fixed: Tree = None,
    loss: Loss = "linear",
    loss_scale: ArrayLike = 1.0,
    tolerance: ArrayLike | None = None,
    max_evaluations: int | None = None,
    covariance: bool = False,
    absolute_sigma: bool = False,
    solver: Solver = "auto",
    progress: bool = True,
) -> Result:
    """Fits params by minimising half the sum of their squared residuals.

    It runs `gauss_newton`. Units, `jit`, `vmap` and derivatives of the result are as
    for `minimize`, and there are derivatives with respect to `data` too.

    Args:
      residuals: `residuals(params, *args)` gives an array or a tree of them, real or
        complex. With `data`, `residuals(params, point, *args)` gives one point's. For
        several kinds of point, this and `data` are lists.
      params: The start: any pytree. Integers become floats, unless they are fixed.
      args: Further arguments. New arrays of the same shapes need no new compilation.
      data: Arrays with points along their first axis. They are taken in chunks, which
        bounds the memory, and makes the Jacobian of many params much cheaper.
      bounds: As for `minimize`.
      fixed: As for `minimize`.
      loss: "linear" for plain squares, or "huber", "soft_l1" or "cauchy", as in SciPy.
      loss_scale: The size of residual beyond which those three discount it.
      tolerance: As for `minimize`.
      max_evaluations: Of the residuals, at the start and at trial points. By default,
        10,000.
      covariance: Whether to give (JᵀJ)⁻¹, times the variance that the residuals show,
        as `scipy.optimize.curve_fit` does. It takes at most 10,000 real params.
      absolute_sigma: Whether the residuals are already divided by their true standard
        deviations, so that the covariance is not scaled.
      solver: As for `gauss_newton`.
      progress: As for `minimize`.

    Returns:
      The best point, and why it stopped. Check its `success`.

    Raises:
      ValueError: In eager code, if a NaN in the data spoils the start. It says where.

    Examples:
      >>> import curvopt, jax.numpy as jnp
      >>> t, y = jnp.arange(5.0), jnp.array([5.1, 3.0, 1.9, 1.1, 0.7])
      >>> misfit = lambda p: p[0] * jnp.exp(-t / p[1]) - y
      >>> result = curvopt.least_squares(misfit, jnp.ones(2), covariance=True)
      >>> print(f"{result.params[1]:.2f} ± {result.standard_errors[1]:.2f}")
      1.98 ± 0.04
    """
    objective.check_loss(loss, loss_scale)
    fitted = objective.checked("residuals", residuals, data, args, loss, loss_scale)
    result = driver.solve(
        _Fit,
        _Options(solver, bool(absolute_sigma)),
        problem.split(params, fitted, bounds, fixed),
        tolerance=tolerance,
        max_evaluations=max_evaluations,
        covariance=covariance,
        progress=progress,
    )
    code = result.status.code
    if not isinstance(code, jax.core.Tracer) and int(code) == _NON_FINITE:
        points = fitted.data if isinstance(residuals, (list, tuple)) else fitted.data[0]
        _name_bad_data(fitted.functions, data=points, args=args, params=params)
    return result


class _Options(NamedTuple):
    solver: Solver
    absolute_sigma: bool


class _Fit(driver.Program):
    name = "least_squares"
    # LAPACK takes them in turn anyway, and their searches differ much in length.
    members_at_once = 4

    def loss(self, free: Leaves, given: Leaves) -> tuple[jax.Array, Tree]:
        def cost(free: Leaves, given: Leaves) -> jax.Array:
            residuals = Residuals(self._objective(free, given), free)
            return residuals.cost(residuals.x)

        return sharding.with_auto_axes(cost, 0.0, beside=(free, given))(
            free, given
        ), None

    def initial(self, arrays: Arrays) -> tuple[Tree, Any]:
        return arrays.free, gauss_newton(solver=self.options.solver).init(arrays.free)

    def stepper(
        self, arrays: Arrays, tolerance: jax.Array, budget: jax.Array
    ) -> loop.Step:
        functions, data, args, loss, scale = self._objective(arrays.free, arrays.given)
        tx = gauss_newton(
            bounds=arrays.bounds,
            loss=loss,
            loss_scale=scale,
            tolerance=tolerance,
            solver=self.options.solver,
        )

        # The last update has nothing left to spend, and only measures the last point.
        def step(run: loop.Run) -> loop.Run:
            spent, active = (
                1 + run.state.evaluations,
                run.running & (run.spent < budget),
            )
            updates, state = tx.update(
                None,
                run.state,
                run.params,
                residual_fn=functions,
                data=data,
                args=args,
                max_evaluations=jnp.where(active, budget - spent, 0),
            )
            new = loop.Run(
                params=optax.apply_updates(run.params, updates),
                state=state,
                outputs=(state.residual_norm**2 / 2, None),
                grad_norm=state.grad_norm,
                evaluations=1 + state.evaluations,
                spent=jnp.where(state.phase == Phase.BACKED_OFF, run.spent, spent),
                status=run.status_at(state.phase, _ENDINGS),
            )
            return optax.tree.where(active, new, run)

        return step

    def best(self, arrays: Arrays, run: loop.Run) -> Leaves:
        return run.params

    def jacobians(self, run: loop.Run) -> jax.Array:
        return run.state.count

    def covariance(self, arrays: Arrays, value: jax.Array) -> jax.Array:
        def matrix(arrays: Arrays) -> jax.Array:
            fitted = self._objective(arrays.free, arrays.given)
            scaled = not self.options.absolute_sigma
            return uncertainty.covariance(fitted, arrays.free, arrays.bounds, scaled)

        return sharding.with_auto_axes(matrix, value, beside=arrays)(arrays)

    def _objective(self, free: Leaves, given: Leaves) -> objective.Objective:
        """As functions of the free leaves."""
        _, fitted = self.form.joined(free, given)

        def of_free(index: int) -> Callable:
            def function(free: Leaves, *arguments: Any) -> Tree:
                *point, given = arguments
                params, fitted = self.form.joined(free, given)
                return fitted.functions[index](params, *point, *fitted.args)

            return function

        functions = list(map(of_free, range(len(fitted.functions))))
        return fitted._replace(functions=functions, args=(given,))


def _name_bad_data(functions: list, **trees: Tree) -> None:
    """Only after a failed start, since a function may mask the NaNs in its data."""
    advice = "so the residuals or their Jacobian are not finite. Fix it or drop it."
    for name, tree in trees.items():
        if found := checks.first_non_finite(tree):
            path, index, value = found
            raise ValueError(f"`{name}{path}{index or ''}` is {value}, {advice}")
    for array in filter(forms.is_array, reachable(functions)):
        if found := checks.first_non_finite(array):
            raise ValueError(
                f"An array of shape {array.shape} that `residuals` reads holds "
                f"{found[2]} at {found[1]}, {advice}"
            )

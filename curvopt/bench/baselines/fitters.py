"""Solvers of a sum of squares as single calls, with exact derivatives from JAX."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from scipy import optimize

import curvopt
from curvopt.bench.errors import BenchError
from curvopt.core.trees import Tree

# Maps the params and one fit's data, or one point of it, to the residuals.
Residuals = Callable[[Any, Tree], jax.Array]


class Effort(NamedTuple):
    """A peer's tolerance and most evaluations. Ours always runs under its defaults."""

    tolerance: float
    budget: int


# Their usual effort, one that goes on to rounding, and that with NIST's longest runs.
USUAL, TIGHT, PATIENT = Effort(1e-8, 256), Effort(1e-15, 256), Effort(1e-15, 10_000)


class Outcome(NamedTuple):
    """The params, whether the solver reports success, and the Jacobians it took."""

    params: Any
    success: Any
    jacobians: Any


class Fitter(NamedTuple):
    """A solver.

    Attributes:
      name: Its label.
      make: From the residuals and an effort, a function of a start and data.
      traceable: Whether that works under jit and vmap.
    """

    name: str
    make: Callable[[Residuals, Effort], Callable[[Any, Tree], Outcome]]
    traceable: bool = False

    def for_each_row(self, residuals: Residuals, effort: Effort) -> Callable:
        """A function of many starts and their data."""
        solve = self.make(residuals, effort)
        if self.traceable:
            return jax.jit(jax.vmap(solve))

        def in_turn(starts: np.ndarray, data: Tree) -> Outcome:
            rows = zip(starts, zip(*data, strict=True), strict=True)
            return Outcome(*map(np.array, zip(*(solve(*r) for r in rows), strict=True)))

        return in_turn


def _ours(residuals: Residuals, effort: Effort) -> Callable:
    def solve(start: Any, data: Tree) -> Outcome:
        by_point = all(np.ndim(column) == 1 for column in data)
        given: dict = {"data": data} if by_point else {"args": (data,)}
        found = curvopt.least_squares(residuals, start, **given)
        return Outcome(found.params, found.success, found.jacobians)

    return solve


def _scipy(options: dict, residuals: Residuals, effort: Effort) -> Callable:
    values, jacobian = jax.jit(residuals), jax.jit(jax.jacfwd(residuals))

    def solve(start: Any, data: Tree) -> Outcome:
        data = jax.device_put(data)
        with np.errstate(all="ignore"):
            found = optimize.least_squares(
                lambda x: np.asarray(values(x, data)),
                start,
                lambda x: np.array(jacobian(x, data)),
                **options | _tolerances(effort),
            )
        return Outcome(found.x, found.success, found.njev)

    return solve


def _optimistix(residuals: Residuals, effort: Effort) -> Callable:
    solver: Any = optimistix.LevenbergMarquardt(effort.tolerance, effort.tolerance)
    # It seldom meets a tight tolerance, and then takes every step that it may.
    steps = min(effort.budget, 2000)

    def solve(start: Any, data: Tree) -> Outcome:
        found: Any = optimistix.least_squares(
            residuals, solver, start, data, max_steps=steps, throw=False
        )
        success = found.result == optimistix.RESULTS.successful
        return Outcome(found.value, success, found.state.num_accepted_steps)

    return solve


def _nlsq(residuals: Residuals, effort: Effort) -> Callable:
    try:
        import nlsq
    except ModuleNotFoundError as error:
        raise BenchError(
            'NLSQ needs the `nlsq` extra. In a clone, run: pip install ".[nlsq]"'
        ) from error
    solver = nlsq.LeastSquares()
    logging.disable(logging.WARNING)  # It logs every iteration.

    # It keeps its compiled code only for a model of one array, `xdata`.
    @functools.cache
    def model(rows: tuple[int, ...]) -> Callable:
        def of_xdata(xdata: jax.Array, *params: jax.Array) -> jax.Array:
            data = tuple(map(jnp.squeeze, jnp.split(xdata, np.cumsum(rows[:-1]))))
            return residuals(jnp.stack(params), data)

        return of_xdata

    def solve(start: Any, data: Tree) -> Outcome:
        zeros = np.zeros_like(data[1])
        blocks = [np.atleast_2d(column + zeros) for column in data]
        found = solver.least_squares(
            model(tuple(map(len, blocks))),
            np.asarray(start),
            xdata=jnp.asarray(np.concatenate(blocks)),
            ydata=jnp.asarray(zeros),
            data_mask=jnp.ones(zeros.shape, bool),
            **_tolerances(effort),
        )
        return Outcome(found["x"], found["success"], found["njev"])

    return solve


def _squares(residuals: Residuals, params: Any, data: Tree) -> jax.Array:
    return jnp.sum(residuals(params, data) ** 2)


def _minimize(residuals: Residuals, effort: Effort) -> Callable:
    loss = functools.partial(_squares, residuals)

    def solve(start: Any, data: Tree) -> Outcome:
        found = curvopt.minimize(loss, start, args=(data,))
        return Outcome(found.params, found.success, found.evaluations)

    return solve


def _scipy_minimize(method: str, residuals: Residuals, effort: Effort) -> Callable:
    evaluate = jax.jit(jax.value_and_grad(functools.partial(_squares, residuals)))

    def solve(start: Any, data: Tree) -> Outcome:
        data = jax.device_put(data)
        found = optimize.minimize(
            lambda x: jax.device_get(evaluate(x, data)),
            start,
            jac=True,
            method=method,
            tol=effort.tolerance,
        )
        return Outcome(found.x, found.success, found.njev)

    return solve


def _optimistix_bfgs(residuals: Residuals, effort: Effort) -> Callable:
    loss = functools.partial(_squares, residuals)
    solver: Any = optimistix.BFGS(effort.tolerance, effort.tolerance)

    def solve(start: Any, data: Tree) -> Outcome:
        found: Any = optimistix.minimise(
            loss, solver, start, data, max_steps=effort.budget, throw=False
        )
        success = found.result == optimistix.RESULTS.successful
        return Outcome(found.value, success, found.stats["num_steps"])

    return solve


def _tolerances(effort: Effort) -> dict[str, Any]:
    return dict.fromkeys(("ftol", "xtol", "gtol"), effort.tolerance) | {
        "max_nfev": effort.budget
    }


OURS = Fitter("least_squares", _ours, traceable=True)
SCIPY_LM = Fitter("SciPy lm", functools.partial(_scipy, {"method": "lm"}))
PEERS = (
    Fitter("SciPy trf", functools.partial(_scipy, {})),
    Fitter("SciPy trf, scaled", functools.partial(_scipy, {"x_scale": "jac"})),
    SCIPY_LM,
    Fitter("Optimistix LM", _optimistix, traceable=True),
)
NLSQ = Fitter("NLSQ", _nlsq)
# These see only the sum, and count gradients as their Jacobians.
MINIMIZE = Fitter("minimize", _minimize, traceable=True)
MINIMIZERS = (
    Fitter("SciPy BFGS", functools.partial(_scipy_minimize, "BFGS")),
    Fitter("SciPy L-BFGS-B", functools.partial(_scipy_minimize, "L-BFGS-B")),
    Fitter("Optimistix BFGS", _optimistix_bfgs, traceable=True),
)

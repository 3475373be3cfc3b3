"""Full-batch solvers, with their libraries' defaults unless their names say otherwise.

Their stopping tolerances are off, so each runs until it stalls or is out of budget.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
from jax.flatten_util import ravel_pytree
from scipy import optimize

from curvopt.bench.racing.fitter import fitter
from curvopt.bench.racing.problem import Contestant, Problem
from curvopt.bench.racing.trainer import Loop, Stretch
from curvopt.core.trees import Tree


def line_search_method(tx: Any, loss: Callable, params: Tree) -> tuple:
    """Reuses the line search's last gradient, and counts each of its trial points."""

    def step(params: Tree, state: Tree) -> tuple:
        unknown = ~jnp.isfinite(optax.tree.get(state, "value"))
        value, grads = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = tx.update(
            grads, state, params, value=value, grad=grads, value_fn=loss
        )
        cost = unknown + optax.tree.get(state, "num_linesearch_steps")
        value, stop = optax.tree.get(state, "value"), ~(optax.tree.norm(grads) > 0)
        return (optax.apply_updates(params, updates), state), value, cost, stop

    return tx.init(params), step


def optimistix_method(solver: Any, loss: Callable, params: Tree) -> tuple:
    fixed: dict = {"fn": lambda y, _: (loss(y), None), "args": None, "options": {}}
    fixed["tags"], scalar = frozenset(), jax.eval_shape(loss, params)
    first = solver.init(y=params, f_struct=scalar, aux_struct=None, **fixed)
    arrays, static = eqx.partition(first, eqx.is_array)

    def step(params: Tree, arrays: Tree) -> tuple:
        y, state, _ = solver.step(y=params, state=eqx.combine(arrays, static), **fixed)
        stop = state.result != optimistix.RESULTS.successful
        return (y, eqx.filter(state, eqx.is_array)), state.f_info.f, 1, stop

    return arrays, step


def _scipy(problem: Problem, solver: Contestant) -> Loop:
    example, unravel = ravel_pytree(problem.init(0))
    evaluate = jax.jit(jax.value_and_grad(lambda x, d: problem.loss(unravel(x), d)))
    start = cache(lambda seed: np.asarray(ravel_pytree(problem.init(seed))[0], float))

    bounds = problem.bounds and optimize.Bounds(*problem.bounds)

    def run(rate: float, budget: int, seed: int) -> Iterator[Stretch]:
        losses: list[float] = []
        lowest, answer = math.inf, start(seed)

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal lowest, answer
            if len(losses) == budget:
                raise TimeoutError
            x = x.astype(example.dtype)
            value, grads = evaluate(x, problem.train)
            losses.append(float(value))
            if losses[-1] < lowest:
                lowest, answer = losses[-1], x
            return losses[-1], np.asarray(grads, float)

        method, options = solver.build(rate)
        options |= {"maxiter": budget}
        with contextlib.suppress(TimeoutError), np.errstate(all="ignore"):
            optimize.minimize(
                objective,
                answer,
                jac=True,
                method=method,
                bounds=bounds,
                options=options,
            )
        yield Stretch(unravel(jnp.asarray(answer)), None, np.array(losses))

    return run


_optimistix = partial(fitter, method=optimistix_method)
_line_search = partial(fitter, method=line_search_method)
# A step of SciPy's BFGS multiplies two dense matrices, and Optimistix's updates one.
SCIPY_SIZE, _OPTIMISTIX_SIZE = 600, 3000

LBFGSB = Contestant(
    "SciPy L-BFGS-B", lambda _: ("L-BFGS-B", {"ftol": 0, "gtol": 0}), loop=_scipy
)
LBFGSB_100 = Contestant(
    "SciPy L-BFGS-B, 100 pairs",
    lambda _: ("L-BFGS-B", {"ftol": 0, "gtol": 0, "maxcor": 100}),
    loop=_scipy,
    # Its pairs would take 1.6 GB for a million variables.
    most_variables=100_000,
)
BFGS = Contestant(
    "SciPy BFGS", lambda _: ("BFGS", {"gtol": 0}), None, _scipy, SCIPY_SIZE
)
OPTAX_LBFGS = Contestant("optax.lbfgs", lambda _: optax.lbfgs(), loop=_line_search)
# It alone has a rate. Without noise in the gradients, it bears a high one.
ADAM = Contestant("Adam, tuned", optax.adam, 0.03, fitter)
OPTIMISTIX_BFGS = Contestant(
    "Optimistix BFGS",
    lambda _: optimistix.BFGS(0, 0),
    None,
    _optimistix,
    _OPTIMISTIX_SIZE,
)
OPTIMISTIX_LBFGS = Contestant(
    "Optimistix LBFGS", lambda _: optimistix.LBFGS(0, 0), loop=_optimistix
)
# Those that come near the best in evaluations, on cheap losses.
STRONGEST = LBFGSB, LBFGSB_100, BFGS, OPTAX_LBFGS
SOLVERS = *STRONGEST, OPTIMISTIX_BFGS, OPTIMISTIX_LBFGS, ADAM

"""Solvers as single calls, from a start to an answer, to be timed whole."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import optimize

import curvopt
from curvopt.bench.baselines import solvers
from curvopt.bench.racing.problem import Contestant, Problem
from curvopt.core.trees import Tree

# Maps a budget of evaluations to the params.
Call = Callable[[int], Tree]
_IN_JAX = {
    solvers.OPTAX_LBFGS: solvers.line_search_method,
    solvers.OPTIMISTIX_BFGS: solvers.optimistix_method,
    solvers.OPTIMISTIX_LBFGS: solvers.optimistix_method,
}
SCIPY = solvers.LBFGSB, solvers.LBFGSB_100, solvers.BFGS
# With its default tolerances SciPy stops early, but with none it never reports success.
_TIGHT = {"L-BFGS-B": {"ftol": 1e-15, "gtol": 0}, "BFGS": {"gtol": 1e-8}}


def timed(problem: Problem, size: int, batched: bool) -> dict[str, Call]:
    """Ours and every peer that fits. If `batched`, each fit has a row of its own."""
    start, data = jax.device_put(problem.init(0)), problem.train

    def ours(start: Tree, data: Tree, budget: int) -> Tree:
        options: dict = {"max_evaluations": budget, "progress": False}
        return curvopt.minimize(problem.loss, start, args=(data,), **options).params

    def compiled(solve: Callable) -> Call:
        solve = jax.vmap(solve, (0, 0, None)) if batched else solve
        return partial(jax.jit(solve), start, data)

    calls = {"minimize": compiled(ours)}
    if not batched:
        calls["minimize, eager"] = partial(ours, start, data)
        single = dataclasses.replace(problem, init=lambda seed: start)
        able = (solver for solver in SCIPY if size <= solver.most_variables)
        calls |= {solver.name: _by_loop(single, solver) for solver in able}
    for solver, method in _IN_JAX.items():
        if size <= solver.most_variables:
            calls[solver.name] = compiled(partial(_by_steps, problem, solver, method))
    return calls


def by_scipy(solver: Contestant, loss: Callable, starts: Any, data: Tree) -> tuple:
    """Each row's params, whether SciPy reports success, and its evaluations."""
    evaluate, (method, options) = jax.jit(jax.value_and_grad(loss)), solver.build(0)
    options |= _TIGHT[method] | {"maxiter": 10_000}

    def solve(row: int) -> tuple:
        own = jax.device_put(jax.tree.map(lambda x: x[row], data))
        with np.errstate(all="ignore"):
            found = optimize.minimize(
                lambda x: jax.device_get(evaluate(x, own)),
                starts[row],
                jac=True,
                method=method,
                options=options,
            )
        return found.x, found.success, found.nfev

    return tuple(map(np.array, zip(*map(solve, range(len(starts))), strict=True)))


def _by_loop(problem: Problem, solver: Contestant) -> Call:
    assert solver.loop
    loop = solver.loop(problem, solver)
    return lambda budget: next(loop(0, budget, 0)).params


def _by_steps(
    problem: Problem,
    solver: Contestant,
    method: Callable,
    start: Tree,
    data: Tree,
    budget: int,
) -> Tree:
    state, step = method(solver.build(0), partial(problem.loss, batch=data), start)

    def advance(loop: tuple) -> tuple:
        carry, _, cost, stop = step(*loop[0])
        return carry, loop[1] + cost, stop

    first = (start, state), 0, False
    return jax.lax.while_loop(lambda x: (x[1] < budget) & ~x[2], advance, first)[0][0]

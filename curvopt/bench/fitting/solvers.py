"""Full-batch solvers behind one call, each with its library's defaults.

Their stopping tolerances are off, so each runs until it is stuck or out of budget.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
from jax.flatten_util import ravel_pytree
from scipy import optimize

import curvopt
from curvopt.bench.problem import Problem
from curvopt.core.trees import Tree

# A run ends once its loss is, to the last bit, what it was this long ago.
_FROZEN = 100
Loss = Callable[[Tree], jax.Array]
# From a start, a budget and a rate, to the loss at each evaluation and the answer.
Solve = Callable[[Tree, int, float], tuple[np.ndarray, Tree]]


@dataclass(frozen=True)
class Solver:
    """A contestant on the full batch.

    Attributes:
      name: Its label.
      prepare: Makes its `Solve` for a problem, which compiles once.
      most_variables: Past this size its steps take too long to run.
      rate: Where tuning starts, if it has a rate.
    """

    name: str
    prepare: Callable[[Problem], Solve]
    most_variables: float = math.inf
    rate: float | None = None


class _Method(NamedTuple):
    """A loop's parts. `step` gives the next carry, a loss, its cost and a stop flag."""

    start: Any
    step: Callable[[Any], tuple[Any, jax.Array, Any, Any]]
    answer: Callable[[Any], Tree]


def _compiled(method: Callable[[Loss, Tree, Any], _Method], problem: Problem) -> Solve:
    @jax.jit
    def loop(params: Tree, data: Tree, budget: int, rate: float) -> Any:
        start, step, answer = method(lambda p: problem.loss(p, data), params, rate)

        def record(state: Any) -> Any:
            carry, loss, cost, stop = step(state[0])
            used = state[2] + cost
            stop |= (used > _FROZEN) & (loss == state[1][used - 1 - _FROZEN])
            return carry, state[1].at[used - 1].set(loss), used, stop

        carry, losses, used, _ = jax.lax.while_loop(
            lambda state: (state[2] < budget) & ~state[3],
            record,
            (start, jnp.full(problem.steps, jnp.inf), 0, False),
        )
        return losses, used, answer(carry)

    def solve(params: Tree, budget: int, rate: float) -> tuple[np.ndarray, Tree]:
        losses, used, answer = loop(params, problem.train, budget, rate)
        return np.asarray(losses)[: int(used)], answer

    return solve


def _quasi_newton(loss: Loss, params: Tree, rate: Any, *, valued: bool) -> _Method:
    tx = curvopt.quasi_newton()

    def step(carry: Any) -> Any:
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = tx.update(
            grads, state, params, value=value if valued else None
        )
        stop = curvopt.diagnostics(state)["quasi_newton/converged"]
        return (optax.apply_updates(params, updates), state), value, 1, stop

    return _Method((params, tx.init(params)), step, curvopt.best_params)


def _adam(loss: Loss, params: Tree, rate: Any) -> _Method:
    tx = optax.adam(rate)

    def step(carry: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, state = tx.update(grads, carry[1])
        return (
            (optax.apply_updates(carry[0], updates), state),
            value,
            1,
            jnp.isnan(value),
        )

    return _Method((params, tx.init(params)), step, lambda carry: carry[0])


def _optax_lbfgs(loss: Loss, params: Tree, rate: Any) -> _Method:
    tx = optax.lbfgs()

    def step(carry: Any) -> Any:
        params, state = carry
        unknown = ~jnp.isfinite(optax.tree.get(state, "value"))
        value, grads = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = tx.update(
            grads, state, params, value=value, grad=grads, value_fn=loss
        )
        cost = unknown + optax.tree.get(state, "num_linesearch_steps")
        value = optax.tree.get(state, "value")
        stop = ~(optax.tree.norm(grads) > 0)
        return (optax.apply_updates(params, updates), state), value, cost, stop

    return _Method((params, tx.init(params)), step, lambda carry: carry[0])


def _optimistix(kind: Any, loss: Loss, params: Tree, rate: Any) -> _Method:
    solver = kind(rtol=0.0, atol=0.0)
    fixed: dict[str, Any] = {
        "fn": lambda y, _: (loss(y), None),
        "args": None,
        "options": {},
    }
    fixed["tags"] = frozenset()
    first = solver.init(
        y=params, f_struct=jax.eval_shape(loss, params), aux_struct=None, **fixed
    )
    arrays, rest = eqx.partition(first, eqx.is_array)

    def step(carry: Any) -> Any:
        y, state, _ = solver.step(
            y=carry[0], state=eqx.combine(carry[1], rest), **fixed
        )
        stop = state.result != optimistix.RESULTS.successful
        return (y, eqx.filter(state, eqx.is_array)), state.f_info.f, 1, stop

    return _Method((params, arrays), step, lambda carry: carry[0])


def _scipy(method: str, options: dict[str, float], problem: Problem) -> Solve:
    example, unravel = ravel_pytree(problem.init(0))
    evaluate = jax.jit(jax.value_and_grad(lambda x, d: problem.loss(unravel(x), d)))

    def solve(params: Tree, budget: int, rate: float) -> tuple[np.ndarray, Tree]:
        start = np.asarray(ravel_pytree(params)[0], float)
        losses: list[float] = []
        lowest, answer = math.inf, start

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

        with contextlib.suppress(TimeoutError), np.errstate(all="ignore"):
            limits = options | {"maxiter": budget}
            optimize.minimize(objective, start, jac=True, method=method, options=limits)
        return np.array(losses), unravel(jnp.asarray(answer))

    return solve


def _in_jax(method: Callable[..., _Method], *args: Any, **kwargs: Any) -> Any:
    return functools.partial(_compiled, functools.partial(method, *args, **kwargs))


OURS = (
    Solver("quasi_newton", _in_jax(_quasi_newton, valued=True)),
    Solver("quasi_newton, no value", _in_jax(_quasi_newton, valued=False)),
)
LBFGSB = Solver(
    "SciPy L-BFGS-B", functools.partial(_scipy, "L-BFGS-B", {"ftol": 0, "gtol": 0})
)
# Its steps multiply two dense matrices.
SCIPY_BFGS = Solver("SciPy BFGS", functools.partial(_scipy, "BFGS", {"gtol": 0}), 600)
OPTAX_LBFGS = Solver("optax.lbfgs", _in_jax(_optax_lbfgs))
OPTIMISTIX_BFGS = Solver("Optimistix BFGS", _in_jax(_optimistix, optimistix.BFGS), 3000)
OPTIMISTIX_LBFGS = Solver("Optimistix LBFGS", _in_jax(_optimistix, optimistix.LBFGS))
ADAM = Solver("Adam, tuned", _in_jax(_adam), rate=0.03)
FIELD = (
    *OURS,
    LBFGSB,
    SCIPY_BFGS,
    OPTAX_LBFGS,
    OPTIMISTIX_BFGS,
    OPTIMISTIX_LBFGS,
    ADAM,
)

"""The loop of a full-batch fit, which spends a budget of evaluations in one call."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curvopt import QuasiNewtonState, diagnostics
from curvopt.bench.racing.problem import Contestant, Problem
from curvopt.bench.racing.trainer import Loop, Stretch, optax_step
from curvopt.core.trees import Tree

# A run has stalled once its loss is, to the last bit, what it was this long ago.
_STALLED = 100


def optax_method(tx: Any, loss: Callable, params: Tree) -> tuple[Tree, Callable]:
    """The first state, and a step of one evaluation.

    A step maps params and state to the next such pair, a loss, the evaluations that
    it took, and whether to stop.
    """

    def step(params: Tree, state: Tree) -> tuple:
        moved, value = optax_step(tx, loss, params, state)
        if isinstance(state, QuasiNewtonState):
            return moved, value, 1, diagnostics(moved[1])["quasi_newton/stopped"]
        return moved, value, 1, jnp.isnan(value)

    return tx.init(params), step


def fitter(
    problem: Problem, solver: Contestant, method: Callable = optax_method
) -> Loop:
    """Runs a solver at a constant rate, by the steps that `method` makes of it."""
    start = functools.cache(lambda seed: jax.device_put(problem.init(seed)))

    @jax.jit
    def loop(params: Tree, data: Tree, budget: int, rate: float) -> Any:
        loss_of = functools.partial(problem.loss, batch=data)
        state, step = method(solver.build(rate), loss_of, params)

        def record(carry: Any, losses: jax.Array, used: Any, _: Any) -> Any:
            carry, loss, cost, stop = step(*carry)
            used += cost
            stop |= (used > _STALLED) & (loss == losses[used - 1 - _STALLED])
            return carry, losses.at[used - 1].set(loss), used, (used < budget) & ~stop

        first = (params, state), jnp.full(problem.steps, jnp.inf), 0, True
        return jax.lax.while_loop(lambda x: x[-1], lambda x: record(*x), first)

    def run(rate: float, budget: int, seed: int) -> Iterator[Stretch]:
        carry, losses, used, _ = loop(start(seed), problem.train, budget, rate)
        yield Stretch(carry[0], carry[1], np.asarray(losses)[: int(used)])

    return run

"""The loop that drives `quasi_newton`, and its progress on long eager runs."""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core.branching import for_any_member
from curvopt.core.trees import Tree
from curvopt.optimizers.quasi_newton.search import Phase
from curvopt.optimizers.quasi_newton.step import QuasiNewtonState
from curvopt.solvers.result import Status

# A pure function cannot change, so a stationary point needs no confirmation.
_ENDINGS = {
    Phase.CONFIRMING: "converged",
    Phase.CONVERGED: "converged",
    Phase.STALLED: "stalled",
    Phase.UNBOUNDED: "unbounded",
    Phase.NON_FINITE_START: "non_finite_start",
}
_RUNNING = "out_of_evaluations"
# An eager run returns to Python about this often, to report and to heed Ctrl-C.
_FIRST_STRETCH, _STRETCH_SECONDS, _MOST_GROWTH = 16, 0.5, 100
_REPORT_SECONDS = 5.0


class Run(NamedTuple):
    """Where a run stands.

    Attributes:
      params: The next point to evaluate.
      state: The optimizer's.
      outputs: The loss and its aux at the best point.
      evaluations: So far. Under vmap, each problem counts only until it stops.
      status: Its code, if the run were to end here.
    """

    params: Tree
    state: QuasiNewtonState
    outputs: tuple[jax.Array, Tree]
    evaluations: jax.Array
    status: jax.Array

    @property
    def running(self) -> jax.Array:
        """Whether more evaluations could help."""
        return Status(self.status) == _RUNNING


def start(
    tx: optax.GradientTransformation, params: Tree, outputs: Tree, valid: jax.Array
) -> Run:
    """Before the first evaluation. `outputs` gives their shapes."""
    state = tx.init(params)
    value, aux = optax.tree.zeros_like(outputs)
    status = jnp.where(valid, _code(_RUNNING), _code("invalid_bounds"))
    return Run(state.best_params, state, (value + jnp.nan, aux), state.count, status)


def advance(
    tx: optax.GradientTransformationExtraArgs,
    evaluate: Callable[[Tree], tuple],
    run: Run,
    until: jax.Array,
) -> Run:
    """Runs until it stops, or has made so many evaluations of outputs and gradient."""

    def step(run: Run) -> Run:
        outputs, grads = evaluate(run.params)
        updates, state = tx.update(grads, run.state, run.params, value=outputs[0])
        same = jax.tree.map(jnp.array_equal, run.params, state.best_params)
        is_best = jnp.stack(jax.tree.leaves(same)).all()
        status = _code(_RUNNING)
        for phase, name in _ENDINGS.items():
            status = jnp.where(state.step_search.phase == phase, _code(name), status)
        return Run(
            optax.apply_updates(run.params, updates),
            state,
            optax.tree.where(is_best, outputs, run.outputs),
            run.evaluations + run.running,
            jnp.where(Status(run.status) == "invalid_bounds", run.status, status),
        )

    # A problem that has stopped stays at its best point, so vmap need not mask it.
    return jax.lax.while_loop(
        lambda run: for_any_member(run.running) & (run.state.count < until), step, run
    )


def finish(
    advance: Callable[[Run, int], Run], run: Run, budget: int, progress: bool
) -> Run:
    """Advances to the end: at once if traced, and otherwise in stretches."""
    until, stretch, started, reported = 0, _FIRST_STRETCH, None, 0.0
    while not any(isinstance(x, jax.core.Tracer) for x in (run.status, budget)):
        until, before = min(until + stretch, int(budget)), time.perf_counter()
        run = advance(run, until)
        if isinstance(run.status, jax.core.Tracer):
            break
        if until == budget or int(run.status) != Status.named(_RUNNING).code:
            return run
        now = time.perf_counter()
        stretch = max(
            1, int(stretch * min(_STRETCH_SECONDS / (now - before), _MOST_GROWTH))
        )
        started = started or now  # The first stretch may hold the compilation.
        if progress and now - started >= reported + _REPORT_SECONDS:
            reported, norm = now - started, run.state.step_search.best_grad_norm
            print(
                f"minimize: {until:,} of at most {budget:,} evaluations, loss "
                f"{float(run.outputs[0]):.8g}, gradient norm {float(norm):.3g}",
                file=sys.stderr,
            )
    return advance(run, budget)


def _code(name: str) -> jax.Array:
    return jnp.int32(Status.named(name).code)

"""The loop that drives an optimizer, and its progress on long eager runs."""

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core.branching import for_any_member
from curvopt.core.dtypes import scalar_dtype
from curvopt.core.trees import Tree
from curvopt.solvers.result import Status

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
      grad_norm: The projected gradient's norm there.
      evaluations: So far. Under vmap, each problem counts only until it stops.
      spent: How much of the budget has been used to the full.
      status: Its code, if the run were to end here.
    """

    params: Tree
    state: Any
    outputs: tuple[jax.Array, Tree]
    grad_norm: jax.Array
    evaluations: jax.Array
    spent: jax.Array
    status: jax.Array

    @property
    def running(self) -> jax.Array:
        """Whether more evaluations could help."""
        return Status(self.status) == _RUNNING

    def status_at(self, phase: jax.Array, endings: dict[Any, str]) -> jax.Array:
        """The next status, given the name of each phase that ends a run."""
        status = _code(_RUNNING)
        for ending, name in endings.items():
            status = jnp.where(phase == ending, _code(name), status)
        return jnp.where(Status(self.status) == "invalid_bounds", self.status, status)


Step = Callable[[Run], Run]


def start(params: Tree, state: Any, outputs: Tree, valid: jax.Array) -> Run:
    """Before the first evaluation. `outputs` gives their shapes."""
    value, aux = optax.tree.zeros_like(outputs)
    status = jnp.where(valid, _code(_RUNNING), _code("invalid_bounds"))
    far, none = jnp.full((), jnp.inf, scalar_dtype(params)), jnp.int32(0)
    return Run(params, state, (value + jnp.nan, aux), far, none, none, status)


def advance(step: Step, run: Run, until: jax.Array) -> Run:
    """Runs until it stops, or has spent so many evaluations."""
    return jax.lax.while_loop(
        lambda run: for_any_member(run.running & (run.spent < until)), step, run
    )


def finish(
    advance: Callable[[Run, int], Run], run: Run, budget: int, label: str | None
) -> Run:
    """Advances to the end: at once if traced, and otherwise in stretches.

    With a `label`, a long run reports its progress.
    """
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
        if label and now - started >= reported + _REPORT_SECONDS:
            reported = now - started
            print(
                f"{label}: {int(run.evaluations):,} of at most {budget:,} evaluations, "
                f"loss {float(run.outputs[0]):.8g}, "
                f"gradient norm {float(run.grad_norm):.3g}",
                file=sys.stderr,
            )
    return advance(run, budget)


def _code(name: str) -> jax.Array:
    return jnp.int32(Status.named(name).code)

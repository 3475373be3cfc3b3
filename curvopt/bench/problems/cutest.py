"""CUTEst's unconstrained problems, from sif2jax. Needs 64-bit mode."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from curvopt.bench.errors import BenchError
from curvopt.bench.racing import timing
from curvopt.bench.racing.problem import Problem, fit_problem
from curvopt.bench.racing.results import NUMBER, Results

# With these limits, the whole collection takes about an hour on two cores.
MOST_VARIABLES, MOST_SECONDS, EVALUATIONS = 5000, 1e-3, 2000


def problems(results: Results) -> Iterator[Problem]:
    """Those that are small and quick enough. `results` keeps the choice."""
    try:
        from sif2jax import unconstrained_minimisation_problems as sources
    except ModuleNotFoundError as error:
        raise BenchError(
            "The CUTEst problems need the `cutest` extra. In a clone of curvopt, "
            'run: pip install ".[cutest]"'
        ) from error
    small = {
        s.name: _problem(s) for s in sources if s.num_variables() <= MOST_VARIABLES
    }
    for name, problem in sorted(small.items()):
        if results.recall(name, partial(_seconds, problem), NUMBER) <= MOST_SECONDS:
            yield problem


def _problem(source: Any) -> Problem:
    return fit_problem(
        source.name,
        lambda seed: jnp.asarray(source.y0, float),
        lambda y, _: {"loss": source.objective(y, source.args)},
        EVALUATIONS,
    )


def _seconds(problem: Problem) -> float:
    gradient, start = jax.jit(jax.value_and_grad(problem.loss)), problem.init(0)
    return min(timing.seconds(lambda: gradient(start, None)) for _ in range(6))

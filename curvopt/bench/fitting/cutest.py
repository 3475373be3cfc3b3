"""CUTEst's unconstrained problems, from sif2jax. Needs 64-bit mode."""

from typing import Any

import jax
import jax.numpy as jnp

from curvopt.bench import timing
from curvopt.bench.errors import BenchError
from curvopt.bench.problem import Problem
from curvopt.bench.results import Results

MOST_VARIABLES, MOST_SECONDS, EVALUATIONS = 5000, 1e-3, 2000


def problems(results: Results) -> list[Problem]:
    """Those that are small and quick enough. `results` keeps the choice."""
    try:
        import sif2jax
    except ModuleNotFoundError as error:
        raise BenchError(
            "The CUTEst problems need the `cutest` extra. From a checkout of curvopt, "
            'run: pip install ".[cutest]"'
        ) from error
    small = {
        source.name: _problem(source)
        for source in sif2jax.unconstrained_minimisation_problems
        if source.num_variables() <= MOST_VARIABLES
    }
    return [
        problem
        for name, problem in sorted(small.items())
        if results.recall(name, lambda p=problem: _gradient_seconds(p)) <= MOST_SECONDS  # type: ignore[misc]
    ]


def _problem(source: Any) -> Problem:
    return Problem(
        source.name,
        lambda seed: jnp.asarray(source.y0, float),
        lambda y, _: {"loss": source.objective(y, source.args)},
        EVALUATIONS,
    )


def _gradient_seconds(problem: Problem) -> float:
    gradient, start = jax.jit(jax.value_and_grad(problem.loss)), problem.init(0)
    return min(timing.seconds(lambda: gradient(start, None)) for _ in range(6))

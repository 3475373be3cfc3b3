"""CUTEst's unconstrained and bounded problems, from sif2jax. Needs 64-bit mode."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.bench.errors import BenchError
from curvopt.bench.racing import timing
from curvopt.bench.racing.problem import Problem, fit_problem
from curvopt.bench.racing.results import NUMBER, Results

# With these limits, both collections take under an hour on one core.
MOST_VARIABLES, MOST_SECONDS, EVALUATIONS = 5000, 1e-3, 2000


def problems(results: Results, bounded: bool = False) -> Iterator[Problem]:
    """Those that are small and quick enough. `results` keeps the choice."""
    try:
        import sif2jax
    except ModuleNotFoundError as error:
        raise BenchError(
            "The CUTEst problems need the `cutest` extra. In a clone of curvopt, "
            'run: pip install ".[cutest]"'
        ) from error
    kind = "bounded" if bounded else "unconstrained"
    sources = getattr(sif2jax, f"{kind}_minimisation_problems")
    small = {
        s.name: _problem(s, bounded)
        for s in sources
        if s.num_variables() <= MOST_VARIABLES
    }
    for name, problem in sorted(small.items()):
        if results.recall(name, partial(_seconds, problem), NUMBER) <= MOST_SECONDS:
            yield problem


def _problem(source: Any, bounded: bool) -> Problem:
    bounds = tuple(np.asarray(b, float) for b in source.bounds) if bounded else None
    problem = fit_problem(
        source.name,
        lambda seed: jnp.clip(jnp.asarray(source.y0, float), *bounds or ()),
        lambda y, _: {"loss": source.objective(y, source.args)},
        EVALUATIONS,
    )
    return dataclasses.replace(problem, bounds=bounds)


def _seconds(problem: Problem) -> float:
    gradient, start = jax.jit(jax.value_and_grad(problem.loss)), problem.init(0)
    return min(timing.seconds(lambda: gradient(start, None)) for _ in range(6))

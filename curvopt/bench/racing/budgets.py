"""The least budget with which each one-call solver gets a problem right."""

import bisect
import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np

from curvopt.bench.racing.problem import Problem
from curvopt.core.trees import Tree

# Solved is within this share of the way from the lowest loss found back to the start.
SOLVED = 1e-6
# The share of a batch of fits that must be solved.
MOST = 0.98


def just_enough(
    problem: Problem, field: Mapping[str, Callable[[int], Tree]], batched: bool = False
) -> dict[str, Callable[[], Tree]]:
    """Each call with that budget, if it solves the problem within the problem's own."""
    loss = jax.jit(jax.vmap(problem.loss) if batched else problem.loss)

    @functools.cache
    def reached(name: str, budget: int) -> np.ndarray:
        return np.asarray(loss(field[name](budget), problem.train))

    best = np.fmin.reduce([reached(name, problem.steps) for name in field])
    target = best + SOLVED * (np.asarray(loss(problem.init(0), problem.train)) - best)

    def solved(name: str, budget: int) -> bool:
        return bool(np.mean(reached(name, budget) <= target) >= MOST)

    def least(name: str) -> int:
        budgets = np.geomspace(1, problem.steps, 128).round().astype(int).tolist()
        return budgets[
            bisect.bisect_left(budgets, True, key=functools.partial(solved, name))
        ]

    able = (name for name in field if solved(name, problem.steps))
    return {name: functools.partial(field[name], least(name)) for name in able}

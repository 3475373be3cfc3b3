"""Test functions without data. Call these with 64-bit mode on."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.bench.racing.problem import Problem

_MOST_STEPS = 20_000  # About twice the largest published count.


def _problem(
    name: str, function: Callable, start: Callable, tolerance: float
) -> Problem:
    """At a constant rate, as in ROC's published experiments."""
    problem = Problem(name, start, lambda x, _: {"loss": function(x)}, _MOST_STEPS)
    return dataclasses.replace(problem, scheduled=False, tolerance=tolerance)


def _normal(seed: int, size: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(size)


def quadratic(
    name: str, curvatures: np.ndarray, *, rotated: bool, leaves: int = 1
) -> Problem:
    """Σ cᵢ xᵢ² / 2, from a standard normal start to below 1e-6.

    A fixed random rotation takes away the advantage of per-coordinate methods.
    The coordinates are split, in order, into `leaves` arrays.
    """
    size = len(curvatures)
    rotation, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((size, size)))

    def function(parts: list[jax.Array]) -> jax.Array:
        x = jnp.concatenate(parts)
        return jnp.sum(curvatures * (rotation @ x if rotated else x) ** 2) / 2

    return _problem(
        name, function, lambda seed: np.split(_normal(seed, size), leaves), 1e-6
    )


def rosenbrock_function(point: jax.Array | np.ndarray) -> jax.Array:
    """Rosenbrock's valley, with its minimum at (1, 1)."""
    x, y = point
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2


def rosenbrock() -> Problem:
    """From (−1.2, 1) to below 1e-4.

    Seeds after 0 move the start by about 1e-12, which changes only a chaotic run.
    """

    def start(seed: int) -> np.ndarray:
        return np.array([-1.2, 1.0]) + bool(seed) * 1e-12 * _normal(seed, 2)

    return _problem("rosenbrock", rosenbrock_function, start, 1e-4)

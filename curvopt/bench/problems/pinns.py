"""Physics-informed networks with known solutions. Call these with 64-bit mode on.

Boundary conditions are built into the trial function, so the loss is the mean squared
residual alone. The error is the relative L2 error on a grid.
"""

from collections.abc import Callable
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from curvopt.bench.racing.problem import Metrics, Problem, fit_problem
from curvopt.core.trees import Tree

# A function of the two coordinates of many points.
Field = Callable[[jax.Array, jax.Array], jax.Array]
EVALUATIONS = 3000  # Keeps a run to seconds on two cores.
VISCOSITY = 0.01 / np.pi  # Low enough for a shock to form.


def problems() -> list[Problem]:
    """The benchmark's networks, by the widths of their hidden layers."""
    first = poisson("poisson", (20, 20)), burgers("burgers", (20, 20, 20))
    return [*first, poisson("poisson-wide", (32, 32, 32))]


def poisson(name: str, hidden: tuple[int, ...]) -> Problem:
    """Δu = −2π² sin πx sin πy on [−1, 1]², with u = 0 on the edge."""

    def exact(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.sin(jnp.pi * x) * jnp.sin(jnp.pi * y)

    def trial(network: Field) -> Field:
        return lambda x, y: (1 - x**2) * (1 - y**2) * network(x, y)

    def residual(u: Field, x: jax.Array, y: jax.Array) -> jax.Array:
        laplacian = _along(_along(u, 0), 0)(x, y) + _along(_along(u, 1), 1)(x, y)
        return laplacian + 2 * jnp.pi**2 * exact(x, y)

    points, grid = 2 * _sobol(512) - 1, _grid((-1, 1), (-1, 1))
    return _problem(name, hidden, trial, residual, points, grid, exact(*grid))


def burgers(name: str, hidden: tuple[int, ...]) -> Problem:
    """u_t + u u_x = (0.01/π) u_xx for t ≤ 1, from −sin πx, with u = 0 at x = ±1."""

    def trial(network: Field) -> Field:
        return lambda x, t: t * (1 - x**2) * network(x, t) - jnp.sin(jnp.pi * x)

    def residual(u: Field, x: jax.Array, t: jax.Array) -> jax.Array:
        u_x = _along(u, 0)
        advection = _along(u, 1)(x, t) + u(x, t) * u_x(x, t)
        return advection - VISCOSITY * _along(u_x, 0)(x, t)

    across, times = _sobol(1024)
    # Points crowd towards the shock at x = 0, which uniform ones would miss.
    across = 2 * across - 1
    points, grid = np.stack([across * np.abs(across), times]), _grid((-1, 1), (0, 1))
    return _problem(name, hidden, trial, residual, points, grid, burgers_exact(*grid))


def burgers_exact(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """The Cole–Hopf solution, by Gauss–Hermite quadrature."""
    nodes, weights = special.roots_hermite(200)
    foot = np.pi * (x[:, None] - np.sqrt(4 * VISCOSITY * t)[:, None] * nodes)
    heat = weights * np.exp(-np.cos(foot) / (2 * np.pi * VISCOSITY))
    return -np.sum(np.sin(foot) * heat, 1) / np.sum(heat, 1)


def _problem(
    name: str,
    hidden: tuple[int, ...],
    trial: Callable[[Field], Field],
    residual: Callable[[Field, jax.Array, jax.Array], jax.Array],
    points: np.ndarray,
    grid: np.ndarray,
    solution: np.ndarray | jax.Array,
) -> Problem:
    def init(seed: int) -> Tree:
        rng = np.random.default_rng(seed)
        return [
            (rng.normal(0, np.sqrt(2 / sum(shape)), shape), np.zeros(shape[1]))
            for shape in pairwise((2, *hidden, 1))
        ]

    def metrics(layers: Tree, points: jax.Array) -> Metrics:
        def network(*coordinates: jax.Array) -> jax.Array:
            h = jnp.stack(coordinates, -1)
            for kernel, bias in layers[:-1]:
                h = jnp.tanh(h @ kernel + bias)
            return (h @ layers[-1][0] + layers[-1][1])[:, 0]

        u = trial(network)
        return {
            "loss": jnp.mean(residual(u, *points) ** 2),
            "error": jnp.linalg.norm(u(*grid) - solution) / np.linalg.norm(solution),
        }

    return fit_problem(name, init, metrics, EVALUATIONS, points)


def _along(field: Field, axis: int) -> Field:
    """The partial derivative along one coordinate."""

    def derivative(*point: jax.Array) -> jax.Array:
        def line(moved: jax.Array) -> jax.Array:
            return field(moved, point[1]) if axis == 0 else field(point[0], moved)

        return jax.jvp(line, (point[axis],), (jnp.ones_like(point[axis]),))[1]

    return derivative


def _sobol(count: int) -> np.ndarray:
    return stats.qmc.Sobol(2, seed=0).random(count).T


def _grid(*ranges: tuple[float, float]) -> np.ndarray:
    return np.reshape(np.meshgrid(*(np.linspace(*r, 100) for r in ranges)), (2, -1))

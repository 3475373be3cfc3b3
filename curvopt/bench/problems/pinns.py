"""Physics-informed networks with known solutions. Call these with 64-bit mode on.

The loss is the sum, over the kinds of point, of each kind's mean squared residual. The
error is the relative L2 error on a grid.
"""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import fft, integrate, special, stats

from curvopt.bench.racing.problem import Metrics, Problem, fit_problem
from curvopt.core.trees import Tree

# A function of the two coordinates of one point, or of many.
Field = Callable[[Any, Any], jax.Array]
Condition = Callable[[Field, Any, Any], jax.Array]
EVALUATIONS = 3000  # Keeps a run to seconds on two cores.
VISCOSITY = 0.01 / np.pi  # Low enough for a shock to form.
DIFFUSION = 0.001


class Pinn(NamedTuple):
    """A tanh network, and what it should satisfy.

    Attributes:
      name: The problem's.
      hidden: The widths of the hidden layers.
      trial: Makes the solution from the network, with any conditions built in.
      conditions: For each kind of point, its residual.
      points: For each, an array of (points, 2).
      grid: Where the error is measured, as (2, points).
      solution: The true values there.
    """

    name: str
    hidden: tuple[int, ...]
    trial: Callable[[Field], Field]
    conditions: list[Condition]
    points: list[np.ndarray]
    grid: np.ndarray
    solution: np.ndarray | jax.Array

    def init(self, seed: int) -> Tree:
        """Glorot's normal weights, and no biases."""
        rng = np.random.default_rng(seed)
        return [
            (rng.normal(0, np.sqrt(2 / sum(shape)), shape), np.zeros(shape[1]))
            for shape in pairwise((2, *self.hidden, 1))
        ]

    def residuals(self) -> list[Callable]:
        """For each kind, a function of the layers and one point or many."""

        def weighted(kind: int, layers: Tree, point: jax.Array) -> jax.Array:
            found = self.conditions[kind](self._field(layers), *point.T)
            return found / len(self.points[kind]) ** 0.5

        return [functools.partial(weighted, kind) for kind in range(len(self.points))]

    def error(self, layers: Tree) -> jax.Array:
        """Relative to the solution's norm."""
        found = self._field(layers)(*self.grid)
        return jnp.linalg.norm(found - self.solution) / np.linalg.norm(self.solution)

    def problem(self) -> Problem:
        """For solvers that see only the loss."""

        def metrics(layers: Tree, points: list) -> Metrics:
            kinds = zip(self.residuals(), points, strict=True)
            loss = sum(jnp.sum(residual(layers, own) ** 2) for residual, own in kinds)
            return {"loss": jnp.asarray(loss), "error": self.error(layers)}

        return fit_problem(self.name, self.init, metrics, EVALUATIONS, self.points)

    def _field(self, layers: Tree) -> Field:
        def network(*coordinates: jax.Array) -> jax.Array:
            h = jnp.stack(coordinates, -1)
            for kernel, bias in layers[:-1]:
                h = jnp.tanh(h @ kernel + bias)
            return (h @ layers[-1][0] + layers[-1][1])[..., 0]

        return self.trial(network)


def standard() -> list[Pinn]:
    """The benchmark's networks with built-in boundary conditions."""
    first = poisson("poisson", (20, 20)), burgers("burgers", (20, 20, 20))
    return [*first, poisson("poisson-wide", (32, 32, 32))]


def poisson(name: str, hidden: tuple[int, ...], count: int = 512) -> Pinn:
    """Δu = −2π² sin πx sin πy on [−1, 1]², with u = 0 on the edge."""

    def exact(x: Any, y: Any) -> jax.Array:
        return jnp.sin(jnp.pi * x) * jnp.sin(jnp.pi * y)

    def trial(network: Field) -> Field:
        return lambda x, y: (1 - x**2) * (1 - y**2) * network(x, y)

    def residual(u: Field, x: jax.Array, y: jax.Array) -> jax.Array:
        laplacian = _along(_along(u, 0), 0)(x, y) + _along(_along(u, 1), 1)(x, y)
        return laplacian + 2 * jnp.pi**2 * exact(x, y)

    points, grid = 2 * _sobol(count).T - 1, _grid((-1, 1), (-1, 1))
    return Pinn(name, hidden, trial, [residual], [points], grid, exact(*grid))


def burgers(name: str, hidden: tuple[int, ...], count: int = 1024) -> Pinn:
    """u_t + u u_x = (0.01/π) u_xx for t ≤ 1, from −sin πx, with u = 0 at x = ±1."""

    def trial(network: Field) -> Field:
        return lambda x, t: t * (1 - x**2) * network(x, t) - jnp.sin(jnp.pi * x)

    def residual(u: Field, x: jax.Array, t: jax.Array) -> jax.Array:
        u_x = _along(u, 0)
        advection = _along(u, 1)(x, t) + u(x, t) * u_x(x, t)
        return advection - VISCOSITY * _along(u_x, 0)(x, t)

    across, times = _sobol(count)
    # Points crowd towards the shock at x = 0, which uniform ones would miss.
    across = 2 * across - 1
    points = np.column_stack([across * np.abs(across), times])
    grid = _grid((-1, 1), (0, 1))
    return Pinn(name, hidden, trial, [residual], [points], grid, burgers_exact(*grid))


def burgers_exact(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """The Cole–Hopf solution, by Gauss–Hermite quadrature."""
    nodes, weights = special.roots_hermite(200)
    foot = np.pi * (x[:, None] - np.sqrt(4 * VISCOSITY * t)[:, None] * nodes)
    heat = weights * np.exp(-np.cos(foot) / (2 * np.pi * VISCOSITY))
    return -np.sum(np.sin(foot) * heat, 1) / np.sum(heat, 1)


def allen_cahn(name: str, hidden: tuple[int, ...], count: int = 2048) -> Pinn:
    """u_t = 0.001 u_xx + 5 (u − u³) for t ≤ 1, from x² cos πx, with u = −1 at x = ±1.

    Its initial and boundary values are penalties.
    """

    def inside(u: Field, x: jax.Array, t: jax.Array) -> jax.Array:
        spread, value = DIFFUSION * _along(_along(u, 0), 0)(x, t), u(x, t)
        return _along(u, 1)(x, t) - spread - 5 * (value - value**3)

    def border(u: Field, x: jax.Array, t: jax.Array) -> jax.Array:
        return u(x, t) - x**2 * jnp.cos(jnp.pi * x)

    across, times = _sobol(count)
    line, grid = np.linspace(0, 1, count // 16), _grid((-1, 1), (0, 1))
    points = [
        np.column_stack([2 * across - 1, times]),
        np.column_stack([2 * line - 1, 0 * line]),
        np.column_stack([(-1.0) ** np.arange(len(line)), line]),
    ]
    conditions: list[Condition] = [inside, border, border]
    return Pinn(name, hidden, lambda u: u, conditions, points, grid, allen_cahn_grid())


def allen_cahn_grid(intervals: int = 99 * 16) -> np.ndarray:
    """The solution on the grid, by a sine series of u + 1 and Runge–Kutta steps."""
    x = np.linspace(-1, 1, intervals + 1)[1:-1]
    rates = DIFFUSION * (np.pi / 2 * np.arange(1, intervals)) ** 2

    def slope(t: float, u: np.ndarray) -> np.ndarray:
        return 5 * (u - u**3) - fft.idst(rates * fft.dst(u + 1, 1), 1)

    times = np.linspace(0, 1, 100)
    found = integrate.solve_ivp(
        slope, (0, 1), x**2 * np.cos(np.pi * x), t_eval=times, rtol=1e-9, atol=1e-10
    )
    whole = np.pad(found.y.T, ((0, 0), (1, 1)), constant_values=-1)
    return whole[:, :: intervals // 99].ravel()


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

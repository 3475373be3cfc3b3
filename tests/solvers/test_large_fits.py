"""Fits whose points come in chunks, are sharded, or are outnumbered by the params."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import curvopt
from tests.helpers import message_sizes

pytestmark = pytest.mark.slow
close = np.testing.assert_allclose


def line(p, point):
    return p[0] + p[1] * point[0] - point[1]


def noisy_line(count):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 100, count)
    return x, 3 + 0.2 * x + rng.normal(size=count)


def temporary_bytes(residuals, params, data):
    def solve(params, data):
        return curvopt.least_squares(residuals, params, data=data)

    compiled = jax.jit(solve).lower(params, data).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_point_counts_once_in_chunks_that_do_not_divide(dtype):
    data = noisy_line(300_007)
    best, covariance = np.polyfit(*data, 1, cov=True)
    with jax.enable_x64(dtype == "float64"):
        result = curvopt.least_squares(line, np.zeros(2), data=data, covariance=True)
    assert result.success
    error = 1e-10 if dtype == "float64" else 1e-4
    close(result.params[::-1], best, error)
    close(result.covariance[::-1, ::-1], covariance, error)


def test_ten_million_points_need_little_memory_beside_their_own():
    column = jax.ShapeDtypeStruct((10_000_019,), "float32")
    assert temporary_bytes(line, jnp.zeros(2), (column, column)) < 10e6


def test_no_jacobian_is_kept_past_the_limit():
    def features(p, x):
        return jnp.sum(jnp.tanh(p * x))

    points = jax.ShapeDtypeStruct((100_000,), "float32")
    assert temporary_bytes(features, jnp.zeros(50_000), points) < 1e9


@pytest.mark.usefixtures("x64", "eight_devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("solver", ["qr", "cholesky", "cg"])
def test_sharded_data_is_never_gathered(kind, solver):
    data, mesh = noisy_line(800_008), jax.make_mesh((8,), ("points",), (kind,))
    sharded = jax.device_put(data, NamedSharding(mesh, PartitionSpec("points")))

    def solve(data):
        return curvopt.least_squares(
            line, jnp.zeros(2), data=data, solver=solver, covariance=True
        )

    with jax.set_mesh(mesh):
        compiled = jax.jit(solve).lower(sharded).compile()
        result = compiled(sharded)
    best, covariance = np.polyfit(*data, 1, cov=True)
    close(np.flip(result.params), best, 1e-9)
    close(np.flip(result.covariance), covariance, 1e-9)
    assert max(message_sizes(compiled)) < 1000


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("points", "solver"), [(60, "auto"), (900, "auto"), (900, "cg")]
)
def test_a_network_solves_a_differential_equation(points, solver):
    """u'' = −π² sin πx, with a penalty that holds u at 0 at each end."""
    keys = jax.random.split(jax.random.key(0), 3)
    start = [jax.random.normal(key, (100,)) for key in keys]

    def u(p, x):
        return p[2] @ jnp.tanh(p[0] * x + p[1]) / 10

    def equation(p, x):
        return jax.grad(jax.grad(u, 1), 1)(p, x) + np.pi**2 * jnp.sin(np.pi * x)

    sets = [np.linspace(-1, 1, points), np.array([-1.0, 1.0])]
    result = curvopt.least_squares(
        [equation, u], start, data=sets, solver=solver, max_evaluations=150
    )
    grid = np.linspace(-1, 1, 101)
    close(jax.vmap(u, (None, 0))(result.params, grid), np.sin(np.pi * grid), atol=1e-6)

"""The answer does not depend on the units of the params or of the loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvopt
from curvopt.bench.problems import curves, datasets
from tests.optimizers.quasi_newton.loops import run

PRECISIONS = pytest.mark.parametrize(("x64", "error"), [(True, 1e-7), (False, 1e-3)])


def solve_all(fit, loss, starts, calls, *data):
    """The best points, and whether each run ended as converged."""

    def solve(start, *data):
        result = fit(lambda p: loss(p, *data), start, calls)
        return result.best, result.reports["quasi_newton/converged"][-1]

    return jax.jit(jax.vmap(solve))(jnp.array(starts), *data)


@PRECISIONS
def test_a_decay_in_natural_units(fit, x64, error):
    times, true = np.linspace(0, 5e-6, 100), np.array([1e6, 1e-6, 1e3])

    def curve(p):
        return p[0] * jnp.exp(-times / p[1]) + p[2]

    with jax.enable_x64(x64):
        result = fit(
            lambda p: jnp.sum((curve(p) - curve(true)) ** 2), [9e5, 1.1e-6, 0], 120
        )
    np.testing.assert_allclose(result.best, true, rtol=error)
    assert result("converged")[-1]


def test_a_sigmoid_does_not_end_on_its_plateau(fit):
    times, true = np.linspace(0, 100, 50), np.array([1e4, 0.1, 50])

    def curve(p):
        return p[0] * jax.nn.sigmoid(p[1] * (times - p[2]))

    starts = [[5e3, 0.05, 40], [1.2e4, 0.15, 55]]
    found, converged = solve_all(
        fit, lambda p: jnp.sum((curve(p) - curve(true)) ** 2), starts, 120
    )
    np.testing.assert_allclose(found, [true] * 2, rtol=1e-4)
    assert converged.all()


@pytest.mark.parametrize("name", ["saturation", "ringing"])
def test_generated_fits_in_random_units(fit, name):
    fits = curves.generated(name, 100, seed=1)
    found, converged = solve_all(fit, fits.loss, fits.starts, 150, fits.data)
    assert np.sum(converged & (fits.errors(found) < 1e-3)) >= 98


@PRECISIONS
def test_many_params_in_units_from_nano_to_giga(fit, x64, error):
    rng = np.random.default_rng(0)
    true = 10 ** rng.uniform(-9, 9, 40)
    features = (rng.standard_normal((200, 40)) + 0.5) / true
    observed = features @ true
    near = true * rng.uniform(0.5, 2, 40)
    starts = [0 * true, near, np.where(np.arange(40) % 2, near, 0)]
    with jax.enable_x64(x64):
        found, converged = solve_all(
            fit, lambda p: jnp.sum((jnp.dot(features, p) - observed) ** 2), starts, 400
        )
    np.testing.assert_allclose(found, [true] * 3, rtol=error)
    assert converged.all()


def test_a_start_far_below_the_answers_scale(fit):
    times = np.linspace(0, 5, 30)
    observed = 3e7 * np.exp(-0.8 * times)
    result = fit(
        lambda p: jnp.sum((p[0] * jnp.exp(-p[1] * times) - observed) ** 2),
        [1.0, 1.0],
        120,
    )
    np.testing.assert_allclose(result.best, [3e7, 0.8], rtol=1e-4)


def test_a_loss_that_starts_near_overflow(fit):
    result = fit(lambda x: jnp.sum(jnp.cosh(x - 1)), [75.0, -30.0], 600)
    np.testing.assert_allclose(result.best, 1, atol=1e-3)
    assert result("converged")[-1]


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "name",
    ["Bennett5", "Eckerle4", "Kirby2", "MGH09", "Misra1d", "Roszman1", "Thurber"],
)
def test_nists_certified_values(name, data_folders):
    fits = curves.nist(name, data_folders(datasets.NIST[name]))
    fit = functools.partial(run, curvopt.quasi_newton())
    found, converged = solve_all(fit, fits.loss, fits.starts, 4000, fits.data)
    assert fits.errors(found).max() < 1e-6
    assert converged.all()


@pytest.mark.parametrize(("x64", "first_time"), [(False, 2020), (True, 2_460_000)])
def test_a_line_over_dates_is_followed_down_its_valley(fit, x64, first_time):
    elapsed = np.linspace(0, 2, 50)
    observed = 3 + 2.5 * elapsed + np.random.default_rng(0).normal(0, 0.1, (12, 50))

    def loss(p, observed):
        return jnp.sum((p[0] + p[1] * (first_time + elapsed) - observed) ** 2)

    with jax.enable_x64(x64):
        starts = [[1.0, 1.0], [0.0, 0.0]] * 6
        found, converged = solve_all(fit, loss, starts, 150, observed)
    slopes = np.polyfit(elapsed, observed.T, 1)[0]
    np.testing.assert_allclose(np.asarray(found)[:, 1], slopes, rtol=1e-2)
    assert converged.all()


def test_a_narrow_peak_far_from_zero(fit):
    places = np.float32(1e5 + np.linspace(-5, 5, 101))

    def curve(p):
        return p[0] * jnp.exp(-(((places - p[1]) / p[2]) ** 2) / 2)

    observed = curve(np.float32([5, 1e5, 1])) + np.sin(np.arange(101) ** 2) / 30
    result = fit(
        lambda p: jnp.sum((curve(p) - observed) ** 2), [4, 1e5 + 0.3, 1.2], 120
    )
    np.testing.assert_allclose(result.best, [5, 1e5, 1], atol=0.05)


def test_params_of_one_kind_keep_one_scale():
    size = 400

    def membrane(u):
        return size**2 * jnp.sum(jnp.diff(jnp.pad(u, 1)) ** 2) / 2 - jnp.sum(u)

    result = run(curvopt.quasi_newton(model="limited"), membrane, np.zeros(size), 300)
    places = np.arange(1, size + 1)
    exact = places * (size + 1 - places) / 2 / size**2
    np.testing.assert_allclose(result.best, exact, atol=1e-4)
    assert result("converged")[-1]

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import curvopt
from tests.helpers import train
from tests.optimizers.quasi_newton.loops import first, run


def within(bounds, model, loss, start, calls=150):
    result = run(curvopt.quasi_newton(bounds=bounds, model=model), loss, start, calls)
    assert result("converged")[-1]
    return result


def test_it_leaves_one_bound_for_the_other(model):
    result = within((1, 2), model, lambda x: x @ x, [2.0, 2.0])
    np.testing.assert_array_equal(result.best, [1, 1])


def test_a_steep_valley_into_a_corner(model):
    def loss(p):
        return (1 - p[0]) ** 2 + (100 * (p[1] - p[0] ** 2)) ** 2

    result = within((None, 0.75), model, loss, [0.0, 0.0], 300)
    assert result.best[0] == result.path.max() == 0.75
    assert result.best[1] == pytest.approx(0.5625, rel=1e-5)


def test_equal_bounds_fix_a_param(model):
    def loss(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    bounds = np.array([-np.inf, -np.inf, 2]), np.array([np.inf, np.inf, 2])
    result = within(bounds, model, loss, [2.0, 2.0, 2.0])
    np.testing.assert_allclose(result.best, [1.188614, 1.413597, 2], rtol=1e-5)
    assert (result.path[:, 2] == 2).all()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("size", [6, 40])
def test_bounded_linear_fits_match_an_exact_solver(model, size):
    rng, count = np.random.default_rng(size), 20
    matrices = rng.standard_normal((count, 3 * size, size)) + 0.5
    observed = np.einsum("kij,kj->ki", matrices, rng.standard_normal((count, size)))
    units = 10 ** rng.uniform(-9, 9, (count, size))
    lower, upper = -0.3 * units, np.where(np.arange(size) % 2, np.inf, 0.7) * units

    def solve(a, b, unit, lower, upper):
        tx = curvopt.quasi_newton(bounds=(lower, upper), model=model)
        return run(tx, lambda x: jnp.sum((a @ (x / unit) - b) ** 2), 0 * unit, 200)

    results = jax.jit(jax.vmap(solve))(matrices, observed, units, lower, upper)
    assert results("converged")[:, -1].all()
    assert ((results.path >= lower[:, None]) & (results.path <= upper[:, None])).all()
    for i, found in enumerate(np.asarray(results.bests[:, -1])):
        box = lower[i] / units[i], upper[i] / units[i]
        exact = optimize.lsq_linear(matrices[i], observed[i], box, "bvls", tol=1e-14)
        np.testing.assert_allclose(found / units[i], exact.x, atol=1e-7)
        active = 1 * (found == upper[i]) - (found == lower[i])
        np.testing.assert_array_equal(active, exact.active_mask)
        close = np.abs(results.bests[i] / units[i] - exact.x).max(1) < 1e-3
        assert first(close) < 20 + size


def test_a_start_outside_is_moved_in_though_its_loss_is_nan(model):
    result = within((0.1, 5), model, lambda x: jnp.sum(x - jnp.log(x)), [-3.0, 9.0])
    assert ((result.path[1:] >= 0.1) & (result.path[1:] <= 5)).all()
    np.testing.assert_allclose(result.best, 1, rtol=1e-4)


def test_a_likelihood_that_is_infinite_on_its_bound(model):
    sample = np.random.default_rng(0).gamma(30, 100, 1000)

    def loss(p):
        return -jnp.sum(jax.scipy.stats.gamma.logpdf(sample, p[0], scale=1 / p[1]))

    shape, _, scale = stats.gamma.fit(sample, floc=0)
    result = within((0, None), model, loss, [1.0, 1.0])
    np.testing.assert_allclose(result.best, [shape, 1 / scale], rtol=1e-3)


def test_bounds_are_a_prefix_of_any_tree():
    params = {
        "a": [jnp.zeros(2), jnp.zeros((), jnp.bfloat16)],
        "b": jnp.full((2, 2), 3.0),
    }
    bounds = {"b": np.array([1.5, -np.inf])}, {"a": 0.25, "b": None}
    _, state = train(curvopt.quasi_newton(bounds=bounds), params, 30)
    best = curvopt.best_params(state)
    chex.assert_trees_all_equal(
        best["a"], jax.tree.map(lambda x: x + 0.25, params["a"])
    )
    np.testing.assert_allclose(best["b"], [[1.5, 1]] * 2, rtol=1e-2)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((np.array([0, 3, 0]), 2), r"params\[1\], 3.0 and 2.*cross"),
        ((np.nan, None), "hold a NaN"),
        ((np.inf, None), "no finite value"),
        ([(0, 1)] * 4, "4 pairs, for 3 variables"),
        ((np.zeros(4), None), r"bounds\[0\]"),
    ],
)
def test_bad_bounds(bounds, message):
    with pytest.raises((ValueError, TypeError), match=message):
        curvopt.quasi_newton(bounds=bounds).init(jnp.ones(3))

"""Runs the code of minimize's pages, and checks each answer against another source."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import optimize

from tests.pages import read, sections

pytestmark = pytest.mark.slow
RECIPES = sections("docs/minimize.md", "docs/minimize-recipes.md", "docs/solvers.md")


def run(*titles):
    scope = {}
    for title in "A first fit", *titles:
        exec(RECIPES[title], scope)
    assert scope["result"].success.all()
    return scope


def by_scipy(scope):
    def curve(t, background, height, lifetime):
        return height * np.exp(-t / lifetime) + background

    times, counts = (np.asarray(scope[name], float) for name in ("times", "counts"))
    return optimize.curve_fit(curve, times, counts, [1e4, 1e6, 1e-6], 1e3, True)


def test_the_first_fit_and_its_errors():
    scope = run()
    best, covariance = by_scipy(scope)
    found = scope["result"].params, scope["result"].standard_errors
    np.testing.assert_allclose(ravel_pytree(found[0])[0], best, rtol=1e-4)
    np.testing.assert_allclose(
        ravel_pytree(found[1])[0], np.diag(covariance) ** 0.5, 1e-2
    )


def test_the_influence_of_the_data_gives_the_same_error():
    scope = run("Derivatives of a solution")
    error = 1e3 * np.linalg.norm(np.asarray(scope["influence"], float))
    assert error == pytest.approx(by_scipy(scope)[1][2, 2] ** 0.5, rel=1e-2)


def test_a_thousand_fits():
    scope = run("A thousand fits at once")
    expected = scope["gains"] * by_scipy(scope)[0][1]
    np.testing.assert_allclose(scope["result"].params["height"], expected, rtol=1e-4)


def test_numpyro():
    pytest.importorskip("numpyro")
    scope = run("A NumPyro MAP fit")
    x, y = np.asarray(scope["data"], float)

    def loss(p):
        likelihood = np.sum((y - p[0] * x) ** 2) / p[1] ** 2 / 2 + len(x) * np.log(p[1])
        return likelihood + np.sum((p / [100, 10]) ** 2) / 2

    expected = optimize.minimize(loss, [25, 2]).x
    np.testing.assert_allclose(ravel_pytree(scope["mode"])[0], expected, rtol=1e-3)


def test_a_gaussian_process():
    scope = run("A Gaussian process")
    found, unravel = ravel_pytree(scope["result"].params)
    with jax.enable_x64():
        data = [np.asarray(scope[name], float) for name in "xy"]
        names = sorted(unravel(found))
        loss = jax.jit(
            lambda p: scope["negative_log_evidence"](
                dict(zip(names, p, strict=True)), *data
            )
        )
        expected = optimize.minimize(loss, [3, 100, 1], method="Nelder-Mead").x
    np.testing.assert_allclose(found, expected, rtol=1e-2)


def test_diffrax():
    pytest.importorskip("diffrax")
    scope = run("A diffrax fit whose trials can fail")
    assert scope["result"].params == pytest.approx(
        {"rate": 0.9, "initial": 1}, rel=1e-3
    )
    values = []

    def recorded(p):
        jax.debug.callback(values.append, value := scope["ode_misfit"](p))
        return value

    scope["curvopt"].minimize(recorded, {"rate": 0.5, "initial": 0.5})
    assert not np.isfinite(values).all()


def test_scipys_bounds():
    scope = run("From SciPy or jaxopt")
    expected = optimize.minimize(optimize.rosen, np.zeros(3), bounds=scope["pairs"]).x
    np.testing.assert_allclose(scope["result"].params, expected, rtol=1e-3)


def test_no_recipe_goes_untested():
    source = read("tests/solvers/test_recipes.py")
    assert [t for t, code in RECIPES.items() if code and f'"{t}"' not in source] == []

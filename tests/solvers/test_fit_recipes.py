"""Runs the code of docs/least-squares.md, and checks each answer."""

import jax
import numpy as np
import pytest
from scipy import optimize

from tests.pages import sections

pytestmark = pytest.mark.slow
RECIPES = {k: code for k, code in sections("docs/least-squares.md").items() if code}


def test_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, outliers, network = RECIPES.values()
    exec(first, scope := {})

    def curve(t, floor, height, lifetime):
        return height * np.exp(-t / lifetime) + floor

    data = scope["times"], scope["counts"], [1e4, 1e6, 1e-6], scope["sigma"]
    best, covariance = optimize.curve_fit(curve, *data)
    errors = np.diag(covariance) ** 0.5
    np.testing.assert_allclose(jax.tree.leaves(scope["result"].params), best, 1e-4)
    np.testing.assert_allclose(scope["result"].covariance, covariance, 1e-3)
    # At time 0 the curve is the floor plus the height.
    assert scope["band"][0] == pytest.approx(covariance[:2, :2].sum() ** 0.5, 1e-3)
    assert (tmp_path / "fit.png").exists()

    exec(outliers, scope)
    assert scope["result"].success
    assert (np.abs(jax.tree.leaves(scope["result"].params) - best) < 3 * errors).all()

    exec(network, scope)
    grid = np.linspace(-1, 1, 33)
    found = jax.vmap(scope["u"], (None, 0))(scope["result"].params, grid)
    np.testing.assert_allclose(found, np.sin(np.pi * grid), atol=1e-3)

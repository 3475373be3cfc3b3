"""It stops, and says `converged` only at a stationary point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.optimizers.quasi_newton.loops import TARGET, first, ravine

RNG = np.random.default_rng(0)
FEATURES = RNG.standard_normal((400, 5))
SIGNS = np.sign(FEATURES @ np.arange(5) + 3 * RNG.standard_normal(400))


def wrong_sign(x):
    return 2 * jax.lax.stop_gradient(x @ x) - x @ x


@pytest.mark.parametrize(
    "loss",
    [
        wrong_sign,
        lambda x: jnp.where(x[0] > 0.5, x @ x, jnp.nan),
        lambda x: -jnp.sum(jnp.exp(x)),
        lambda x: jnp.sum(x),
    ],
    ids=["wrong-sign", "wall", "overflow", "linear"],
)
def test_to_give_up_is_not_to_converge(fit, loss):
    result = fit(loss, [1.0, 2.0], 600)
    assert result("stopped")[-1]
    assert not result("converged").any()
    assert loss(result.best) <= loss(jnp.array([1.0, 2.0]))


def test_a_hinge_loss_on_mini_batches_never_converges(fit):
    def loss(w, call):
        rows = jax.random.choice(jax.random.key(call), len(SIGNS), (8,))
        return jnp.mean(jax.nn.relu(1 - (SIGNS * jnp.dot(FEATURES, w))[rows]))

    assert not fit(loss, np.zeros(5), 2000)("converged").any()


def test_it_stays_where_the_loss_is_defined(fit):
    result = fit(lambda x: jnp.sum(100 * x - jnp.log(x)), [0.5, 2.0], 150)
    np.testing.assert_allclose(result.best, 0.01, rtol=1e-4)
    assert result("converged")[-1]


def test_it_stops_though_the_order_of_summation_varies(fit):
    def loss(w, call):
        order = jax.random.permutation(jax.random.key(call), len(SIGNS))
        margins = jnp.asarray(SIGNS[:, None] * FEATURES)[order] @ w
        return jnp.mean(jax.nn.softplus(-margins))

    result = fit(loss, np.zeros(5), 400)
    stop = first(result("converged"))
    assert stop < 60
    assert result("converged")[stop:].all()
    assert result("surprises")[-1] == 0
    assert np.abs(jax.grad(loss)(result.best, 0)).max() < 1e-6


def test_a_minimum_without_curvature_at_zero(fit):
    result = fit(lambda x: jnp.sum(x**4), [1.0, -2.0], 400)
    assert result("converged")[-1]
    assert np.abs(result.best).max() < 1e-6


def test_a_loss_that_rounds_to_zero_before_its_minimum(fit):
    losses = [
        lambda x: jnp.log(jnp.cosh(x)),
        lambda x: 1 - jnp.cos(x),
        lambda x: jnp.exp(x) - x - 1,
    ]

    def solve(case):
        return fit(lambda x: jax.lax.switch(case, losses, x).sum(), [1.3, 0.7], 80)

    results = jax.vmap(solve)(jnp.arange(3))
    assert results("converged")[:, -1].all()
    assert np.abs(results.bests[:, -1]).max() < 1e-6


def test_after_it_stops_the_params_are_the_best_point(fit):
    result = fit(lambda x: ravine(x), np.zeros(12), 200)
    np.testing.assert_array_equal(result.params, result.best)
    np.testing.assert_allclose(result.params, TARGET, rtol=1e-5)

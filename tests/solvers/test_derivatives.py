"""Derivatives of a solution, and its covariance, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvopt

pytestmark = pytest.mark.usefixtures("x64")
RNG = np.random.default_rng(0)
FEATURES, OBSERVED = RNG.standard_normal((20, 3)), RNG.standard_normal(20)


def ridge(w, penalty):
    return jnp.sum((FEATURES @ w - OBSERVED) ** 2) / 2 + penalty * w @ w / 2


def exact(penalty):
    hessian = FEATURES.T @ FEATURES + penalty * jnp.eye(3)
    return jnp.linalg.solve(hessian, FEATURES.T @ OBSERVED)


def test_by_args_even_from_a_start_at_the_solution():
    def solution(penalty, start):
        return curvopt.minimize(ridge, start, args=(penalty,)).params

    jacobian = jax.jit(jax.jacrev(solution))
    for start in jnp.zeros(3), exact(2.0):
        np.testing.assert_allclose(jacobian(2.0, start), jax.jacfwd(exact)(2.0), 1e-8)


def test_by_a_closed_over_value_twice():
    def lowest(penalty):
        return curvopt.minimize(lambda w: ridge(w, penalty), jnp.zeros(3)).value

    expected = jax.hessian(lambda penalty: ridge(exact(penalty), penalty))(2.0)
    assert jax.hessian(lowest)(2.0) == pytest.approx(float(expected), rel=1e-7)


def test_an_active_bound_holds_its_param_and_moves_the_rest():
    def solution(knobs):
        def loss(p):
            return (p[0] - knobs[0]) ** 2 + (p[1] - knobs[0] * p[0]) ** 2

        upper = jnp.array([knobs[1], jnp.inf])
        return curvopt.minimize(loss, jnp.zeros(2), bounds=(None, upper)).params

    # With a target t above the bound u, the solution is (u, t u).
    found = jax.jit(jax.jacrev(solution))(jnp.array([3.0, 2.0]))
    np.testing.assert_allclose(found, [[0, 1], [2, 3]], atol=1e-9)


def test_many_params_need_no_matrix():
    weights = np.geomspace(1, 100, 1500)

    def total(shift):
        def loss(x):
            return jnp.sum(weights * jnp.exp(x) - shift * x)

        return curvopt.minimize(loss, jnp.zeros(1500)).params.sum()

    assert jax.jit(jax.grad(total))(4.0) == pytest.approx(1500 / 4, rel=1e-7)


def test_covariance_in_any_units_with_fixed_and_undetermined_params():
    units = np.array([1e-9, 1, 1e9])

    def loss(p):
        return ridge(p["w"] / units, p["penalty"]) + (p["y"] + 1) ** 2 + 0 * p["z"]

    start = {"penalty": 2.0, "w": jnp.zeros(3), "y": 1.0, "z": 1.0}
    result = curvopt.minimize(
        loss, start, fixed={"penalty": True}, bounds=({"y": 0}, None), covariance=True
    )
    expected = np.linalg.inv(FEATURES.T @ FEATURES + 2 * np.eye(3)) * np.outer(
        units, units
    )
    np.testing.assert_allclose(result.covariance[1:4, 1:4], expected, rtol=1e-8)
    errors = result.standard_errors
    np.testing.assert_allclose(errors["w"], np.sqrt(np.diag(expected)), rtol=1e-8)
    assert (errors["penalty"], errors["y"], errors["z"]) == (0, 0, np.inf)


def test_a_valley_too_shallow_for_the_hessian_in_float32():
    years = np.arange(2016.0, 2021)

    def line(slope):
        def loss(p):
            return jnp.sum((p[0] + p[1] * years - slope * (years - 2016)) ** 2) / 2

        result = curvopt.minimize(loss, jnp.zeros(2), covariance=True)
        return result.params[1], result.standard_errors[1]

    with jax.enable_x64(False):
        derivative, error = jax.grad(line, has_aux=True)(2.0)
    assert (derivative, error) == pytest.approx((1, 10**-0.5), rel=1e-2)


def test_many_params_in_any_units_from_a_start_at_the_solution():
    units = np.geomspace(1e-9, 1e9, 1500)

    def mean(target):
        result = curvopt.minimize(
            lambda x: jnp.sum((x / units - target) ** 2), 0 * units
        )
        return jnp.mean(result.params / units)

    assert jax.grad(mean)(0.0) == pytest.approx(1, rel=1e-6)


def test_infinite_curvature_on_an_active_bound():
    def solution(target):
        def loss(x):
            return (x[0] - target) ** 2 + x[1] ** 1.5 + x[1]

        return curvopt.minimize(loss, jnp.ones(2), bounds=(0, None)).params

    np.testing.assert_allclose(jax.jacfwd(solution)(2.0), [1, 0])

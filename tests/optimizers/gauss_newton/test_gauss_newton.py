"""`gauss_newton` in a user's own loop, and its steps against the equations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import curvopt
from curvopt.optimizers.gauss_newton.solvers import model_for

pytestmark = pytest.mark.usefixtures("x64")
close = np.testing.assert_allclose
RNG = np.random.default_rng(0)
MATRIX, START = RNG.normal(size=(9, 4)), np.array([3.0, -2, 4, 1])
SOLVERS = [
    "qr",
    *(pytest.param(s, marks=pytest.mark.slow) for s in ("cholesky", "kernel", "cg")),
]


def damped_inverse(jacobian, scales, damping=1e-3):
    return np.linalg.solve(
        jacobian.T @ jacobian + damping * np.diag(scales**2), jacobian.T
    )


def run(tx, params, state, steps, **call):
    for _ in range(steps):
        updates, state = tx.update(None, state, params, **call)
        params = optax.apply_updates(params, updates)
    return params, state


def report(state, key):
    return curvopt.diagnostics(state)[f"gauss_newton/{key}"]


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_first_step_is_marquardts(solver):
    # With columns of one length, every solver has the same scales.
    matrix = MATRIX / np.linalg.norm(MATRIX, axis=0)
    target, tx = matrix @ (START + 0.5) + 0.1, curvopt.gauss_newton(solver=solver)
    found, _ = run(
        tx, START, tx.init(START), 1, residual_fn=lambda p: matrix @ p - target
    )
    step = -damped_inverse(matrix, np.ones(4)) @ (matrix @ START - target)
    # A sketch only estimates the lengths, on which a damping of 1e-3 acts.
    close(found - START, step, 2e-3 if solver == "cg" else 1e-10)


def test_a_poor_step_gains_half_the_geodesic_acceleration():
    def valley(p):
        return jnp.array([1 - p[0], 10 * (p[1] - p[0] ** 2)])

    x, tx = np.array([0.6, 0.36]), curvopt.gauss_newton()
    jacobian = np.array([[-1, 0], [-20 * x[0], 10]])
    inverse = damped_inverse(jacobian, np.linalg.norm(jacobian, axis=0))
    velocity = -inverse @ valley(x)
    acceleration = -inverse @ np.array([0, -20 * velocity[0] ** 2])
    found, state = run(tx, x, tx.init(x), 1, residual_fn=valley, max_evaluations=2)
    close(found, x + velocity + acceleration / 2, 1e-10)
    assert report(state, "evaluations") == 2


def test_the_path_does_not_depend_on_units():
    def residuals(p, units, unit):
        return unit * (jnp.tanh(MATRIX @ (p / units) / 4) - 0.3)

    tx, units = curvopt.gauss_newton(), np.array([1e-9, 1, 1e7, 3])
    paths = [
        run(tx, START * u, tx.init(START), 4, residual_fn=residuals, args=(u, unit))[0]
        / u
        for u, unit in ((np.ones(4), 1.0), (units, 1e-11))
    ]
    close(*paths, 1e-8)


def test_it_stays_stopped_until_the_objective_changes():
    def residuals(p, target):
        return jnp.sinh(MATRIX @ p / 4) - target

    tx, call = curvopt.gauss_newton(), {"residual_fn": residuals}
    params, state = run(tx, START, tx.init(START), 60, args=(0.3,), **call)
    assert report(state, "converged")
    later, idle = run(tx, params, state, 3, args=(0.3 + 1e-16,), **call)
    np.testing.assert_array_equal(later, params)
    assert report(idle, "evaluations") == report(state, "evaluations")
    assert not report(run(tx, params, state, 1, args=(0.4,), **call)[1], "stopped")
    moved, state = run(tx, params, state, 60, args=(0.4,), **call)
    assert report(state, "converged")
    close(jax.grad(lambda p: jnp.sum(residuals(p, 0.4) ** 2))(moved), 0, atol=1e-8)


def test_a_start_outside_the_bounds_is_moved_in_and_no_update_leaves_them():
    tx, params = curvopt.gauss_newton(bounds=(-0.1, 0.3)), START
    state, target = tx.init(params), MATRIX @ np.array([1, 0.1, -1, 0.2])
    for _ in range(12):
        params, state = run(
            tx, params, state, 1, residual_fn=lambda p: MATRIX @ p - target
        )
        assert -0.1 <= params.min() <= params.max() <= 0.3
    assert report(state, "converged")
    assert (params[0], params[2]) == (0.3, -0.1)


def test_it_names_what_it_needs():
    tx = curvopt.gauss_newton()
    with pytest.raises(TypeError, match="needs `residual_fn`"):
        tx.update(START, tx.init(START), START, value=1.0)


@pytest.mark.parametrize(
    ("residuals", "params", "name"),
    [
        (10**7, 5, "Triangular"),
        (1024, 921, "Normal"),
        (2000, 50_000, "Kernel"),
        (8000, 50_000, "MatrixFree"),
        (10**7, 300, "MatrixFree"),
    ],
)
def test_the_solver_follows_the_shape(residuals, params, name):
    assert model_for("auto", residuals, params).__name__ == name

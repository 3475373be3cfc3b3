"""What users rely on in a plain Optax loop."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import curvopt
from curvopt.bench.problems.functions import rosenbrock_function as rosenbrock
from tests.optimizers.quasi_newton.loops import ROTATION, TARGET, first, ravine, run


@pytest.mark.parametrize(("x64", "error"), [(True, 1e-10), (False, 1e-4)])
def test_it_converges_and_then_stays_there(fit, x64, error):
    with jax.enable_x64(x64):
        result = fit(lambda x: rosenbrock(x) + 3, [-1.2, 1.0], 5000)
    path, bests = np.asarray(result.path), np.asarray(result.bests)
    assert first(np.abs(bests - 1).max(1) < error) < 80
    rest = first(result("converged"))
    assert rest < 130
    assert result("converged")[rest:].all()
    assert (path[rest + 2 :] == bests[rest]).all()
    assert result("surprises")[-1] == 0


@pytest.mark.usefixtures("x64")
def test_the_best_point_never_gets_worse(fit):
    result = fit(lambda x: rosenbrock(x), [-1.2, 1.0], 60)
    assert result("rejections")[-1] > 0
    assert np.diff(rosenbrock(result.bests.T)).max() <= 0
    assert np.diff(rosenbrock(result.path.T)).max() > 0


def test_the_losss_scale_and_offset_do_not_matter(fit):
    def solve(scale, offset):
        return fit(lambda x: scale * ravine(x) + offset, np.zeros(12), 150).best

    scales, offsets = np.float32([[1e-25, 0], [1e25, 0], [1, 1e9], [1e-6, -1e3]]).T
    chex.assert_trees_all_close(
        jax.vmap(solve)(scales, offsets) / TARGET, np.ones((4, 12)), rtol=1e-4
    )


@pytest.mark.usefixtures("x64")
def test_params_may_differ_widely_in_size(fit):
    sizes = np.array([1e-6, 1, 1e5])
    result = fit(lambda x: jnp.sum((x / sizes - 1) ** 2), np.zeros(3), 200)
    chex.assert_trees_all_close(result.best, sizes, rtol=1e-8)
    assert result("converged")[-1]
    assert result("surprises")[-1] == 0


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_it_backs_off_from_a_wall(fit, bad):
    def loss(x):
        return jnp.sum(1e4 * x - jnp.sqrt(x)) * jnp.where((x > 0).all(), 1, bad)

    result = fit(loss, [1e-3, 2e-3], 400)
    assert np.min(result.path) < 0
    chex.assert_trees_all_close(result.best, np.full(2, 2.5e-9), rtol=1e-2)


def test_a_bad_start_is_never_called_converged(fit):
    result = fit(lambda x: jnp.sum(jnp.sqrt(x)), [-1.0], 50)
    assert (result.path == -1).all()
    assert not result("converged").any()
    assert result("rejections")[-1] == 50


def test_it_leaves_a_concave_region(fit):
    result = fit(lambda x: jnp.sum(x**4 / 4 - 50 * x**2), [1e-3, -1e-2], 100)
    chex.assert_trees_all_close(jnp.abs(result.best), np.full(2, 10), rtol=1e-4)


@pytest.mark.usefixtures("x64")
def test_kinks(fit):
    def loss(x):
        turned = ROTATION @ (x - TARGET)
        return jnp.sum(jnp.abs(turned) + 3 * jax.nn.relu(turned))

    result = fit(loss, np.zeros(12), 1500)
    assert loss(result.best) < 1e-4


def test_a_tolerance_stops_it_early(model):
    tx = curvopt.quasi_newton(tolerance=0.1, model=model)
    result = run(tx, lambda x: ravine(x), np.zeros(12), 80)
    assert first(result("converged")) == first(result("grad_norm") <= 0.1)
    norm = np.linalg.norm(jax.grad(ravine)(result.best))
    assert result("grad_norm")[-1] == pytest.approx(norm, rel=1e-2)
    assert norm > 1e-3


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("told", [True, False], ids=["told", "untold"])
def test_it_carries_on_when_the_objective_changes(fit, told):
    def solve(change, offset):
        def loss(x, call):
            return jnp.where(call < change, ravine(x), ravine(x, -TARGET) + offset)

        return fit(loss, np.zeros(12), 450, announce=lambda n: told & (n == change))

    # Early, while converging and at rest; to a higher loss, and to a lower one.
    changes, offsets = np.meshgrid([5, 15, 25, 30, 35, 300], [0, -1e6])
    results = jax.vmap(solve)(changes.ravel(), offsets.ravel())
    for i, change in enumerate(changes.ravel()):
        result = jax.tree.map(lambda rows, i=i: rows[i], results)
        close = np.abs(result.bests + TARGET).max(1) < 1e-6
        assert first(close) - change < 70
        assert result("converged")[-1]
        assert not result("surprises")[: change + 450 * told].any()
    # At the minimum, only a change of the objective can explain a new gradient.
    after_convergence = results("surprises")[changes.ravel() == 300]
    assert (after_convergence[:, 300] == (not told)).all()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("change", [5, 15, 25])
def test_an_untold_rise_of_the_loss_is_noticed_within_eight_calls(fit, change):
    def loss(x, call):
        return ravine(x) + 1e6 * (call >= change)

    assert 0 <= first(fit(loss, np.zeros(12), 40)("surprises")) - change < 8


@pytest.mark.usefixtures("x64")
def test_a_change_after_convergence_keeps_the_curvature(fit):
    def loss(x, call):
        return ravine(x, jnp.where(call < 300, TARGET, 1.1 * TARGET))

    result = fit(loss, 0.9 * TARGET, 400, announce=lambda call: call == 300)
    assert result("converged")[299]
    fresh, again = (
        first(np.abs(result.bests - goal).max(1) < 1e-4)
        for goal in (TARGET, 1.1 * TARGET)
    )
    assert again - 300 < 0.6 * fresh


def test_a_flag_on_every_call_still_descends(fit):
    result = fit(lambda x: ravine(x), np.zeros(12), 200, announce=lambda call: True)
    assert ravine(result.best) < ravine(np.zeros(12)) / 4


@pytest.mark.parametrize("calls", [8, 200], ids=["running", "converged"])
def test_it_starts_from_wherever_the_user_moves_the_params(fit, calls):
    def loss(x):
        return jnp.sum((x**2 - 1) ** 2)

    before = fit(loss, [0.8, 1.3], calls)
    after = fit(loss, [-1.2, -0.9], 60, state=before.state)
    chex.assert_trees_all_equal(after.bests[0], np.float32([-1.2, -0.9]))
    chex.assert_trees_all_close(after.best, -np.ones(2), atol=1e-5)


def test_mini_batches_stay_finite_and_show(fit):
    noise = jnp.asarray(np.random.default_rng(0).standard_normal((1000, 12)))
    result = fit(
        lambda x, call: ravine(x, TARGET + noise[call] / 10), np.zeros(12), 1000
    )
    assert np.isfinite(result.path).all()
    assert not result("converged").any()
    assert result("surprises")[200] > 0
    assert result("surprises")[-1] > 10


def test_thousands_of_fits_at_once(fit):
    rates = np.linspace(0.2, 3, 1500, dtype=np.float32)
    times = np.linspace(0, 2, 10, dtype=np.float32)

    def solve(rate):
        def loss(x):
            return jnp.sum(
                (x[0] * jnp.exp(-x[1] * times) - 2 * jnp.exp(-rate * times)) ** 2
            )

        result = fit(loss, np.ones(2), 100)
        return result.best, result.reports["quasi_newton/converged"][-1]

    found, converged = jax.jit(jax.vmap(solve))(rates)
    chex.assert_trees_all_close(found[:, 1], rates, rtol=1e-4)
    assert converged.all()


def test_half_precision_params_come_back_from_far_trials(fit):
    result = fit(lambda x: -jnp.sum(x.astype(float)), np.zeros(2, np.float16), 100)
    assert np.isfinite(result.path).all()
    assert result.best.min() > 1000

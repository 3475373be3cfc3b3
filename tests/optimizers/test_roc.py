"""ROC on cases worked out on paper, and its identities."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import curvopt
from tests.helpers import feed, flat, random_tree, train

pytestmark = pytest.mark.usefixtures("x64")


def test_two_steps_on_x_squared():
    # v₁ = 0.5 · 0.1 · 2, so θ₁ = 0.9. R = 0.1² / 0.2², so v₂ = 0.09 + 0.5 · 0.25 · 1.8.
    params, _ = train(curvopt.roc(0.5, eps=0), jnp.array(1.0), 2, lambda x: 2 * x)
    assert params == pytest.approx(0.9 - 0.315, abs=1e-15)


def test_norms_span_the_whole_tree():
    # ‖Δθ‖² = 3² + 4² and ‖Δg‖² = 1² + 3².
    pairs = [([0.0, 0.0], [1.0, 1.0]), ([3.0, 4.0], [2.0, 4.0])]
    updates, _ = feed(curvopt.scale_by_roc(eps=0), pairs)
    chex.assert_trees_all_close(updates, [[0.1, 0.1], [5.0, 10.0]])


def test_the_rate_sits_inside_the_momentum():
    tx = curvopt.roc(lambda step: jnp.where(step == 0, 1.0, 0.0), 0.5, 1, 1)
    updates, _ = feed(tx, [(0.0, 1.0)] * 3)
    chex.assert_trees_all_close(updates, [-1.0, -0.5, -0.25])


def test_weight_decay_skips_momentum_scale_and_masked_leaves():
    tx = curvopt.roc(0.5, weight_decay=0.1, mask={"w": True, "b": False})
    updates, _ = feed(tx, [({"w": 2.0, "b": 2.0}, {"w": 0.0, "b": 0.0})] * 3)
    chex.assert_trees_all_close(updates, [{"w": -0.1, "b": 0.0}] * 3)


@pytest.mark.parametrize("nesterov", [False, True])
def test_equal_bounds_give_momentum_sgd(nesterov):
    params = random_tree({"w": (3, 2), "b": (2,)})
    ours, _ = train(curvopt.roc(0.05, 0.8, 2, 2, nesterov=nesterov), params, 30)
    theirs, _ = train(optax.sgd(0.1, 0.8, nesterov), params, 30)
    chex.assert_trees_all_close(ours, theirs, rtol=1e-12)


@pytest.mark.parametrize("c", [0.01, 0.5, 3.0, 50.0])
def test_radius_is_the_inverse_squared_curvature(c):
    _, (state, *_) = train(curvopt.roc(eps=0), random_tree((4,)), 4, lambda x: c * x)
    assert state.radius == pytest.approx(1 / c**2, rel=1e-9)
    assert state.step_scale == pytest.approx(np.clip(1 / c**2, 0.1, 10), rel=1e-9)


def test_large_and_small_leaves_count_alike():
    pairs = [
        tuple(random_tree([[(3,), (70, 70), (2, 2)]] * 2, seed)) for seed in (0, 1)
    ]
    step, turn = (flat(new) - flat(old) for old, new in zip(*pairs, strict=True))
    _, state = feed(curvopt.scale_by_roc(eps=0), pairs)
    assert state.radius == pytest.approx(step @ step / (turn @ turn), rel=1e-12)


def test_element_steps_are_newtons_on_a_separable_quadratic():
    curvatures = jnp.geomspace(0.1, 10, 9)
    tx = curvopt.roc(1.0, 0.0, eps=0, granularity="element")
    params, _ = train(tx, jnp.ones(9), 2, lambda x: curvatures * x)
    chex.assert_trees_all_close(params, jnp.zeros(9), atol=1e-12)


def test_the_first_step_takes_the_floor_wherever_params_are():
    tx = curvopt.scale_by_roc()
    updates, _ = tx.update(1.0, tx.init(0.0), 100.0)
    assert updates == 0.1


@pytest.mark.parametrize(("moved_to", "scale"), [(0.0, 0.1), (1.0, 10.0)])
def test_an_unchanged_gradient_without_eps(moved_to, scale):
    updates, _ = feed(curvopt.scale_by_roc(eps=0), [(0.0, 1.0), (moved_to, 1.0)])
    assert updates[1] == scale


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"s_min": 2, "s_max": 1}, ValueError, "`s_max` must be at least `s_min`"),
        ({"s_min": -1}, ValueError, "`s_min` must be finite and not negative"),
        ({"s_max": np.nan}, ValueError, "`s_max`"),
        ({"momentum": 1.0}, ValueError, r"`momentum` must be in \[0, 1\)"),
        ({"momentum": -0.1}, ValueError, r"`momentum` must be in \[0, 1\)"),
        ({"momentum": None}, TypeError, "`momentum` must be a real scalar"),
        ({"momentum": lambda step: 0.9}, TypeError, "inject_hyperparams"),
        ({"granularity": "layer"}, ValueError, "`granularity` must be one of"),
        ({"history": "none"}, ValueError, "`history` must be one of"),
        (
            {"granularity": "element", "history": "sketch"},
            ValueError,
            "needs every coordinate",
        ),
        (
            {"granularity": "element", "axis_name": "x"},
            ValueError,
            "leave `axis_name` out",
        ),
        ({"nesterov": "yes"}, ValueError, "`nesterov` must be one of"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        curvopt.roc(**options)


@pytest.mark.parametrize("build", [curvopt.roc, curvopt.scale_by_roc])
def test_params_are_required(build):
    tx = build()
    with pytest.raises(ValueError, match=r"`params` is needed by ROC.*update\(grads"):
        tx.update(1.0, tx.init(1.0))

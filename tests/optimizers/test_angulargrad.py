"""AngularGrad on cases worked out on paper, and its identities."""

import math

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import curvopt
from tests.helpers import feed, random_tree

pytestmark = pytest.mark.usefixtures("x64")


def phi(xi):
    return math.tanh(xi) / 2 + 0.5


@pytest.mark.parametrize(
    ("variant", "grads", "coefficients"),
    [
        # The tangents are 3, then 1/2, then 2, which is no new minimum.
        ("tan", [3.0, 1.0, -3.0], [phi(3), phi(0.5), phi(0.5)]),
        ("cos", [3.0, 1.0, -3.0], [phi(0.1**0.5), phi(0.8**0.5), phi(0.8**0.5)]),
        # A right angle on the second step.
        ("tan", [2.0, -0.5], [phi(2), phi(2)]),
        ("cos", [2.0, -0.5], [phi(0.2**0.5), phi(0.2**0.5)]),
    ],
)
def test_coefficients(variant, grads, coefficients):
    # Without averaging, the update is φ with the gradient's sign.
    tx = curvopt.scale_by_angulargrad(0, 0, 0, variant=variant)
    updates, _ = feed(tx, [(0.0, g) for g in grads])
    expected = list(map(math.copysign, coefficients, grads))
    chex.assert_trees_all_close(updates, expected, rtol=1e-14)


def test_eps_is_added_before_bias_correction():
    # m = 0.5 and √v = 0.5, so the step is (0.5 / 0.5) · φ · 0.5 / (0.5 + 1).
    tx = curvopt.scale_by_angulargrad(0.5, 0.75, 1.0, variant="tan")
    assert tx.update(1.0, tx.init(0.0))[0] == pytest.approx(phi(1) / 3, rel=1e-14)


@pytest.mark.parametrize(("variant", "factor"), [("tan", 0.5), ("cos", phi(1))])
def test_after_a_zero_gradient_it_is_adamw_at_a_fixed_multiple(variant, factor):
    params = random_tree((5,))
    pairs = [(params, seed * random_tree((5,), seed)) for seed in range(6)]
    ours = curvopt.angulargrad(0.1, eps=0, variant=variant, weight_decay=0.2)
    theirs = optax.adamw(0.1 * factor, eps=1e-30, weight_decay=0.2 / factor)
    chex.assert_trees_all_close(
        feed(ours, pairs)[0], feed(theirs, pairs)[0], rtol=1e-10
    )


def test_huge_gradients_keep_their_full_step():
    pairs = [(jnp.float32(0), jnp.float32(1e30))] * 3
    updates, _ = feed(curvopt.scale_by_angulargrad(), pairs)
    assert updates[-1] == pytest.approx(phi(1), rel=1e-4)


def test_params_are_needed_only_for_decay():
    plain = curvopt.angulargrad(0.1, mask=True)
    injected = optax.inject_hyperparams(curvopt.angulargrad, "weight_decay")(0.1)
    for tx in (plain, injected):
        assert jax.jit(tx.update)(1.0, tx.init(jnp.array(0.0)))[0] < 0
    decaying = curvopt.angulargrad(0.1, weight_decay=0.1)
    with pytest.raises(ValueError, match="`params` is needed by weight decay"):
        decaying.update(1.0, decaying.init(0.0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b1": 1.5}, r"`b1` must be in \[0, 1\)"),
        ({"b2": 1}, r"`b2` must be in \[0, 1\)"),
        ({"variant": "sin"}, "`variant` must be one of 'cos', 'tan'; got 'sin'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        curvopt.angulargrad(0.1, **options)

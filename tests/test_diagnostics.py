import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import curvopt
from tests.helpers import bowl_grads, feed, flat, random_tree, stepper, train

pytestmark = pytest.mark.usefixtures("x64")


def report(tx, pairs):
    return {k: float(v) for k, v in curvopt.diagnostics(feed(tx, pairs)[1]).items()}


def test_roc_counts_its_steps_at_each_bound():
    # After the first step, R is 1, 100, 0.01 and 400.
    pairs = [(0.0, 0.0), (1.0, 1.0), (11.0, 2.0), (12.0, 12.0), (32.0, 13.0)]
    assert report(curvopt.roc(eps=0), pairs) == pytest.approx(
        {
            "roc/radius": 400,
            "roc/scale": 10,
            "roc/floor_fraction": 0.4,
            "roc/ceiling_fraction": 0.4,
        }
    )


@pytest.mark.parametrize(
    ("granularity", "expected"),
    # The curvatures are 1/4 and 20. The leaves' fractions span both steps.
    [("leaf", [8.00125, 5.05, 0.75, 0.25]), ("element", [2.025, 2.05, 0.5, 0])],
)
def test_finer_granularities_report_means(granularity, expected):
    pairs = [([0.0, 0.0], [0.0, 0.0]), ([1.0, 1.0], [0.25, 20.0])]
    found = report(curvopt.roc(eps=0, granularity=granularity), pairs)
    keys = "radius", "scale", "floor_fraction", "ceiling_fraction"
    assert [found[f"roc/{key}"] for key in keys] == pytest.approx(expected)


def test_angulargrad_pools_all_coordinates():
    grads = {"a": jnp.array([0.0, 1.0, 2.0]), "z": jnp.array(3 + 0.5j)}
    phi = np.tanh(flat(grads)) / 2 + 0.5
    assert report(
        curvopt.angulargrad(0.1, variant="tan"), [(grads, grads)]
    ) == pytest.approx(
        {
            "angulargrad/coefficient_mean": phi.mean(),
            "angulargrad/coefficient_std": phi.std(),
        }
    )


@pytest.mark.parametrize("rate", [0.3, 1e-6])
def test_curvature_matches_the_exact_hessian(rate):
    matrix = random_tree((6, 6))
    quartic = 1.0 * (rate < 1e-3)

    def loss(x):
        return x @ matrix @ x + quartic * jnp.sum(x**4)

    tx = optax.chain(curvopt.track_curvature(), optax.adam(rate))
    step = stepper(tx, jax.grad(loss))
    first = random_tree((6,), seed=1)
    second, state = step(first, tx.init(first))
    assert not flat(curvopt.diagnostics(state)).any()
    move, hessian = second - first, jax.hessian(loss)((first + second) / 2)
    a, b = (g / np.linalg.norm(g) for g in map(jax.grad(loss), (first, second)))
    chex.assert_trees_all_close(
        curvopt.diagnostics(step(second, state)[1]),
        {
            "curvature/along_path": move @ hessian @ move / (move @ move),
            "curvature/radius": move @ move / np.sum((hessian @ move) ** 2),
            "curvature/angle": 2 * np.arcsin(np.linalg.norm(a - b) / 2),
        },
        rtol=1e-7,
    )


@pytest.mark.parametrize(
    ("point", "grad", "expected"),
    [
        (0.0, 1.0, [0, 0, 0]),
        (2.0, 1.0, [0, np.inf, 0]),
        (0.0, -1.0, [0, 0, np.pi]),
        (2.0, 0.0, [-0.5, 4, 0]),
    ],
    ids=["nothing-moves", "flat", "reversed", "concave"],
)
def test_degenerate_steps(point, grad, expected):
    found = report(curvopt.track_curvature(), [(0.0, 1.0), (point, grad)])
    assert list(found.values()) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_tracking_changes_no_update(dtype):
    pairs = [tuple(random_tree([(5,), (5,)], seed, dtype)) for seed in range(4)]
    tracked = optax.chain(curvopt.track_curvature(), optax.adam(0.1))
    chex.assert_trees_all_equal(
        feed(tracked, pairs)[0], feed(optax.adam(0.1), pairs)[0], strict=True
    )


def test_noise_inflates_curvature():
    noise = iter(random_tree([(1000,)] * 5))
    tx = optax.chain(curvopt.track_curvature(), optax.sgd(0.01))
    step, x = stepper(tx, lambda x: x + next(noise)), jnp.zeros(1000)
    found = curvopt.diagnostics(step(*step(x, tx.init(x)))[1])
    # The true curvature is 1, but noise alone reads as 1 / rate, at a right angle.
    assert found["curvature/along_path"] == pytest.approx(100, rel=0.15)
    assert found["curvature/angle"] == pytest.approx(np.pi / 2, abs=0.15)


def test_found_under_jit_inside_wrappers():
    params = random_tree({"w": (3,)})
    inner = optax.masked(optax.inject_hyperparams(curvopt.roc)(), True)
    tx = optax.MultiSteps(
        optax.apply_if_finite(optax.chain(optax.identity(), inner), 1), 1
    )
    found = jax.jit(curvopt.diagnostics)(train(tx, params)[1])
    chex.assert_trees_all_close(
        found, curvopt.diagnostics(train(curvopt.roc(), params)[1])
    )
    chex.assert_rank(list(found.values()), 0)


def test_two_of_a_kind_stay_apart():
    params = random_tree({"w": (3,), "b": (2,)})
    groups = {
        "body": curvopt.roc(s_min=3, s_max=3),
        "head": curvopt.roc(s_min=5, s_max=5),
        "none": curvopt.angulargrad(0.1),
    }
    tx = optax.chain(
        curvopt.track_curvature(),
        optax.partition(groups, {"w": "body", "b": "head"}),
        curvopt.track_curvature(),
    )
    found = curvopt.diagnostics(train(tx, params)[1])
    assert (found["roc.body/scale"], found["roc.head/scale"]) == (3, 5)
    assert found["curvature.0/along_path"] != found["curvature.1/along_path"]
    assert found["angulargrad/coefficient_mean"] == 0


def test_other_optimizers_report_nothing():
    assert curvopt.diagnostics(optax.adam(0.1).init(1.0)) == {}


def test_a_batch_of_states():
    tx, starts = curvopt.angulargrad(0.1), random_tree((2, 4))
    found = curvopt.diagnostics(jax.vmap(lambda x: train(tx, x)[1])(starts))
    last = curvopt.diagnostics(train(tx, starts[1])[1])
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1], found), last)


def test_a_report_outlives_a_donated_state():
    tx = curvopt.roc()
    params, state = train(tx, random_tree((3,)))
    found, radius = curvopt.diagnostics(state), state[0].radius.item()
    jax.jit(stepper(tx), donate_argnums=1)(params, state)
    assert json.loads(json.dumps(found, default=float))["roc/radius"] == radius


def test_nnx_optimizer():
    tx = optax.chain(
        curvopt.track_curvature(), curvopt.scale_by_roc(), curvopt.angulargrad(0.1)
    )
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    _, expected = train(tx, nnx.to_pure_dict(nnx.state(model)), 3)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, bowl_grads(nnx.state(model)))
    found = curvopt.diagnostics(optimizer.opt_state)
    assert all(isinstance(value, jax.Array) for value in found.values())
    chex.assert_trees_all_close(found, curvopt.diagnostics(expected), rtol=1e-3)

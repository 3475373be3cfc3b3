import logging

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from flax import nnx
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import curvopt
from curvopt.bench.problems.functions import rosenbrock_function as rosenbrock
from curvopt.solvers import cost, loop

START = np.array([-1.2, 1.0])


def distance(x, target):
    return jnp.sum(jnp.cosh(x - target))


def test_the_result_and_how_it_prints():
    result = curvopt.minimize(
        lambda p: (
            rosenbrock(jnp.stack([p["x"], p["y"]])) + 3,
            {"sum": p["x"] + p["y"]},
        ),
        {"x": -1, "y": 1.0},
        has_aux=True,
    )
    assert result.success
    assert result.params == pytest.approx({"x": 1, "y": 1}, rel=1e-4)
    assert (result.value, result.aux["sum"]) == pytest.approx((3, 2), rel=1e-4)
    assert 10 < result.evaluations < 100
    assert "status: converged\n" in str(result)
    assert "params: ['x'] " in str(result)


def test_each_way_to_stop_has_its_status_and_advice():
    def loss(x, case):
        losses = [
            rosenbrock,
            lambda x: jnp.where(x[0] < 0, jnp.sum((x - 1) ** 2), jnp.nan),
            lambda x: jnp.sum(jnp.sqrt(x)),
            lambda x: -jnp.sum(jnp.exp(x)),
        ]
        return jax.lax.switch(case, losses, x)

    def solve(case, budget):
        return curvopt.minimize(
            loss, START, args=(np.int32(case),), max_evaluations=budget
        )

    for case, budget, status, advice in [
        (0, 999, "converged", "zero"),
        (0, 7, "out_of_evaluations", "Raise `max_evaluations`"),
        (1, 999, "stalled", "NaNs nearby"),
        (2, 999, "non_finite_start", "Check the data"),
        (3, 999, "unbounded", "Check its sign"),
    ]:
        result = solve(case, budget)
        assert result.status == status
        assert result.success == (status == "converged")
        assert advice in result.message
        assert result.evaluations <= (1 if case == 2 else budget)
        np.testing.assert_allclose(result.value, loss(result.params, case), 1e-5, 1e-9)


def test_the_loss_is_never_evaluated_outside_the_bounds():
    seen = []

    def loss(x):
        jax.debug.callback(seen.append, x)
        return rosenbrock(x)

    result = curvopt.minimize(loss, np.array([-5.0, 3.0]), bounds=(-0.1, 0.7))
    jax.effects_barrier()
    assert len(seen) == result.evaluations
    assert (np.min(seen), np.max(seen)) == (np.float32(-0.1), np.float32(0.7))
    assert result.params[0] == np.float32(0.7)


def test_a_list_of_numbers_takes_arrays_as_bounds():
    result = curvopt.minimize(rosenbrock, [0, 0], bounds=(None, np.array([0.5, 2])))
    assert result.params == pytest.approx([0.5, 0.25], rel=1e-4)


def test_fixed_leaves_and_entries_keep_their_values():
    start = {"a": jnp.zeros(3), "b": 4.0, "n": 2}
    fixed = {"a": np.array([False, True, False]), "b": True, "n": True}
    result = curvopt.minimize(
        lambda p: distance(p["a"], p["b"] / p["n"]), start, fixed=fixed
    )
    np.testing.assert_allclose(result.params["a"], [2, 0, 2], rtol=1e-5)
    assert (result.params["b"], result.params["n"]) == (4, 2)


def test_under_jit_and_vmap_each_problem_has_its_own_outcome():
    def solve(target, upper):
        return curvopt.minimize(
            distance, jnp.zeros(2), args=(target,), bounds=(-9, upper)
        )

    targets, uppers = jnp.array([[1, 3, jnp.nan, 1], [9, 2, 9, -10]])
    result = jax.jit(jax.vmap(solve))(targets, uppers)
    np.testing.assert_allclose(result.params[:2], [[1, 1], [2, 2]], rtol=1e-5)
    assert result.status.counts() == {
        "converged": 2,
        "non_finite_start": 1,
        "invalid_bounds": 1,
    }
    assert result.evaluations[0] > result.evaluations[2] == 1


def test_repeated_calls_compile_once_and_see_new_data(caplog):
    def solve(target, start):
        return curvopt.minimize(
            lambda x, t: distance(x, t * factor), start, args=(target,)
        )

    factor = 1
    solve(1.0, START)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        again = solve(2.0, 2 * START)
    assert not caplog.records
    factor = 2
    np.testing.assert_allclose(
        [again.params, solve(2.0, START).params], [[2, 2], [4, 4]], 1e-5
    )


@pytest.mark.parametrize(
    ("chosen", "asked"), [(None, "HIGHEST"), ("bfloat16", "DEFAULT")]
)
def test_products_in_the_loss_are_in_full_precision_unless_chosen(chosen, asked):
    def solve(matrix):
        return curvopt.minimize(lambda x: distance(matrix @ x, 1), jnp.zeros(3)).params

    with jax.default_matmul_precision(chosen):
        text = export.export(jax.jit(solve), platforms=["tpu"])(
            jnp.ones((77, 3))
        ).mlir_module()
    products = [x for x in text.splitlines() if "dot_general" in x and "<77x3" in x]
    assert products
    assert all(("HIGHEST" in line) == (asked == "HIGHEST") for line in products)


def test_a_long_eager_run_reports_its_progress(capsys, monkeypatch):
    monkeypatch.setattr(loop, "_REPORT_SECONDS", 0)
    curvopt.minimize(rosenbrock, START, progress=False)
    assert not capsys.readouterr().err
    curvopt.minimize(rosenbrock, START)
    assert "of at most 10,000 evaluations, loss" in capsys.readouterr().err


def test_an_equinox_model_with_its_functions():
    model, x = (
        eqx.nn.MLP(1, 1, 4, 1, jnp.tanh, key=jax.random.key(0)),
        jnp.arange(3.0)[:, None],
    )
    result = curvopt.minimize(
        lambda m: jnp.sum((jax.vmap(m)(x) - x**2) ** 2), model, tolerance=1e-4
    )
    np.testing.assert_allclose(jax.vmap(result.params)(x), x**2, atol=1e-3)


def test_complex_params():
    result = curvopt.minimize(lambda z: jnp.abs(z**2 - 2j) ** 2, 1 + 0.5j)
    assert complex(result.params) == pytest.approx(1 + 1j, rel=1e-5)


@pytest.mark.usefixtures("eight_devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_params_and_data(kind):
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    target = jax.device_put(np.linspace(-1, 2, 4000), NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        result = curvopt.minimize(
            distance, 0 * target + 1, args=(target,), bounds=(0, None)
        )
    assert result.success
    np.testing.assert_allclose(result.params, np.maximum(target, 0), atol=1e-4)
    assert result.params.sharding.shard_shape((4000,)) == (1000,)


def test_the_model_is_dense_only_where_the_loss_is_worth_it():
    def choice(loss, size):
        return cost.model_for(size, jax.make_jaxpr(loss)(jnp.zeros(size)).jaxpr)

    def regression(x):
        return distance(jnp.ones((5000, len(x))) @ x, 1)

    def stepped(x):
        return jax.lax.fori_loop(0, 1000, lambda _, x: jnp.sin(x), x).sum()

    assert (
        choice(jnp.sum, 100)
        == choice(regression, 2000)
        == choice(stepped, 2000)
        == "dense"
    )
    assert choice(jnp.sum, 2000) == choice(regression, 4000) == "limited"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fun": START, "params": rosenbrock}, "`fun` must be a function"),
        ({"fun": lambda x: x}, "`fun` must be a function to one real number"),
        ({"args": 3.0}, r"`args=\(x,\)`"),
        ({"has_aux": True}, r"must give \(loss, aux\)"),
        ({"fixed": True}, "no number that is not `fixed`"),
        ({"bounds": (1, 0)}, "cross"),
        ({"bounds": [(0, 1), (2, 3)]}, "With two variables"),
        ({"max_evaluations": 0}, "`max_evaluations` must be"),
        ({"tolerance": -1}, "`tolerance` must be"),
        ({"model": "bfgs"}, "`model` must be"),
        ({"params": np.ones(10_001), "covariance": True}, "at most 10,000"),
    ],
)
def test_bad_calls(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        curvopt.minimize(**{"fun": rosenbrock, "params": START} | options)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 1e-5, 1e-3])
def test_zero_biases_on_nearly_symmetric_data_do_not_stall_a_network(shift):
    x = np.linspace(-2, 2, 60) + shift

    def loss(p):
        hidden = jnp.tanh(x[:, None] * p["w"] + p["b"])
        return jnp.mean((hidden @ p["v"] + p["c"] - np.sin(2 * x)) ** 2)

    w, v = np.random.default_rng(0).normal(size=(2, 100, 8))
    starts = {"w": w, "v": v / 3, "b": np.zeros((100, 8)), "c": np.zeros(100)}
    found = jax.vmap(lambda p: curvopt.minimize(loss, p, max_evaluations=300))(starts)
    assert np.sum(found.value > 0.05) <= 1


@pytest.mark.slow
def test_flax_statistics_are_not_optimised_and_tables_may_be_args():
    table = pandas.DataFrame({"x": np.arange(5.0), "y": 3 * np.arange(5.0) + 1})

    def misfit(apply, table):
        return jnp.sum((apply(table["x"][:, None])[:, 0] - table["y"]) ** 2)

    module = nnx.BatchNorm(1, use_running_average=True, rngs=nnx.Rngs(0))
    found = curvopt.minimize(misfit, module, args=(table,)).params
    assert (found.mean[0], found.var[0]) == (0, 1)
    assert (found.scale[0], found.bias[0]) == pytest.approx((3, 1), rel=1e-3)

    layer = nn.BatchNorm(use_running_average=True)
    start = layer.init(jax.random.key(0), jnp.ones((1, 1)))
    found = curvopt.minimize(
        lambda v, table: misfit(lambda x: layer.apply(v, x), table),
        start,
        args=(table,),
    ).params
    assert found["batch_stats"] == start["batch_stats"]
    assert found["params"]["scale"] == pytest.approx(3, rel=1e-3)

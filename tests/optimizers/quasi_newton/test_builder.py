import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import curvopt
from tests.helpers import flat, train
from tests.pages import sections

RECIPES = sections("docs/quasi-newton-recipes.md")


def shapes(size, dtype="float32", **options):
    params = jax.ShapeDtypeStruct((size,), dtype)
    return jax.eval_shape(curvopt.quasi_newton(**options).init, params)


def test_the_model_is_chosen_by_size_unless_named():
    assert shapes(3000).inverse_hessian.shape == (3000, 3000)
    assert shapes(3001).inverse_hessian is None
    assert shapes(1501, "complex64").inverse_hessian is None
    assert shapes(5000, model="dense").inverse_hessian.shape == (5000, 5000)
    assert shapes(2, model="limited").inverse_hessian is None


@pytest.mark.parametrize(
    ("size", "options", "pairs"),
    [(4000, {}, 64), (10**6, {}, 10), (4000, {"memory": 3}, 3)],
)
def test_memory(size, options, pairs):
    assert shapes(size, **options).limited_model.param_changes.shape == (pairs, size)


def test_a_huge_dense_matrix_is_refused_before_it_is_made():
    with pytest.raises(
        ValueError, match=r'at most 20,000.*4,000.0 GB.*model="limited"'
    ):
        curvopt.quasi_newton(model="dense").init(jnp.zeros(10**6))


@pytest.mark.parametrize(
    "options", [{"model": "bfgs"}, {"memory": 1}, {"memory": 2.5}, {"memory": 10**6}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        curvopt.quasi_newton(**options)


@pytest.mark.parametrize(
    "keywords",
    [{"value": np.ones(2)}, {"value": (1.0, {})}, {"objective_changed": "no"}],
)
def test_bad_keywords(keywords):
    tx, params = curvopt.quasi_newton(), jnp.ones(2)
    with pytest.raises(TypeError, match=f"`{next(iter(keywords))}` must be"):
        tx.update(params, tx.init(params), params, **{"value": 1.0} | keywords)


def test_value_is_required():
    tx, params = curvopt.quasi_newton(), jnp.ones(2)
    with pytest.raises(TypeError, match=r"needs `value`.*value=value"):
        tx.update(params, tx.init(params), params)


def test_best_params_under_partition_is_a_whole_tree():
    params = {"fitted": jnp.zeros(2), "frozen": jnp.full(3, 5.0)}
    groups = {"fitted": curvopt.quasi_newton(), "frozen": optax.set_to_zero()}
    params, state = train(optax.partition(groups, {k: k for k in groups}), params, 20)
    best = curvopt.best_params(state, params)
    assert flat(best) == pytest.approx([1, 1, 5, 5, 5])
    with pytest.raises(ValueError, match=r"best_params\(opt_state, params\)"):
        curvopt.best_params(state)


def test_best_params_needs_exactly_one_state():
    tx, params = curvopt.quasi_newton(), jnp.ones(2)
    assert (
        curvopt.best_params(optax.chain(optax.identity(), tx).init(params)) == 1
    ).all()
    for other, count in (optax.adam(1.0), 0), (optax.chain(tx, tx), 2):
        with pytest.raises(ValueError, match=f"but holds {count}"):
            curvopt.best_params(other.init(params))


@pytest.mark.slow
@pytest.mark.parametrize("title", [t for t in RECIPES if t != "Set-up"])
def test_recipes(title):
    expected = (None, 0.5) if title == "Bounds" else (2, 0.7)
    scope = {}
    for section in dict.fromkeys(["Set-up", "A loop that stops itself", title]):
        scope.pop("fitted", None)
        exec(RECIPES[section], scope)
    for name, value in zip(("height", "rate"), expected, strict=True):
        if value is not None:
            assert np.ravel(scope["fitted"][name])[0] == pytest.approx(value, rel=1e-3)

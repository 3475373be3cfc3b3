import jax.numpy as jnp
import optax
import pytest

from tests.contract.optimizers import needs_a_rate
from tests.helpers import train


def test_missing_params(optimizer, params):
    tx = optimizer(weight_decay=0.1)
    with pytest.raises(ValueError, match=r"`params` is needed.*update\(grads, state"):
        tx.update(params, tx.init(params))


@pytest.mark.parametrize(
    ("change", "place"),
    [({"extra": 1.0}, "extra"), ({"b": 1.0}, "b"), ({"w": [1.0]}, "w")],
    ids=["key", "shape", "nesting"],
)
def test_trees_that_do_not_match(optimizer, params, change, place):
    tx, other = optimizer(), params | change
    with pytest.raises(
        ValueError, match=rf"gradients and `params` do not match.*'{place}'"
    ):
        tx.update(params, tx.init(params), other, value=1.0)
    with pytest.raises(
        ValueError, match=rf"gradients and the state .*do not match.*'{place}'"
    ):
        tx.update(params, tx.init(other), params, value=1.0)


def test_integer_params(optimizer, params):
    with pytest.raises(TypeError, match=r"params\['n'\]` is int32.*Cast it"):
        optimizer().init(params | {"n": jnp.arange(3)})


@pytest.mark.parametrize("argument", ["learning_rate", "eps", "weight_decay"])
@pytest.mark.parametrize("value", [-1e-8, float("nan"), "0.1", [0.1, 0.2]])
def test_bad_numbers(optimizer, argument, value):
    if "search" in optimizer.traits:
        argument = "tolerance"
    with pytest.raises((TypeError, ValueError), match=f"`{argument}` must be"):
        optimizer(**{argument: value})


def test_a_decay_rounded_to_one_names_the_way_out(optimizer, params):
    needs_a_rate(optimizer)
    decays = {"momentum", "b2"} & set(optimizer.injected()().init(params).hyperparams)
    tx = optimizer.injected()(**dict.fromkeys(decays, 0.999))
    with pytest.raises(ValueError, match=r"hyperparam_dtype=jnp\.float32"):
        tx.init(optax.tree.cast(params, jnp.bfloat16))


@pytest.mark.parametrize(
    ("axis_name", "message"),
    [
        ("model", "names 'model', but no enclosing pmap"),
        ({"v": "x"}, "must be a name, a tuple of names, or a prefix"),
        (3, "must be a name, a tuple of names, or a prefix"),
    ],
)
def test_bad_axis_names(optimizer, params, axis_name, message):
    if "norms" not in optimizer.traits:
        pytest.skip("it sums nothing across devices, and has no `axis_name`")
    with pytest.raises(ValueError, match=f"`axis_name` {message}"):
        train(optimizer(axis_name=axis_name), params)

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import curvopt


def boxed(shape, names=("fsdp", "model")):
    return {"kernel": nn.Partitioned(jnp.zeros(shape), names)}


def test_curvature_pairs_keep_the_names_behind_their_own_axis():
    state = jax.eval_shape(curvopt.quasi_newton().init, boxed((256, 256)))
    assert state.limited_model.grad_changes["kernel"].names == (None, "fsdp", "model")
    assert state.best_params["kernel"].names == ("fsdp", "model")


@pytest.mark.usefixtures("eight_devices")
@pytest.mark.parametrize(
    ("shape", "names"), [((2048, 64), ("fsdp", "model")), ((264, 64), (None, "model"))]
)
def test_a_sketch_keeps_the_names_of_axes_that_still_divide(shape, names):
    state = jax.eval_shape(curvopt.scale_by_roc(history="sketch").init, boxed(shape))
    assert state.prev_grads["kernel"].names == names

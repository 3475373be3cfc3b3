import pickle

import chex
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from flax import serialization

from tests.helpers import repeat, stepper


def through_orbax(saved, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "step", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "step", template)


def through_flax(saved, template, folder):
    return serialization.from_bytes(template, serialization.to_bytes(saved))


def through_pickle(saved, template, folder):
    return pickle.loads(pickle.dumps(saved))


@pytest.mark.parametrize("through", [through_orbax, through_flax, through_pickle])
def test_resumes_bit_for_bit(optimizer, params, through, tmp_path):
    params |= {"half": jnp.full(3, 0.1, jnp.bfloat16)}
    tx = optimizer()
    step = jax.jit(stepper(tx))
    start = params, tx.init(params)
    saved = repeat(step, *start, 3)
    restored = through(saved, start, tmp_path)
    chex.assert_trees_all_equal(
        repeat(step, *restored, 3), repeat(step, *saved, 3), strict=True
    )

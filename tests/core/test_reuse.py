"""A compiled program is reused exactly while its function reads the same things."""

import types

import jax.numpy as jnp
import numpy as np
import pytest

from curvopt.core.reuse import reused

settings, target, table = types.ModuleType("settings"), 1.0, np.zeros(3)
settings.target = 1.0


class Loss:
    weight = 1.0

    def __call__(self, x):
        return self.weight * jnp.sum((x - target) ** 2)


def program(function):
    with reused(object, form=None, reads=function) as found:
        return found


@pytest.mark.parametrize(
    "change", ["global", "class attribute", "module attribute", "array"]
)
def test_a_change_to_anything_it_reads_is_seen(change, monkeypatch):
    loss = Loss()

    def fresh():
        return lambda x: loss(x) + settings.target + table.sum()

    before = program(fresh())
    assert program(fresh()) is before
    if change == "global":
        monkeypatch.setitem(globals(), "target", 2.0)
    elif change == "class attribute":
        monkeypatch.setattr(Loss, "weight", 2.0)
    elif change == "module attribute":
        monkeypatch.setattr(settings, "target", 2.0)
    else:
        table[0] += 1
    assert program(fresh()) is not before

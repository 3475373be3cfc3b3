"""`state_dict`, which is a stored format.

`python -m tests.torch.test_checkpoints VERSION` pins a release's.
"""

import copy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import curvopt.torch
from tests.torch.helpers import CLASSES, assert_equal, reloaded, small, train

STORED = Path(__file__).parents[1] / "stored"
ALL = CLASSES | {"quasi_newton": partial(curvopt.torch.QuasiNewton, max_eval=2)}


def checkpoint(name, dtype=torch.float32):
    """After three steps, and the params after three more."""
    params = small(dtype)
    optimizer = ALL[name](params)
    train(optimizer, params, 3)
    saved = reloaded({"params": params, "state": optimizer.state_dict()})
    return saved | {"later": train(optimizer, params, 3)}


def resumed(name, saved):
    params = copy.deepcopy(saved["params"])
    optimizer = ALL[name](params)
    optimizer.load_state_dict(saved["state"])
    assert_equal(optimizer.state_dict()["state"], saved["state"]["state"])
    return train(optimizer, params, 3)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize("name", ALL)
def test_it_resumes_bit_for_bit(name, dtype):
    saved, unbroken = checkpoint(name, dtype), small(dtype)
    assert_equal(resumed(name, saved), saved["later"])
    assert_equal(train(ALL[name](unbroken), unbroken, 6), saved["later"])
    wide = torch.promote_types(dtype, torch.float32)
    averages = {
        k: x
        for k, x in saved["state"]["state"][0].items()
        if k.endswith(("mu", "trace", "best_grads.0"))
    }
    assert {x.dtype for x in averages.values()} == {wide}


@pytest.mark.parametrize(
    "file", sorted(STORED.glob("*/torch.pt")), ids=lambda p: p.parent.name
)
@pytest.mark.parametrize("name", ALL)
def test_each_releases_checkpoints_resume(name, file, device):
    saved = torch.load(file, weights_only=True, map_location=device)[name]
    torch.testing.assert_close(
        resumed(name, saved), saved["later"], rtol=1e-3, atol=1e-4
    )


def test_a_state_from_elsewhere_is_refused_and_kept():
    params = small()
    optimizer = CLASSES["low_rank"](params)
    with pytest.raises(ValueError, match="no 'rank', so it is not from LowRank"):
        optimizer.load_state_dict(torch.optim.AdamW(params).state_dict())
    saved = checkpoint("low_rank")["state"]
    optimizer.load_state_dict(saved)
    optimizer.param_groups[0]["rank"] = 3
    with pytest.raises(ValueError, match=r"needs '0\.bases' of shape \(1, 9, 3\)"):
        train(optimizer, params, 1)
    assert_equal(optimizer.state_dict()["state"], saved["state"])


if __name__ == "__main__":
    with (STORED / sys.argv[1] / "torch.pt").open("xb") as file:
        torch.save({name: checkpoint(name) for name in ALL}, file)

import pytest

from tests.contract.optimizers import OPTIMIZERS
from tests.helpers import random_tree


def marks(optimizer):
    return [pytest.mark.slow] * ("slow" in optimizer.traits)


@pytest.fixture(params=[pytest.param(k, marks=marks(v)) for k, v in OPTIMIZERS.items()])
def name(request):
    return request.param


@pytest.fixture
def optimizer(name):
    return OPTIMIZERS[name]


@pytest.fixture
def params(optimizer):
    """One leaf is large enough to be sketched."""
    shape = (6, 4) if "dense" in optimizer.traits else (256, 64)
    return random_tree({"w": shape, "b": (8,)}, dtype="float32")

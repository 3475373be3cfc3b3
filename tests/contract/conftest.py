import pytest

from tests.contract.optimizers import OPTIMIZERS
from tests.helpers import random_tree


@pytest.fixture(params=OPTIMIZERS)
def name(request):
    return request.param


@pytest.fixture
def optimizer(name):
    return OPTIMIZERS[name]


@pytest.fixture
def params():
    """One leaf is large enough to be sketched."""
    return random_tree({"w": (256, 64), "b": (8,)}, dtype="float32")

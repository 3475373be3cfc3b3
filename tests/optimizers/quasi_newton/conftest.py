import functools

import pytest

import curvopt
from tests.optimizers.quasi_newton.loops import run


@pytest.fixture(params=["dense", pytest.param("limited", marks=pytest.mark.slow)])
def model(request):
    """The search is apart from the models, so only CI repeats its tests on both."""
    return request.param


@pytest.fixture
def fit(model):
    return functools.partial(run, curvopt.quasi_newton(model=model))

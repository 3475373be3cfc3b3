"""Our optimizers as contestants, and the whole field by its command-line names."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import curvopt
from curvopt.bench.baselines.optimizers import (
    ADAM,
    ADAMW,
    B2,
    DECAY,
    MUON,
    NESTEROV,
    SGD,
)
from curvopt.bench.racing.fitter import fitter
from curvopt.bench.racing.problem import Contestant, Problem
from curvopt.bench.racing.trainer import Loop

# Each rate is near the best on the training workloads, so that tuning is short.
ROC = Contestant("ROC", curvopt.roc, 1.0, choices=NESTEROV)
_ANGULAR = Contestant("AngularGrad cos", curvopt.angulargrad, 3e-3, choices=B2 | DECAY)
_LOW_RANK = Contestant("low_rank", curvopt.low_rank, 0.015, choices=DECAY)
_KRONECKER = Contestant("kronecker", curvopt.kronecker, 1e-2, choices=DECAY)


def _variant(of: Contestant, name: str, rate: float, **options: Any) -> Contestant:
    return replace(of, name=name, build=partial(of.build, **options), rate=rate)


NAMED = {
    "adam": ADAM,
    "adamw": ADAMW,
    "sgd": SGD,
    "muon": MUON,
    "roc": ROC,
    "roc-sketch": _variant(ROC, "ROC sketch", 1.0, history="sketch"),
    "roc-leaf": _variant(ROC, "ROC leaf", 1.0, granularity="leaf"),
    "roc-element": _variant(ROC, "ROC element", 0.5, granularity="element"),
    "angulargrad-cos": _ANGULAR,
    "angulargrad-tan": _variant(_ANGULAR, "AngularGrad tan", 6e-3, variant="tan"),
    "low_rank": _LOW_RANK,
    "low_rank-untuned": replace(_LOW_RANK.having({"weight_decay": 0.1}), untuned=True),
    "kronecker": _KRONECKER,
    "kronecker-wide": _variant(
        _KRONECKER, "kronecker, blocks of 1024", 1e-2, block_size=1024
    ),
}
Name: Any = Literal[*NAMED]


def _within_bounds(problem: Problem, solver: Contestant) -> Loop:
    build = partial(solver.build, bounds=problem.bounds)
    return fitter(problem, replace(solver, build=build))


QUASI_NEWTON = Contestant(
    "quasi_newton",
    lambda _, **options: curvopt.quasi_newton(**options),
    loop=_within_bounds,
)


def named(*names: str) -> list[Contestant]:
    """The contestants with these command-line names, each once."""
    return [NAMED[name] for name in dict.fromkeys(names)]


def known(builder: Callable) -> Contestant:
    """The contestant that tells how to tune a builder. It is Adam, for a stranger."""
    plain = getattr(builder, "func", builder)
    field = NAMED.values()
    return next((c for c in field if getattr(c.build, "func", c.build) is plain), ADAM)

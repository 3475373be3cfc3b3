"""Our optimizers as contestants, and the whole field by its command-line names."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import curvopt
from curvopt.bench.baselines.optimizers import ADAM, ADAMW, MUON, SGD
from curvopt.bench.racing.fitter import fitter
from curvopt.bench.racing.problem import Contestant, Problem
from curvopt.bench.racing.trainer import Loop

# Each rate is near the best on the training workloads, so that tuning is short.
ROC = Contestant("ROC", curvopt.roc, 1.0)
NAMED = {
    "adam": ADAM,
    "adamw": ADAMW,
    "sgd": SGD,
    "muon": MUON,
    "roc": ROC,
    "roc-sketch": Contestant("ROC sketch", partial(curvopt.roc, history="sketch"), 1.0),
    "roc-leaf": Contestant("ROC leaf", partial(curvopt.roc, granularity="leaf"), 1.0),
    "roc-element": Contestant(
        "ROC element", partial(curvopt.roc, granularity="element"), 0.5
    ),
    "angulargrad-cos": Contestant("AngularGrad cos", curvopt.angulargrad, 3e-3),
    "angulargrad-tan": Contestant(
        "AngularGrad tan", partial(curvopt.angulargrad, variant="tan"), 6e-3
    ),
    "kronecker": Contestant("kronecker", curvopt.kronecker, 1e-2),
    "kronecker-wide": Contestant(
        "kronecker, blocks of 1024", partial(curvopt.kronecker, block_size=1024), 1e-2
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


def start_rate(builder: Callable) -> float | None:
    """Where tuning starts for a builder: Adam's rate, unless it is known here."""
    plain = getattr(builder, "func", builder)
    known = (c for c in NAMED.values() if getattr(c.build, "func", c.build) is plain)
    return next(known, ADAM).rate

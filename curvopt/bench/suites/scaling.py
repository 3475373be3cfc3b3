"""`curvopt bench scaling`: ROC's granularities on badly scaled quadratics."""

import dataclasses
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Literal

import jax
import numpy as np
import optax

import curvopt
from curvopt.bench import functions
from curvopt.bench.problem import Contestant
from curvopt.bench.report import Report, steps_taken
from curvopt.bench.runner import Runner
from curvopt.bench.tuning import Search

Name = Literal["separable", "wide", "rotated"]
# The least and greatest curvature, and whether the axes are rotated.
PROBLEMS: dict[Name, tuple[float, float, bool]] = {
    "separable": (0.1, 10, False),
    "wide": (0.01, 100, False),
    "rotated": (0.1, 10, True),
}
# Each takes the rate, and then the momentum.
BUILDERS = {
    "ROC": curvopt.roc,
    "ROC leaf": partial(curvopt.roc, granularity="leaf"),
    "ROC element": partial(curvopt.roc, granularity="element"),
    "SGD+momentum": optax.sgd,
    "Adam": optax.adam,
}
MOMENTA = 0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98
SEARCH = Search(trials=19, reach=6, ratio=2, seeds=(100, 101, 102))


def run(report: Report, names: Sequence[Name]) -> None:
    """Tunes each optimizer's rate and momentum, and reports five other starts."""
    rows = {label: {"Optimizer": label} for label in BUILDERS}
    with jax.enable_x64(True):
        for name in names:
            least, greatest, rotated = PROBLEMS[name]
            curvatures = np.geomspace(least, greatest, 100)
            problem = functions.quadratic(name, curvatures, rotated=rotated, leaves=5)
            runner = Runner(
                dataclasses.replace(problem, steps=2000), report.out, report.progress
            )
            for label, row in rows.items():
                report.note(f"{name}: {label}")
                row[name] = _best(runner, label)
    title = "Steps to a loss below 1e-6: median and range of 5 starts"
    report.table("scaling", title, list(rows.values()))


def _best(runner: Runner, label: str) -> str:
    def tuned(momentum: float) -> tuple:
        contestant = Contestant(
            f"{label}, μ = {momentum}",
            lambda rate: BUILDERS[label](rate, momentum),
            0.1,
        )
        rate = runner.tune(contestant, SEARCH)
        scores = (t.score for t in runner.trials(contestant, rate, SEARCH.seeds))
        return statistics.median_high(scores), momentum, rate, contestant

    _, momentum, rate, contestant = min(map(tuned, MOMENTA))
    steps = steps_taken(runner.trials(contestant, rate, range(5)))
    return f"{steps} at α = {rate:g}, μ = {momentum:g}"

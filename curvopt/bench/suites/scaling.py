"""`curvopt bench scaling`: ROC's granularities on badly scaled quadratics."""

import dataclasses
import functools
import statistics
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from curvopt.bench.problems import functions
from curvopt.bench.racing.contestants import named
from curvopt.bench.racing.problem import Contestant
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.tuning import Search
from curvopt.bench.reports.report import Report
from curvopt.bench.reports.tables import median_and_range
from curvopt.bench.suites.options import Out

# The least and greatest curvature.
RANGES = {"separable": (0.1, 10), "wide": (0.01, 100), "rotated": (0.1, 10)}
Name: Any = Literal[*RANGES]
FIELD = named("roc", "roc-leaf", "roc-element", "sgd", "adam")
MOMENTA = 0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98
SEARCH = Search(trials=19, reach=6, ratio=2, seeds=(100, 101, 102))


def scaling(
    *, problem: tuple[Name, ...] = tuple(RANGES), out: Out = Path("results/scaling")
) -> None:
    """ROC's granularities on badly scaled quadratics, with rate and momentum tuned.

    Args:
      problem: Which quadratics to run.
    """
    rows = {contestant: {"Optimizer": contestant.name} for contestant in FIELD}
    with Report(out) as report, jax.enable_x64(True):
        for name in problem:
            curvatures = np.geomspace(*RANGES[name], num=100)
            task = functions.quadratic(
                name, curvatures, rotated=name == "rotated", leaves=5
            )
            runner = Runner(dataclasses.replace(task, steps=2000), report, out)
            for contestant, row in rows.items():
                row[name] = _best(runner, contestant)
    title = "Steps to a loss below 1e-6: median and range of 5 starts"
    report.table("scaling", title, list(rows.values()))


def _best(runner: Runner, base: Contestant) -> str:
    def tuned(momentum: float) -> tuple:
        fixed = {"b1" if base.name == "Adam" else "momentum": momentum}
        name = f"{base.name}, μ = {momentum}"
        contestant = Contestant(name, functools.partial(base.build, **fixed), 0.1)
        trials = runner.tuned(contestant, SEARCH, SEARCH.seeds)
        score = statistics.median_high(trial.score for trial in trials)
        return score, momentum, trials[0].rate, contestant

    _, momentum, rate, contestant = min(map(tuned, MOMENTA))
    steps = (trial.score[0] for trial in runner.trials(contestant, rate, range(5)))
    return f"{median_and_range(steps, '.0f')} at α = {rate:g}, μ = {momentum:g}"

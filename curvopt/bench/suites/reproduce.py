"""`curvopt reproduce`: the four published ROC experiments."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from cyclopts.types import PositiveInt
from matplotlib.axes import Axes

import curvopt
from curvopt.bench.baselines.optimizers import ADAGRAD, ADAM, RMSPROP, SGD
from curvopt.bench.problems import functions, workloads
from curvopt.bench.racing.contestants import NAMED, ROC, named
from curvopt.bench.racing.problem import Contestant, Problem
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.trainer import trainer
from curvopt.bench.racing.trial import Trial
from curvopt.bench.racing.tuning import Search
from curvopt.bench.reports import plots
from curvopt.bench.reports.report import Report
from curvopt.bench.suites.options import Data, Out

HEAVY_ROC = Contestant("ROC, μ = 0.995", partial(curvopt.roc, momentum=0.995), 0.1)
_FIELD = ROC, SGD, ADAM, RMSPROP, ADAGRAD, *named("angulargrad-cos", "angulargrad-tan")
# Functions are cheap and their scores are rough, so the grid is wide and fine.
_FUNCTION_SEARCH = Search(trials=47, reach=20, ratio=10**0.25, seeds=(100, 101, 102))
_MNIST_SEARCH = Search(
    5, score=lambda t: (-t.accuracy("validation"), t.loss("validation"))
)


def _rates(roc: float, sgd: float, adam: float) -> dict[Contestant, float]:
    return dict(zip(_FIELD, (roc, sgd, adam, 1e-3, 1e-2, adam, adam), strict=True))


# What each table shows, each contestant's recovered or assumed rate, and the source's
# figures in the same order. A dash means no convergence.
EXPERIMENTS = {
    "quadratic-10": (
        "Quadratic, κ = 10: steps to a loss below 1e-6",
        _rates(1e-2, 1e-3, 1e-2),
        ["164 ± 16", "426 ± 106", "751 ± 279", "6104 ± 4771", "–"],
    ),
    "quadratic-100": (
        "Quadratic, κ = 100: steps to a loss below 1e-6",
        _rates(1e-2, 1e-3, 1e-2),
        ["279 ± 62", "611 ± 37", "1906 ± 735", "–", "–"],
    ),
    "rosenbrock": (
        "Rosenbrock: steps to a loss below 1e-4",
        _rates(1e-3, 1e-4, 1e-3),
        ["4632", "9268", "10346", "–", "–"],
    ),
    "mnist": (
        "MNIST, batches of 256: test accuracy in per cent",
        {ROC: 1e-2, HEAVY_ROC: 1e-2} | _rates(1e-2, 1e-2, 1e-3),
        ["91.63 ± 0.13", "95.50 ± 0.14", "", "95.47 ± 0.45"],
    ),
}
Name: Any = Literal[*EXPERIMENTS]
_PUBLISHED_EPOCH_SECONDS = {ROC: 0.17, ADAM: 0.18}


def reproduce(
    *experiments: Name,
    data: Data = (),
    out: Out = Path("results/reproduce"),
    seeds: PositiveInt = 5,
    epochs: PositiveInt = 20,
) -> None:
    """Rerun the published ROC experiments. An interrupted run resumes.

    Args:
      experiments: Which to run. By default, all four.
      seeds: Runs for each figure.
      epochs: The length of an MNIST run.
    """
    # Missing data should stop the command before any work is done.
    tasks = [problem(name, data, epochs) for name in experiments or EXPERIMENTS]
    with Report(out) as report:
        for task in tasks:
            with jax.enable_x64(task.name != "mnist"):
                _reproduce(Runner(task, report, out), range(seeds))


def problem(name: str, folders: Sequence[Path] = (), epochs: int = 20) -> Problem:
    """An experiment's problem, at a constant rate. All but MNIST are in float64."""
    if name == "mnist":
        mlp = workloads.load("mnist-mlp", folders)
        mnist = dataclasses.replace(mlp, name=name, batch_size=256, scheduled=False)
        return dataclasses.replace(mnist, steps=epochs * mnist.epoch_steps)
    if name == "rosenbrock":
        return functions.rosenbrock()
    condition = int(name.removeprefix("quadratic-"))
    return functions.quadratic(name, np.linspace(1, condition, 20), rotated=True)


def _reproduce(runner: Runner, seeds: range) -> None:
    task, report = runner.problem, runner.report
    title, rates, published = EXPERIMENTS[task.name]
    search = _FUNCTION_SEARCH if task.train is None else _MNIST_SEARCH
    tuned = {c: runner.tuned(c, search, seeds) for c in rates}
    recovered = {c: runner.trials(c, rate, seeds) for c, rate in rates.items()}
    rows = [
        {
            "Optimizer": c.name,
            "Published": published[i] if i < len(published) else "",
            "Recovered": _figure(task, recovered[c]),
            "at rate": f"{rates[c]:g}",
            "Tuned": _figure(task, tuned[c]),
            "at tuned rate": f"{tuned[c][0].rate:g}",
        }
        for i, c in enumerate(rates)
    ]
    title += f", mean ± standard deviation of {len(seeds)} seeds"
    report.table(task.name, title, rows)
    if task.name == "mnist":
        _report_epochs(runner, rates | {NAMED["roc-sketch"]: 1e-2})

    figure, axes = plots.panels(2 if task.name == "rosenbrock" else 1, 2)
    columns = zip(axes.T, ("recovered", "tuned"), (recovered, tuned), strict=True)
    for (top, *below), label, runs in columns:
        curves = {
            contestant.name: trials[0].curve for contestant, trials in runs.items()
        }
        plots.losses(top, f"{task.name}, {label} rates", curves)
        if task.train is None:
            top.set(xscale="log", xlim=(10, task.steps))
        for panel in below:
            _draw_paths(panel, task, runs)
    report.plot(task.name, figure)


def _figure(task: Problem, trials: Sequence[Trial]) -> str:
    """The mean and deviation of the accuracy, or of the steps to converge."""
    found = [t.accuracy() if task.noisy else t.reached for t in trials]
    values, spec = [x for x in found if x is not None], ".2f" if task.noisy else ".0f"
    if not values:
        return "–"
    mean, deviation = statistics.fmean(values), statistics.pstdev(values)
    share = f" ({len(values)} of {len(trials)})" if len(values) < len(trials) else ""
    return f"{mean:{spec}}" + (f" ± {deviation:{spec}}" if deviation else "") + share


def _report_epochs(runner: Runner, rates: Mapping[Contestant, float]) -> None:
    seconds = runner.step_seconds(rates, rounds=20)
    rows = [
        {
            "Optimizer": contestant.name,
            "Published": _PUBLISHED_EPOCH_SECONDS.get(contestant, ""),
            "Here": f"{seconds[contestant] * runner.problem.epoch_steps:.2f}",
            "÷ Adam": f"{seconds[contestant] / seconds[ADAM]:.2f}",
        }
        for contestant in rates
    ]
    runner.report.table("mnist-epoch", "MNIST: seconds per epoch", rows)


def _draw_paths(
    axes: Axes, task: Problem, runs: Mapping[Contestant, list[Trial]]
) -> None:
    grid = np.stack(np.meshgrid(np.linspace(-2, 2, 200), np.linspace(-1, 2.5, 200)))
    heights = functions.rosenbrock_function(grid)
    axes.contour(*grid, heights, np.logspace(-1, 3, 9), colors="0.85", linewidths=0.7)
    for contestant, (trial, *_) in runs.items():
        run = trainer(task, contestant, watch=lambda params, state: params)
        path = [s.watched for s in run(trial.rate, trial.curve[-1][0] + 1, 0)]
        axes.plot(*np.concatenate(path).T, linewidth=0.9, alpha=0.8)
    axes.plot(-1.2, 1, "ko", 1, 1, "k*")
    axes.set(xlim=(-2, 2), ylim=(-1, 2.5), xlabel="x", ylabel="y")
    axes.set_title("Paths from the dot to the star")

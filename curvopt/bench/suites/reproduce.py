"""`curvopt reproduce`: the four published ROC experiments."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes

import curvopt
from curvopt.bench import functions, workloads
from curvopt.bench.contestants import (
    ADAGRAD,
    ADAM,
    ANGULAR_COS,
    ANGULAR_TAN,
    RMSPROP,
    ROC,
    ROC_SKETCH,
    SGD,
)
from curvopt.bench.problem import Contestant, Problem, constant
from curvopt.bench.report import Report, loss_curves, panels
from curvopt.bench.runner import Runner, Trial
from curvopt.bench.trainer import Trainer
from curvopt.bench.tuning import Search

Name = Literal["quadratic-10", "quadratic-100", "rosenbrock", "mnist"]

HEAVY_ROC = Contestant("ROC, μ = 0.995", partial(curvopt.roc, momentum=0.995), 0.1)
_FIELD = (ROC, SGD, ADAM, RMSPROP, ADAGRAD, ANGULAR_COS, ANGULAR_TAN)
_MNIST_BATCH = 256
# Functions are cheap and their scores are rough, so the grid is wide and fine.
_FUNCTION_SEARCH = Search(trials=47, reach=20, ratio=10**0.25, seeds=(100, 101, 102))
_MNIST_SEARCH = Search(trials=5, by_accuracy=True)


class Experiment(NamedTuple):
    """A published experiment.

    Attributes:
      title: What its table shows.
      rates: Each contestant's recovered or assumed learning rate.
      published: The source's figures. A dash means no convergence.
    """

    title: str
    rates: Mapping[Contestant, float]
    published: Mapping[Contestant, str]


def _rates(roc: float, sgd: float, adam: float) -> dict[Contestant, float]:
    return dict(zip(_FIELD, (roc, sgd, adam, 1e-3, 1e-2, adam, adam), strict=True))


def _published(*figures: str) -> dict[Contestant, str]:
    return dict(zip(_FIELD, figures, strict=False))


EXPERIMENTS: dict[Name, Experiment] = {
    "quadratic-10": Experiment(
        "Quadratic, κ = 10: steps to a loss below 1e-6",
        _rates(1e-2, 1e-3, 1e-2),
        _published("164 ± 16", "426 ± 106", "751 ± 279", "6104 ± 4771", "–"),
    ),
    "quadratic-100": Experiment(
        "Quadratic, κ = 100: steps to a loss below 1e-6",
        _rates(1e-2, 1e-3, 1e-2),
        _published("279 ± 62", "611 ± 37", "1906 ± 735", "–", "–"),
    ),
    "rosenbrock": Experiment(
        "Rosenbrock: steps to a loss below 1e-4",
        _rates(1e-3, 1e-4, 1e-3),
        _published("4632", "9268", "10346", "–", "–"),
    ),
    "mnist": Experiment(
        f"MNIST, batches of {_MNIST_BATCH}: test accuracy in per cent",
        {ROC: 1e-2, HEAVY_ROC: 1e-2} | _rates(1e-2, 1e-2, 1e-3),
        {ROC: "91.63 ± 0.13", HEAVY_ROC: "95.50 ± 0.14", ADAM: "95.47 ± 0.45"},
    ),
}
_PUBLISHED_EPOCH_SECONDS = {ROC: 0.17, ADAM: 0.18}


def problem(name: Name, folders: Sequence[Path] = (), epochs: int = 20) -> Problem:
    """An experiment's problem, at a constant rate. All but MNIST are in float64."""
    if name == "mnist":
        mnist = dataclasses.replace(
            workloads.mnist_mlp(folders),
            name=name,
            batch_size=_MNIST_BATCH,
            schedule=constant,
        )
        return dataclasses.replace(mnist, steps=epochs * mnist.epoch_steps)
    if name == "rosenbrock":
        return functions.rosenbrock()
    condition = int(name.removeprefix("quadratic-"))
    return functions.quadratic(name, np.linspace(1, condition, 20), rotated=True)


def run(
    report: Report,
    names: Sequence[Name],
    folders: Sequence[Path],
    seeds: int,
    epochs: int,
) -> None:
    """Reports each experiment as published, as recovered, and tuned."""
    # Missing data should stop the command before any work is done.
    problems = {name: problem(name, folders, epochs) for name in names}
    for name, task in problems.items():
        with jax.enable_x64(name != "mnist"):
            _reproduce(report, EXPERIMENTS[name], task, range(seeds))


def _reproduce(
    report: Report, experiment: Experiment, task: Problem, seeds: range
) -> None:
    runner = Runner(task, report.out, report.progress)
    search = _FUNCTION_SEARCH if task.train is None else _MNIST_SEARCH
    recovered, tuned = {}, {}
    for contestant, rate in experiment.rates.items():
        report.note(f"{task.name}: {contestant.name}")
        recovered[contestant] = runner.trials(contestant, rate, seeds)
        best = runner.tune(contestant, search)
        tuned[contestant] = runner.trials(contestant, best, seeds)

    report.table(
        task.name,
        f"{experiment.title}, mean ± standard deviation of {len(seeds)} seeds",
        [
            {
                "Optimizer": contestant.name,
                "Published": experiment.published.get(contestant, ""),
                "Recovered": _figure(task, recovered[contestant]),
                "at rate": f"{rate:g}",
                "Tuned": _figure(task, tuned[contestant]),
                "at tuned rate": f"{tuned[contestant][0].rate:g}",
            }
            for contestant, rate in experiment.rates.items()
        ],
    )
    if task.train is not None:
        _report_epochs(report, runner, {**experiment.rates, ROC_SKETCH: 1e-2})

    with_paths = task.name == "rosenbrock"
    figure, axes = panels(1 + with_paths, 2)
    for column, (label, runs) in enumerate(
        {"recovered": recovered, "tuned": tuned}.items()
    ):
        curves = {contestant.name: trials for contestant, trials in runs.items()}
        loss_curves(axes[0, column], f"{task.name}, {label} rates", curves)
        if task.train is None:
            axes[0, column].set(xscale="log", xlim=(10, task.steps))
        if with_paths:
            _draw_paths(axes[1, column], task, runs)
    report.plot(task.name, figure)


def _figure(task: Problem, trials: Sequence[Trial]) -> str:
    if task.train is not None:
        return _mean_and_deviation([trial.accuracy() for trial in trials], ".2f")
    steps = [trial.reached for trial in trials if trial.reached is not None]
    if not steps:
        return "–"
    share = f" ({len(steps)} of {len(trials)})" if len(steps) < len(trials) else ""
    return _mean_and_deviation(steps, ".0f") + share


def _mean_and_deviation(values: Sequence[float], spec: str) -> str:
    mean, deviation = statistics.fmean(values), statistics.pstdev(values)
    return f"{mean:{spec}} ± {deviation:{spec}}" if deviation else f"{mean:{spec}}"


def _report_epochs(
    report: Report, runner: Runner, rates: Mapping[Contestant, float]
) -> None:
    seconds = runner.step_seconds(rates, rounds=20)
    report.table(
        "mnist-epoch",
        "MNIST: seconds per epoch",
        [
            {
                "Optimizer": contestant.name,
                "Published": _PUBLISHED_EPOCH_SECONDS.get(contestant, ""),
                "Here": f"{seconds[contestant.name] * runner.problem.epoch_steps:.2f}",
                "÷ Adam": f"{seconds[contestant.name] / seconds[ADAM.name]:.2f}",
            }
            for contestant in rates
        ],
    )


def _draw_paths(
    axes: Axes, task: Problem, runs: Mapping[Contestant, Sequence[Trial]]
) -> None:
    grid = np.stack(np.meshgrid(np.linspace(-2, 2, 200), np.linspace(-1, 2.5, 200)))
    heights = functions.rosenbrock_function(grid)
    axes.contour(*grid, heights, np.logspace(-1, 3, 9), colors="0.85", linewidths=0.7)
    for contestant, (trial, *_) in runs.items():
        trainer = Trainer(task, contestant, watch=lambda params, state: params)
        stretches = trainer.run(trial.rate, trial.curve[-1][0] + 1, seed=0)
        path = np.concatenate([stretch.watched for stretch in stretches])
        axes.plot(*path.T, linewidth=0.9, alpha=0.8)
    axes.plot(-1.2, 1, "ko", 1, 1, "k*")
    axes.set(xlim=(-2, 2), ylim=(-1, 2.5), xlabel="x", ylabel="y")
    axes.set_title("Paths from the dot to the star")

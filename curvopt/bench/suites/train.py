"""`curvopt bench train`: steps and seconds to tuned AdamW's held-out loss."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from curvopt.bench import contestants, workloads
from curvopt.bench.problem import Contestant, Problem
from curvopt.bench.report import Report, loss_curves, median_and_range, panels
from curvopt.bench.runner import Runner, Trial
from curvopt.bench.tuning import Search

Workload = Literal[
    "mnist-mlp", "fashion-cnn", "autoencoder", "transformer", "recurrent"
]
MAIN: tuple[Workload, ...] = ("mnist-mlp", "fashion-cnn", "autoencoder", "transformer")

WORKLOADS: dict[Workload, Callable[[Sequence[Path], workloads.Size], Problem]] = {
    "mnist-mlp": workloads.mnist_mlp,
    "fashion-cnn": workloads.fashion_cnn,
    "autoencoder": workloads.autoencoder,
    "transformer": workloads.transformer,
    "recurrent": workloads.recurrent,
}
SEARCH = Search(trials=6)
SEEDS = range(3)
# Run lengths, as multiples of the baseline's.
LONGEST, SHORTEST = 2, 1 / 16


def steps_to_target(
    loss_after: Callable[[int], float], target: float, steps: int
) -> float:
    """The length of a run that just reaches `target`, or infinity past `LONGEST`.

    A run cut short misses its schedule's decay, so whole runs are halved or doubled
    until two lie on either side of the target. Between those two, the log of the
    loss is taken as linear in the log of the length.
    """
    enough = steps
    while loss_after(enough) > target:
        enough *= 2
        if enough > LONGEST * steps:
            return math.inf
    while loss_after(enough) < target and enough // 2 >= SHORTEST * steps:
        shorter = enough // 2
        below, above = loss_after(enough), loss_after(shorter)
        if above > target:
            share = math.log(target / below) / math.log(above / below)
            return enough * (shorter / enough) ** share
        enough = shorter
    return enough


def run(
    report: Report, problems: Sequence[Problem], names: Sequence[contestants.Name]
) -> None:
    """Races the named optimizers, and AdamW, on each problem."""
    field = contestants.named("adamw", *names)
    figure, axes = panels(math.ceil(len(problems) / 2), min(len(problems), 2))
    for problem, panel in zip(problems, axes.flat, strict=False):
        loss_curves(panel, problem.name, _race(report, problem, field))
    report.plot("train", figure)


def sensitivity(
    report: Report, problems: Sequence[Problem], names: Sequence[contestants.Name]
) -> None:
    """Reports the test loss at a third of the tuned rate, at it, and at three times."""
    rows = []
    for problem in problems:
        runner = Runner(problem, report.out, report.progress)
        for contestant in contestants.named("adamw", *names):
            report.note(f"{problem.name}: {contestant.name}")
            rate = runner.tune(contestant, SEARCH)
            row = {"Workload": problem.name, "Optimizer": contestant.name}
            for label, factor in {"Rate ÷ 3": 1 / 3, "Tuned": 1, "Rate × 3": 3}.items():
                trials = runner.trials(contestant, float(f"{rate * factor:.3g}"), SEEDS)
                row[label] = median_and_range((t.loss() for t in trials), "#.4g")
            rows.append(row)
    report.table("rates", f"Test loss: median and range of {len(SEEDS)} seeds", rows)


def _race(
    report: Report, problem: Problem, field: Sequence[Contestant]
) -> dict[str, list[Trial]]:
    runner = Runner(problem, report.out, report.progress)
    baseline = field[0].name
    rates, trials, steps = {}, {}, {}
    for contestant in field:
        report.note(f"{problem.name}: {contestant.name}")
        rate = rates[contestant] = runner.tune(contestant, SEARCH)
        trials[contestant.name] = runner.trials(contestant, rate, SEEDS)
        steps[contestant] = [
            _steps_needed(runner, contestant, rate, seed, target.loss())
            for seed, target in zip(SEEDS, trials[baseline], strict=True)
        ]
    seconds = runner.step_seconds(rates, rounds=10)
    missed = f"> {LONGEST * problem.steps}"
    report.table(
        problem.name,
        f"{problem.name}: {runner.parameters:,} parameters, {problem.steps} steps of "
        f"{problem.batch_size}; median and range of {len(SEEDS)} seeds",
        [
            {
                "Optimizer": c.name,
                "Rate": f"{rates[c]:g}",
                "Test loss": median_and_range(
                    (t.loss() for t in trials[c.name]), "#.4g"
                ),
                "Steps to AdamW's": median_and_range(steps[c], ".0f", missed),
                "Seconds": median_and_range(
                    (n * seconds[c.name] for n in steps[c]), ".1f"
                ),
                "Step time ÷ AdamW's": f"{seconds[c.name] / seconds[baseline]:.2f}",
            }
            for c in field
        ],
    )
    return trials


def _steps_needed(
    runner: Runner, contestant: Contestant, rate: float, seed: int, target: float
) -> float:
    def loss_after(steps: int) -> float:
        return runner.trials(contestant, rate, [seed], steps)[0].loss()

    return steps_to_target(loss_after, target, runner.problem.steps)

"""`curvopt bench rates`: how much a wrong learning rate costs."""

from itertools import product
from pathlib import Path

from curvopt.bench.problems import workloads
from curvopt.bench.racing import settings
from curvopt.bench.racing.contestants import named
from curvopt.bench.racing.runner import Runner
from curvopt.bench.reports.report import Report
from curvopt.bench.reports.tables import median_and_range
from curvopt.bench.suites.options import Data, Optimizers, Out, Size, Workloads
from curvopt.bench.suites.train import SEARCH, SEEDS


def rates(
    *,
    workload: Workloads = workloads.MAIN,
    optimizer: Optimizers = ("low_rank",),
    size: Size = "small",
    data: Data = (),
    out: Out = Path("results/train"),
) -> None:
    """The loss with a rate three times off its best. It shares `train`'s tuning."""
    problems, rows = [workloads.load(name, data, size) for name in workload], []
    with Report(out) as report:
        runners = [Runner(problem, report, out) for problem in problems]
        for runner, contestant in product(runners, named("adamw", *optimizer)):
            tuned, _, rate, _ = settings.tune(runner, contestant, SEARCH)
            row = {"Workload": runner.problem.name, "Optimizer": contestant.name}
            for label, factor in {"Rate ÷ 3": 1 / 3, "Tuned": 1, "Rate × 3": 3}.items():
                trials = runner.trials(tuned, float(f"{rate * factor:.3g}"), SEEDS)
                row[label] = median_and_range((t.loss() for t in trials), "#.4g")
            rows.append(row)
    report.table("rates", f"Test loss: median and range of {len(SEEDS)} seeds", rows)

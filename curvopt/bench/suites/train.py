"""`curvopt bench train`: steps and seconds to tuned AdamW's held-out loss."""

import math
from pathlib import Path

from cyclopts.types import PositiveInt

from curvopt.bench.problems import workloads
from curvopt.bench.racing import contestants, standings
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.tuning import Search
from curvopt.bench.reports import plots
from curvopt.bench.reports.report import Report
from curvopt.bench.suites.options import Data, Optimizers, Out, Size, Workloads

SEARCH, SEEDS = Search(trials=6), range(3)


def train(
    *,
    workload: Workloads = workloads.MAIN,
    optimizer: Optimizers = ("muon", "low_rank", "kronecker"),
    size: Size = "small",
    steps: PositiveInt | None = None,
    data: Data = (),
    out: Out = Path("results/train"),
) -> None:
    """Steps and seconds to tuned AdamW's held-out loss.

    Args:
      steps: The length of a run, in place of each workload's own.
    """
    problems = [workloads.load(name, data, size, steps) for name in workload]
    field = contestants.named("adamw", *optimizer)
    figure, axes = plots.panels(math.ceil(len(problems) / 2), min(len(problems), 2))
    with Report(out) as report:
        for problem, panel in zip(problems, axes.flat, strict=False):
            runner = Runner(problem, report, out)
            found = standings.measure(runner, field, SEARCH, SEEDS)
            report.table(
                problem.name,
                f"{problem.name}: {runner.parameters:,} parameters, {problem.steps} "
                f"steps of {problem.batch_size}; median and range of 3 seeds",
                standings.rows(found, problem.steps, "Test loss"),
            )
            curves = {standing.name: standing.trials[0].curve for standing in found}
            plots.losses(panel, problem.name, curves)
    report.plot("train", figure)

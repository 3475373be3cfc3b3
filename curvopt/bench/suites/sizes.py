"""`curvopt bench sizes`: how a gain over AdamW moves with width and batch size."""

from pathlib import Path

from cyclopts.types import PositiveInt

from curvopt.bench.errors import BenchError
from curvopt.bench.problems import workloads
from curvopt.bench.racing import contestants, standings
from curvopt.bench.racing.runner import Runner
from curvopt.bench.reports.report import Report
from curvopt.bench.reports.tables import median_and_range
from curvopt.bench.suites.options import Data, Optimizers, Out
from curvopt.bench.suites.train import SEARCH, SEEDS


def sizes(
    *,
    width: tuple[PositiveInt, ...] = (64, 128, 256, 512),
    batch: tuple[PositiveInt, ...] = (8, 32, 128),
    optimizer: Optimizers = ("low_rank",),
    steps: PositiveInt = 200,
    data: Data = (),
    out: Out = Path("results/sizes"),
) -> None:
    """How a gain over tuned AdamW moves with a transformer's width and batch size.

    Args:
      width: Each is run at the first batch size.
      batch: Sequences in a step. Each is run at the first width.
      steps: The length of a run.
    """
    if any(w % workloads.HEADS for w in width):
        raise BenchError(f"Each --width must be a multiple of {workloads.HEADS} heads.")
    cases = [(w, batch[0]) for w in width] + [(width[0], b) for b in batch[1:]]
    field, rows = contestants.named("adamw", *optimizer), []
    with Report(out) as report:
        for case in cases:
            runner = Runner(workloads.transformer(*case, steps, data), report, out)
            base, *others = standings.measure(runner, field, SEARCH, SEEDS)
            for found in others:
                pairs = zip(base.steps, found.steps, strict=True)
                gains = [theirs / ours for theirs, ours in pairs]
                cost = found.step_seconds / base.step_seconds
                rows.append(
                    {
                        "Width": case[0],
                        "Batch": case[1],
                        "Optimizer": found.name,
                        "Rate": found.rate,
                        "Times fewer steps": median_and_range(gains, ".2f"),
                        "Step time ÷ AdamW's": f"{cost:.2f}",
                        "Seconds ÷ AdamW's": f"{found.seconds / base.seconds:.2f}",
                    }
                )
    report.table("sizes", f"{steps} steps; median and range of 3 seeds", rows)

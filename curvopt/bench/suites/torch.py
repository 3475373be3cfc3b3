"""`curvopt bench torch`: the PyTorch classes beside PyTorch's own optimizers."""

from pathlib import Path
from typing import Literal, get_args

from cyclopts.types import PositiveInt

from curvopt.bench.errors import BenchError
from curvopt.bench.reports.report import Report
from curvopt.bench.suites.options import Data, Out

Group = Literal["step", "pinn", "scratch", "fine-tune"]
_EVALUATIONS = 3000


def torch(
    *groups: Group,
    steps: PositiveInt | None = None,
    seeds: PositiveInt = 3,
    device: Literal["cpu", "cuda"] = "cpu",
    data: Data = (),
    out: Out = Path("results/torch"),
) -> None:
    """curvopt.torch beside AdamW, Muon, SOAP and LBFGS. It needs its own extra.

    Args:
      groups: Which tables to make. By default, all. Fine-tuning downloads distilgpt2.
      steps: The length of a run, in place of each one's own.
      seeds: How many runs to make at the tuned rate.
      device: PyTorch's.
    """
    names = groups or get_args(Group)
    with Report(out) as report:
        for name in names:
            try:
                _run(report, name, steps, seeds, device, data)
            except ModuleNotFoundError as error:
                raise BenchError(
                    f"{error.name or 'torch'} is missing. In a clone of curvopt, run: "
                    'pip install ".[torch-bench]"'
                ) from error


def _run(
    report: Report, name: str, length: int | None, seeds: int, device: str, data: Data
) -> None:
    """Each group imports only what it uses, since these libraries load slowly."""
    if name == "step":
        from curvopt.bench.torch import steps

        steps.step_cost(report, steps.TREES, device)
    elif name == "pinn":
        from curvopt.bench.torch import poisson

        poisson.race(report, length or _EVALUATIONS, seeds, device)
    else:
        from curvopt.bench.torch import language

        task = language.TASKS[name]
        task = task._replace(steps=length or task.steps, device=device, folders=data)
        language.race(report, task, seeds)

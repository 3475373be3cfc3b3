"""`curvopt bench sketch`: the sketched radius against the exact one, in training."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import curvopt
from curvopt.bench.problems import structured, workloads
from curvopt.bench.racing.contestants import ROC
from curvopt.bench.racing.problem import Contestant, Problem
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.trainer import trainer
from curvopt.bench.reports.report import Report
from curvopt.bench.suites.options import Data, Out, Workloads
from curvopt.bench.suites.train import SEARCH


def sketch(
    *,
    workload: Workloads = workloads.MAIN,
    data: Data = (),
    out: Out = Path("results/train"),
) -> None:
    """The error of ROC's sketched radius. It shares its tuning with `train`."""
    problems, rows = [workloads.load(name, data) for name in workload], []
    with Report(out) as report:
        for problem in *problems, *structured.problems():
            [trial] = Runner(problem, report, out).tuned(ROC, SEARCH, [0])
            found = 100 * errors(problem, trial.rate)
            row = {
                "Problem": problem.name,
                "Steps within 10 %": f"{np.mean(found <= 10):.1%}",
                "Median error, %": f"{np.median(found):.1f}",
                "95th percentile, %": f"{np.percentile(found, 95):.1f}",
            }
            rows.append(row)
    report.table("sketch", "The sketched radius against the exact one", rows)


def errors(problem: Problem, rate: float) -> np.ndarray:
    """The sketched radius's relative error, at each step after the first."""

    def tracked(rate: optax.Schedule) -> optax.GradientTransformation:
        # With no ε, the tracker's radius is the exact value of ROC's estimate.
        roc = curvopt.roc(rate, eps=0, history="sketch")
        return optax.chain(curvopt.track_curvature(), roc)

    def error(params: Any, state: Any) -> jax.Array:
        found = curvopt.diagnostics(state)
        return found["roc/radius"] / found["curvature/radius"] - 1

    loop = trainer(problem, Contestant("tracked", tracked), error)
    return np.abs(np.concatenate([s.watched for s in loop(rate, problem.steps, 0)])[1:])

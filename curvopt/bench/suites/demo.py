"""`curvopt demo`: four optimizers on scikit-learn's digits."""

from pathlib import Path

from curvopt.bench.problems import workloads
from curvopt.bench.racing.contestants import named
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.tuning import Search
from curvopt.bench.reports import plots
from curvopt.bench.reports.report import Report
from curvopt.bench.reports.tables import median_and_range
from curvopt.bench.suites.options import Out


def demo(*, out: Out = Path("results/demo")) -> None:
    """Train a small Flax network with ROC, AngularGrad and Adam. Needs no download."""
    field = named("roc", "angulargrad-cos", "angulargrad-tan", "adam")
    with Report(out) as report:
        runner = Runner(workloads.digits(), report)
        runner.open(out, resume=False)
        trials = {c.name: runner.tuned(c, Search(trials=7), range(3)) for c in field}
    rows = [
        {
            "Optimizer": name,
            "Tuned rate": runs[0].rate,
            "Test loss": median_and_range((t.loss() for t in runs), ".3f"),
            "Test accuracy, %": median_and_range((t.accuracy() for t in runs), ".1f"),
        }
        for name, runs in trials.items()
    ]
    title = f"Digits after {runner.problem.steps} steps: median and range of 3 seeds"
    report.table("digits", title, rows)
    figure, [[panel]] = plots.panels(1, 1)
    curves = {name: runs[0].curve for name, runs in trials.items()}
    plots.losses(panel, "Digits, at each optimizer's tuned rate", curves)
    report.plot("digits", figure)

"""`curvopt demo`: four optimizers on scikit-learn's digits."""

from curvopt.bench import contestants, workloads
from curvopt.bench.report import Report, loss_curves, median_and_range, panels
from curvopt.bench.runner import Runner
from curvopt.bench.tuning import Search

CONTESTANTS = (
    contestants.ROC,
    contestants.ANGULAR_COS,
    contestants.ANGULAR_TAN,
    contestants.ADAM,
)


def run(report: Report) -> None:
    """Tunes each optimizer's rate alike, and reports three seeds on test data."""
    runner = Runner(workloads.digits(), report.out, report.progress, resume=False)
    trials = {}
    for contestant in CONTESTANTS:
        report.note(f"Tuning and training {contestant.name}")
        rate = runner.tune(contestant, Search(trials=7))
        trials[contestant.name] = runner.trials(contestant, rate, seeds=range(3))
    report.table(
        "digits",
        f"Digits after {runner.problem.steps} steps: median and range of 3 seeds",
        [
            {
                "Optimizer": name,
                "Tuned rate": runs[0].rate,
                "Test loss": median_and_range((t.loss() for t in runs), ".3f"),
                "Test accuracy, %": median_and_range(
                    (t.accuracy() for t in runs), ".1f"
                ),
            }
            for name, runs in trials.items()
        ],
    )
    figure, axes = panels(1, 1)
    loss_curves(axes[0, 0], "Digits, at each optimizer's tuned rate", trials)
    report.plot("digits", figure)

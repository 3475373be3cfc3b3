"""`curvopt bench fit`: evaluations and seconds to a target, on the full batch."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, get_args

import jax
from cyclopts.types import PositiveInt

from curvopt.bench.baselines.solvers import (
    LBFGSB,
    LBFGSB_100,
    OPTAX_LBFGS,
    SOLVERS,
    STRONGEST,
)
from curvopt.bench.errors import BenchError
from curvopt.bench.problems import convex, cutest, pinns
from curvopt.bench.racing.budgets import SOLVED
from curvopt.bench.racing.contestants import QUASI_NEWTON
from curvopt.bench.racing.problem import Contestant, Problem
from curvopt.bench.racing.results import NUMBER, Results
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.trial import Trial
from curvopt.bench.racing.tuning import Search
from curvopt.bench.reports import plots
from curvopt.bench.reports.report import Report
from curvopt.bench.reports.tables import median_and_range
from curvopt.bench.suites.options import Data, Out

Group = Literal["regressions", "pinns", "large", "cutest", "cutest-bounded"]
FIELD = QUASI_NEWTON, *SOLVERS
COLLECTIONS = {
    "cutest": (QUASI_NEWTON, *STRONGEST),
    "cutest-bounded": (QUASI_NEWTON, LBFGSB, LBFGSB_100),
}
# Many rates may end on the same loss, so the best need have no worse one beside it.
SEARCH = Search(trials=5, ratio=10, score=lambda trial: (trial.lowest,), strict=False)


def fit(
    *groups: Group,
    problem: tuple[str, ...] = (),
    evaluations: PositiveInt | None = None,
    data: Data = (),
    out: Out = Path("results/fit"),
) -> None:
    """quasi_newton beside SciPy, Optax, Optimistix and tuned Adam, on the full batch.

    Args:
      groups: Which problems to run. By default, all. CUTEst needs its own extra.
      problem: Run only these, by their names in the tables. By default, all.
      evaluations: The budget of a run, in place of each problem's own.
    """

    def chosen(problems: Iterable[Problem]) -> list[Problem]:
        if not (kept := [p for p in problems if not problem or p.name in problem]):
            raise BenchError("--problem must name a problem of each group that runs.")
        return [dataclasses.replace(p, steps=evaluations or p.steps) for p in kept]

    names = groups or get_args(Group)
    # Missing data should stop the command before any work is done.
    large = [convex.mnist_softmax(data)] if "large" in names else []
    with Report(out) as report:
        with jax.enable_x64(True):
            if "regressions" in names:
                regressions(report, chosen(convex.regressions()))
            if "pinns" in names:
                timed(
                    report,
                    "pinns",
                    chosen(p.problem() for p in pinns.standard()),
                    LBFGSB_100,
                    range(3),
                )
        if large:
            large.append(convex.deblurring())
            timed(report, "large", chosen(large), OPTAX_LBFGS, [0])
        for name in filter(COLLECTIONS.__contains__, names):
            with jax.enable_x64(True):
                choice = Results(out / f"{name}-gradient-seconds.json")
                problems = cutest.problems(choice, bounded=name != "cutest")
                collection(report, name, chosen(problems), COLLECTIONS[name])


def regressions(report: Report, problems: Sequence[Problem]) -> None:
    """Reports the evaluations that solve each problem."""
    rows = {solver: {"Solver": solver.name} for solver in FIELD}
    for problem in problems:
        runner = Runner(problem, report, report.out)
        for solver, count in _to_solve(runner, FIELD).items():
            rows[solver][problem.name] = median_and_range([count], ".0f")
    title = f"Evaluations to solve; a dash is more than {problems[0].steps:,}"
    report.table("regressions", title, list(rows.values()))


def timed(
    report: Report, name: str, problems: Sequence, baseline: Contestant, seeds: Sequence
) -> None:
    """Reports the evaluations and seconds to the baseline's final loss."""
    figure, axes = plots.panels(1, len(problems))
    for problem, panel in zip(problems, axes.flat, strict=True):
        runner, rows = Runner(problem, report, report.out), []
        fits = _fits(runner, FIELD, seeds)
        # A thirtieth of the budget is timed, but enough to fill L-BFGS's history.
        budget = min(max(problem.steps // 30, 30), problem.steps)
        rates = {solver: runs[0].rate for solver, runs in fits.items()}
        seconds = runner.step_seconds(rates, rounds=3, steps=budget)
        for solver, runs in fits.items():
            pairs = zip(runs, fits[baseline], strict=True)
            counts = [run.first_at(target.lowest) for run, target in pairs]
            times = (count * seconds[solver] for count in counts)
            row = {
                "Solver": solver.name,
                "Evaluations": median_and_range(counts, ".0f"),
                "Seconds": median_and_range(times, ".2f"),
                "Final loss": f"{statistics.median(r.lowest for r in runs):.6g}",
            }
            if "error" in runs[0].held_out["test"]:
                errors = (run.held_out["test"]["error"] or math.inf for run in runs)
                row["Final error"] = median_and_range(errors, ".1e")
            rows.append(row)
        title = (
            f"{problem.name}: {runner.parameters:,} parameters; to the loss of "
            f"{baseline.name} after {problem.steps:,} evaluations"
        )
        report.table(problem.name, title, rows)
        curves = {solver.name: runs[0].curve for solver, runs in fits.items()}
        plots.losses(panel, problem.name, curves, "evaluations", "lowest loss")
    report.plot(name, figure)


def collection(
    report: Report, name: str, problems: Sequence[Problem], field: Sequence[Contestant]
) -> None:
    """Reports how many problems each solver solves, and its gain over L-BFGS-B."""
    counts = {}
    for problem in report.track(problems, description="CUTEst"):
        counts[problem] = _to_solve(Runner(problem, report, report.out / name), field)
        # Nothing compiled for this problem is of use for the next.
        jax.clear_caches()

    def cell(solver: Contestant, group: Sequence[Problem]) -> str:
        if not group or any(solver not in counts[p] for p in group):
            return ""
        solved = sum(math.isfinite(counts[p][solver]) for p in group)
        # A failure costs twice the budget.
        gain = statistics.geometric_mean(
            min(counts[p][LBFGSB], 2 * p.steps) / min(counts[p][solver], 2 * p.steps)
            for p in group
        )
        return f"{solved}, {gain:.2f}"

    def solved_by_both(solver: Contestant) -> list[Problem]:
        pairs = {
            p: counts[p].get(solver, math.inf) + counts[p][LBFGSB] for p in problems
        }
        return [p for p in problems if math.isfinite(pairs[p])]

    shared = [p for p in problems if len(counts[p]) == len(field)]
    rows = [
        {
            "Solver": solver.name,
            f"All ({len(problems)})": cell(solver, problems),
            f"Run by all ({len(shared)})": cell(solver, shared),
            "Solved by L-BFGS-B too": cell(solver, solved_by_both(solver)),
        }
        for solver in field
    ]
    report.table(name, f"{name}: problems solved, and the gain over L-BFGS-B", rows)


def _fits(
    runner: Runner, field: Sequence, seeds: Sequence
) -> dict[Contestant, list[Trial]]:
    able = (solver for solver in field if runner.parameters <= solver.most_variables)
    return {solver: runner.tuned(solver, SEARCH, seeds) for solver in able}


def _to_solve(runner: Runner, field: Sequence[Contestant]) -> dict[Contestant, float]:
    fits, initial = _fits(runner, field, [0]), runner.untrained("test", 0)["loss"]
    start = runner.results.recall("start", lambda: initial, NUMBER | None)
    best = min(run.lowest for [run] in fits.values())
    target = -math.inf if start is None else best + SOLVED * (start - best)
    return {solver: run.first_at(target) for solver, [run] in fits.items()}

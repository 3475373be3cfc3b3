"""`curvopt demo`: train, minimise and fit, beside the usual tools."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from curvopt.bench.baselines import calls, fitters, solvers
from curvopt.bench.problems import convex, spectra, workloads
from curvopt.bench.racing import budgets, contestants, standings, timing
from curvopt.bench.racing.results import Results
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.tuning import Search
from curvopt.bench.reports import plots, tables
from curvopt.bench.reports.report import Report
from curvopt.bench.suites.options import Out

_TITLE = (
    "Seconds to the same answer, after compilation. Training is to tuned AdamW's test "
    "loss, on one seed; a dash did not get there."
)


class _Finish(NamedTuple):
    """One contestant's outcome.

    Attributes:
      loss: Where it ends. For training, after all of AdamW's steps.
      seconds: To the job's target, or infinity.
      first_call: Its seconds, most of which are compilation.
    """

    loss: float
    seconds: float
    first_call: float


def demo(*, out: Out = Path("results/demo")) -> None:
    """Train, minimise and fit, beside AdamW and SciPy. It takes about a minute."""
    jobs = {
        "Train": (_train, "an autoencoder of patches of photographs"),
        "Minimise": (_minimise, "a logistic loss on unscaled data"),
        "Fit": (_fit, "ten peaks to 20,000 simulated points"),
    }
    results, found = Results(out / "demo.json", resume=False), {}
    with Report(out) as report:
        for place, (job, (run, subject)) in enumerate(jobs.items(), 1):
            report.note(f"{place} of {len(jobs)}. {job} {subject}")
            with report.task(job):
                found[job] = run(report)
            results.record(job, {name: x._asdict() for name, x in found[job].items()})
    rows = [row for job, finishes in found.items() for row in _rows(job, finishes)]
    report.table("demo", _TITLE, rows)
    figure, [axes] = plots.panels(1, len(jobs), size=(4.2, 2.8))
    for panel, (job, finishes) in zip(axes, found.items(), strict=True):
        seconds = {name: finish.seconds for name, finish in finishes.items()}
        ours = {"low_rank", "minimize", "least_squares"}
        plots.bars(panel, f"{job}\n{jobs[job][1]}", seconds, ours)
    figure.suptitle("Time to the same answer, after compilation", weight="bold")
    report.plot("demo", figure)


def _train(report: Report) -> dict[str, _Finish]:
    """`low_rank` runs as the manual advises, and the others are tuned."""
    adamw, low_rank, *published = contestants.named(
        "adamw", "low_rank-untuned", "roc", "angulargrad-cos"
    )
    field = adamw, dataclasses.replace(low_rank, name="low_rank"), *published
    runner = Runner(workloads.patches(), report)
    first = [runner.first_step(contestant)[1] for contestant in field]
    found = standings.measure(runner, field, Search(trials=5), [0], rounds=5)
    return {
        s.name: _Finish(s.loss, s.seconds, t) for s, t in zip(found, first, strict=True)
    }


@jax.enable_x64(True)
def _minimise(report: Report) -> dict[str, _Finish]:
    """Each gets the least budget with which it reaches the minimum."""
    problem = dataclasses.replace(convex.regressions()[0], steps=300)
    every = calls.timed(problem, optax.tree.size(problem.init(0)), batched=False)
    field = {peer.name: every[peer.name] for peer in (solvers.BFGS, solvers.LBFGSB_100)}
    field["minimize"] = every["minimize, eager"]
    first = {name: timing.seconds(functools.partial(f, 1)) for name, f in field.items()}
    enough = budgets.just_enough(problem, field)
    return _timed(enough, lambda params: problem.loss(params, problem.train), first)


@jax.enable_x64(True)
def _fit(report: Report) -> dict[str, _Finish]:
    """Each stops by itself. SciPy's is `curve_fit`'s method, with JAX's Jacobian."""
    start, data = spectra.drawn(*spectra.SIZES["large"])

    def residuals(params: Any, data: tuple) -> Any:
        return spectra.predicted(params, data[0]) - data[1]

    field = {
        fitter.name: functools.partial(
            fitter.make(residuals, fitters.USUAL), start, data
        )
        for fitter in (fitters.SCIPY_LM, fitters.OURS)
    }
    first = timing.interleaved(field, 1, 0)
    return _timed(
        field, lambda fit: np.sum(residuals(fit.params, data) ** 2) / 2, first
    )


def _timed(
    field: Mapping[str, Callable], loss: Callable, first: Mapping[str, float]
) -> dict[str, _Finish]:
    seconds = timing.interleaved(field, 3, 0, timing.steady_seconds)
    return {
        n: _Finish(float(loss(call())), seconds[n], first[n])
        for n, call in field.items()
    }


def _rows(job: str, finishes: Mapping[str, _Finish]) -> list[dict[str, str]]:
    """The quickest first. The peer is whichever was entered first."""
    peer = next(iter(finishes.values())).seconds
    return [
        {
            "Job": job,
            "Optimizer": name,
            "Loss": f"{finish.loss:#.5g}",
            "Seconds": tables.significant(finish.seconds) if reached else "–",
            "Speed-up": f"{peer / finish.seconds:.1f}" if reached else "–",
            "First call, s": f"{finish.first_call:.1f}",
        }
        for name, finish in sorted(finishes.items(), key=lambda item: item[1].seconds)
        for reached in [math.isfinite(finish.seconds)]
    ]

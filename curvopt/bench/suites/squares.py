"""`curvopt bench squares`: how often `least_squares` is right, and how soon."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import numpy as np
from cyclopts.types import PositiveInt

import curvopt
from curvopt.bench.baselines import fitters
from curvopt.bench.baselines.fitters import Fitter
from curvopt.bench.problems import curves
from curvopt.bench.racing import budgets, timing
from curvopt.bench.racing.results import NUMBER, Results
from curvopt.bench.reports.report import Report
from curvopt.bench.suites import solve
from curvopt.bench.suites.options import Data, Out

Group = Literal["nist", "curves", "seconds"]
_CERTIFIED_DIGITS = 11
# A solver that takes fits in turn is timed on so many, and its time is scaled up.
_IN_TURN = 100


def squares(
    *groups: Group,
    fits: PositiveInt = 1000,
    nlsq: bool = False,
    data: Data = (),
    out: Out = Path("results/squares"),
) -> None:
    """curvopt.least_squares beside SciPy and Optimistix, on NIST's and other fits.

    Args:
      groups: Which tables to make. By default, all.
      fits: How many to check. The timings take 10 times as many fits, and 1,000 times
        as many points.
      nlsq: Race NLSQ too, which needs its own extra.
    """
    names, field = groups or get_args(Group), [fitters.OURS, *fitters.PEERS]
    field += [fitters.NLSQ] * nlsq
    sets = [curves.nist(name, data) for name in curves.NIST] if "nist" in names else []
    with Report(out) as report, jax.enable_x64(True):
        if sets:
            certified(report, sets, field)
        if "curves" in names:
            solvers = {f.name: (functools.partial(_rows, f), "float64") for f in field}
            single: solve.Field = {
                f"{field[0].name}, float32": (solvers[field[0].name][0], "float32")
            }
            solve.accuracy(
                report, "curves", solve.drawn(fits), single | solvers, "Jacobians"
            )
        if "seconds" in names:
            seconds(report, field, fits)


def certified(report: Report, sets: Sequence[curves.Fits], field: list[Fitter]) -> None:
    """Reports the digits that agree with NIST's, and the Jacobians that they took."""
    results, rows = Results(report.out / "nist.json", sets=len(sets)), []

    def outcomes(fitter: Fitter, fits: curves.Fits) -> list:
        found = jax.device_get(
            _rows(fitter, fits, fits.starts, fits.data, fitters.PATIENT)
        )
        return np.transpose(
            [_digits(fits.errors(found.params)), found.jacobians]
        ).tolist()

    for fitter in report.track(field, description="NIST"):
        digits, jacobians = np.concatenate(
            [
                results.recall(
                    f"{fitter.name}, {fits.name}",
                    functools.partial(outcomes, fitter, fits),
                    [[NUMBER] * 2, ...],
                )
                for fits in sets
            ]
        ).T
        row = {"Solver": fitter.name, "Right to 6 digits": np.sum(digits >= 6)}
        row |= {
            "Mean digits": f"{digits.mean():.1f}",
            "Jacobians": f"{jacobians.sum():,.0f}",
        }
        rows.append(row | {"Median Jacobians": f"{np.median(jacobians):.0f}"})
    report.table("nist", f"NIST: {len(digits)} runs", rows)
    errors = {
        fits.name: results.recall(
            f"errors, {fits.name}", functools.partial(error_digits, fits), NUMBER
        )
        for fits in sets
    }
    worst = sorted(errors, key=errors.__getitem__)[:3]
    rows = [{"Set": name, "Digits": f"{errors[name]:.1f}"} for name in worst]
    report.table("errors", "The least exact of least_squares' standard errors", rows)


def error_digits(fits: curves.Fits) -> float:
    """Those in which every standard error agrees with NIST's, from both starts."""

    def errors(start: Any, data: tuple) -> jax.Array:
        found = curvopt.least_squares(
            fits.residuals, start, args=(data,), covariance=True
        )
        return found.standard_errors

    found = jax.vmap(errors)(fits.starts, fits.data)
    return float(_digits(np.abs(found / np.asarray(fits.deviations) - 1).max()))


def seconds(report: Report, field: list[Fitter], count: int) -> None:
    """Reports the time of whole calls that stop by themselves."""
    fits = curves.generated("ringing", 10 * count, 3, orders=0)
    long = curves.generated("ringing", 1, 3, orders=0, points=1000 * count)
    cases = {
        "One fit of 50 points": (fits, 0),
        f"{10 * count:,} such fits": (fits, None),
        f"One fit of {1000 * count:,} points": (long, 0),
    }
    results = Results(report.out / "seconds.json", fits=count)
    rows: dict[str, dict] = {}
    for name, case in report.track(cases.items(), description="seconds"):
        measure = functools.partial(_timed, field, *case)
        for label, time, right in results.recall(
            name, measure, [[str, NUMBER, NUMBER], ...]
        ):
            missed = f" ({right:.1%} right)" * (right < budgets.MOST)
            rows.setdefault(label, {"Solver": label})[name] = (
                f"{1e3 * time:,.{2 * (time < 0.1)}f}{missed}"
            )
    report.table("seconds", "Milliseconds, after compilation", list(rows.values()))


def _rows(
    fitter: Fitter,
    fits: curves.Fits,
    starts: Any,
    data: tuple,
    effort: fitters.Effort = fitters.TIGHT,
) -> Any:
    return fitter.for_each_row(fits.residuals, effort)(starts, data)


def _digits(errors: Any) -> np.ndarray:
    least = 10.0**-_CERTIFIED_DIGITS
    return -np.log10(np.clip(np.nan_to_num(errors, nan=1), least, 1))


def _timed(field: list[Fitter], fits: curves.Fits, row: int | None) -> list:
    """Each solver's seconds and share of right fits, for one row or for all."""
    model = fits.model

    def residuals(params: jax.Array, data: tuple) -> jax.Array:
        return model(params, data[0]) - data[1]

    calls: dict[str, Any] = {}
    rows: dict[str, Any] = {}
    for fitter in field:
        chosen: Any = (
            slice(None if fitter.traceable else _IN_TURN) if row is None else row
        )
        given = jax.tree.map(lambda x, i=chosen: x[i], (fits.starts, fits.data[:2]))
        given = jax.device_put(given) if fitter.traceable else given
        forms: dict[str, Any]
        if row is None:
            forms = {fitter.name: fitter.for_each_row(residuals, fitters.USUAL)}
        else:
            forms = {fitter.name: fitter.make(residuals, fitters.USUAL)}
            if fitter.traceable:
                forms[f"{fitter.name}, eager"] = forms[fitter.name]
                forms[fitter.name] = jax.jit(forms[fitter.name])
        calls |= {name: functools.partial(f, *given) for name, f in forms.items()}
        rows |= dict.fromkeys(forms, chosen)
    found = []
    for name, time in timing.interleaved(calls, 3, 0, timing.steady_seconds).items():
        own = fits._replace(
            answers=fits.answers[rows[name]], scales=fits.scales[rows[name]]
        )
        right = own.errors(calls[name]().params) < solve.RIGHT["float64"]
        scale = len(fits.starts) / right.size if row is None else 1
        found.append((name, time * scale, right.mean()))
    return found

"""`curvopt bench solve`: how often `minimize` is right, and how soon."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from cyclopts.types import PositiveInt

import curvopt
from curvopt.bench.baselines import calls
from curvopt.bench.problems import convex, curves, functions, shapes
from curvopt.bench.racing import budgets, timing
from curvopt.bench.racing.problem import Contestant, Problem, fit_problem
from curvopt.bench.racing.results import NUMBER, Results
from curvopt.bench.reports.report import Report
from curvopt.bench.suites.options import Data, Out
from curvopt.core.trees import Tree

Group = Literal["curves", "nist", "seconds", "compile"]
# By label: a function of the fits, their starts and their data, and its dtype.
Field = dict[str, tuple[Callable, str]]
# The relative error of a param that is right.
RIGHT = {"float64": 1e-6, "float32": 1e-3}


def solve(
    *groups: Group,
    fits: PositiveInt = 1000,
    data: Data = (),
    out: Out = Path("results/solve"),
) -> None:
    """curvopt.minimize beside SciPy, Optax and Optimistix, as whole calls.

    Args:
      groups: Which tables to make. By default, all.
      fits: How many curve fits to solve at once.
    """
    names = groups or get_args(Group)
    nist = [curves.nist(name, data) for name in curves.NIST] if "nist" in names else []
    with Report(out) as report:
        if "curves" in names:
            accuracy(report, "curves", drawn(fits), field(list(RIGHT)))
        if nist:
            accuracy(report, "nist", nist, field(["float64"]))
        if "seconds" in names:
            with jax.enable_x64(True):
                seconds(report, _timed_problems(fits))
        if "compile" in names:
            compilation(report, "leaves-250")


def drawn(count: int) -> list[curves.Fits]:
    """About so many generated fits, shared among the models."""
    each = math.ceil(count / len(curves.GENERATED))
    return [curves.generated(name, each, seed=2) for name in curves.GENERATED]


def field(dtypes: Sequence[str]) -> Field:
    """`minimize` in each of these, and SciPy's solvers."""
    return {f"minimize, {dtype}": (_minimize, dtype) for dtype in dtypes} | {
        solver.name: (functools.partial(_by_scipy, solver), "float64")
        for solver in calls.SCIPY
    }


def accuracy(
    report: Report,
    name: str,
    sets: Sequence[curves.Fits],
    field: Field,
    counted: str = "evaluations",
) -> None:
    """Reports the fits that are right, and the successes at no stationary point."""
    results = Results(
        report.out / f"{name}.json", fits=sum(len(s.starts) for s in sets)
    )

    def outcomes(fits: curves.Fits, solver: Callable, dtype: str) -> list:
        with jax.enable_x64(dtype == "float64"):
            given = optax.tree.cast((fits.starts, fits.data), dtype)
            found, success, evaluations = jax.device_get(solver(fits, *given))
        right = fits.errors(found) < RIGHT[dtype]
        false = success & ~right
        false &= ~fits.stationary(found) if false.any() else False
        return np.transpose([right, success, false, evaluations]).tolist()

    rows = []
    for label, entry in report.track(field.items(), description=name):
        form = [[int] * 4, ...]
        right, success, false, evaluations = np.concatenate(
            [
                results.recall(
                    f"{label}, {s.name}", functools.partial(outcomes, s, *entry), form
                )
                for s in sets
            ]
        ).T
        row = {"Solver": label, "Right": right.sum(), "Successes": success.sum()}
        row["False successes"] = false.sum()
        rows.append(row | {f"Median {counted}": f"{np.median(evaluations):.0f}"})
    report.table(name, f"{name}: {len(right):,} fits", rows)


def seconds(report: Report, problems: Sequence[tuple[Problem, bool]]) -> None:
    """Reports the time of a call whose budget is just enough to solve each problem."""
    results, rows = Results(report.out / "seconds.json"), []
    for problem, batched in report.track(problems, description="seconds"):
        measure = functools.partial(_seconds_to_solve, problem, batched)
        found = dict(results.recall(problem.name, measure, [[str, NUMBER], ...]))
        peers = {k: v for k, v in found.items() if not k.startswith("minimize")}
        fastest = min(peers, key=peers.__getitem__, default="none")
        ours, eager = (found.get(k, math.nan) for k in ("minimize", "minimize, eager"))
        scipy = min((v for k, v in peers.items() if "SciPy" in k), default=math.nan)
        theirs = peers.get(fastest, math.nan)
        times = {"minimize, jit": ours, "eager": eager, "Best of SciPy": scipy}
        times |= {
            "optax.lbfgs": peers.get("optax.lbfgs", math.nan),
            "Fastest peer": theirs,
        }
        cells = {k: f"{1e3 * v:.3g}" for k, v in times.items()} | {"Which": fastest}
        cells["jit ÷ fastest"] = f"{ours / theirs:.2f}"
        cells = {k: "–" if v == "nan" else v for k, v in cells.items()}
        rows.append({"Problem": problem.name} | cells)
    report.table("seconds", "Milliseconds to solve, after compilation", rows)


def compilation(report: Report, tree: str) -> None:
    """Reports the seconds to trace and compile one step, from given gradients."""
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes.TREES[tree]()]

    def compiled(tx: optax.GradientTransformationExtraArgs) -> None:
        def step(params: Tree, state: Tree, grads: Tree, value: float) -> Tree:
            updates, state = tx.update(grads, state, params, value=value)
            return optax.apply_updates(params, updates), state

        jax.clear_caches()
        state = jax.eval_shape(tx.init, params)
        jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params, 1.0).compile()

    field = {"Adam": optax.adam(1e-3), "quasi_newton": curvopt.quasi_newton()}
    times = timing.interleaved(
        {k: functools.partial(compiled, tx) for k, tx in field.items()}, 3, 0
    )
    Results(report.out / "compile.json", resume=False).record(tree, times)
    rows = [{"Optimizer": name, "Seconds": f"{t:.2f}"} for name, t in times.items()]
    report.table("compile", f"{tree}: seconds to compile a step", rows)


def _by_scipy(solver: Contestant, fits: curves.Fits, *given: Tree) -> tuple:
    return calls.by_scipy(solver, fits.loss, *given)


def _minimize(fits: curves.Fits, starts: jax.Array, data: tuple) -> tuple:
    one = jax.vmap(lambda start, data: curvopt.minimize(fits.loss, start, args=(data,)))
    result = jax.jit(one)(starts, data)
    return result.params, result.success, result.evaluations


def _seconds_to_solve(problem: Problem, batched: bool) -> list[tuple[str, float]]:
    """For each solver that gets there within the problem's budget."""
    start = problem.init(0)
    size = start.shape[1] if batched else optax.tree.size(start)
    timed = budgets.just_enough(problem, calls.timed(problem, size, batched), batched)
    return list(timing.interleaved(timed, 3, 0, timing.steady_seconds).items())


def _timed_problems(count: int) -> list[tuple[Problem, bool]]:
    """Each with whether it is a batch. Units are plain, so that peers can cope."""
    fits, valley = (
        curves.generated("ringing", count, 2, orders=0),
        functions.rosenbrock(),
    )

    def curve(name: str, rows: int | slice) -> Problem:
        return fit_problem(
            name,
            lambda seed: jnp.asarray(fits.starts[rows]),
            lambda params, data: {"loss": fits.loss(params, data)},
            500,
            tuple(part[rows] for part in fits.data),
        )

    singles = [
        fit_problem("rosenbrock: 2", valley.init, valley.metrics, 500),
        curve("curve fit: 5", 0),
    ]
    cancer, *_, digits = convex.regressions()
    photos = (convex.deblurring(side, np.float64) for side in (40, 100))
    for problem in cancer, digits, *photos:
        name = f"{problem.name}: {optax.tree.size(problem.init(0)):,}"
        singles.append(dataclasses.replace(problem, name=name, steps=1000))
    return [
        *((p, False) for p in singles),
        (curve(f"{count:,} curve fits", slice(None)), True),
    ]

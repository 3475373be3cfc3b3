"""`compare`."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

from curvopt.bench.racing import entrants, fingerprints, schedule, splits, standings
from curvopt.bench.racing.comparison import SUMMARY, Comparison
from curvopt.bench.racing.problem import Contestant, Metrics, Problem, keywords
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.tuning import Search
from curvopt.bench.reports.report import Report
from curvopt.core import checks
from curvopt.core.precision import at_full_precision
from curvopt.core.trees import Tree

# A user's loss may be in any units, so the grid may grow by a factor of 3¹⁸.
_EXTENSIONS = 18
_SCALAR = "a function to a real scalar, or with `residuals=True` to residuals"
_CALLS = "compare calls `loss(params, batch)`, or `loss(params)` without `batches`."


def compare(
    loss: Callable[..., Any],
    params: Any,
    batches: Any = None,
    optimizers: Any = None,
    *,
    residuals: bool = False,
    steps: int = 500,
    batch_size: int | None = None,
    validation: Any = None,
    test: Any = None,
    trials: int = 6,
    seeds: int = 3,
    progress: bool = True,
    out: str | os.PathLike | None = None,
) -> Comparison:
    """Tunes optimizers alike on your problem, and races them to the first one's loss.

    It trains each optimizer 15 to 30 times, for `steps` steps each time.

    Args:
      loss: `loss(params, batch)`, or `loss(params)` if there are no batches. It
        gives a scalar, or a tuple that starts with one, and must work under jit.
      params: The initial params, or a function that makes them from an integer seed.
      batches: A list or an iterable of batches, or with `batch_size` a tree of whole
        arrays. None, or a list of one, makes it a full-batch problem.
      optimizers: A list, or a dict by name. A function of the learning rate, such as
        `optax.adamw`, is tuned. So are the other settings of AdamW and of ours. A
        finished transformation runs as it is. By default: L-BFGS on a full batch,
        AdamW, Muon, and those of ours that suit the problem.
      residuals: Whether `loss` gives residuals instead, as for `least_squares`. The
        loss is then half the sum of their squares, and `gauss_newton` can enter.
      steps: The length of a run. Use the length that you would train for.
      batch_size: The examples in a batch, if `batches` is whole arrays.
      validation: The data that chooses the rates, in the form of `batches`. By
        default, a random tenth of those.
      test: The data that is reported, likewise.
      trials: The rates tried for each optimizer: at least 5. More are tried if the
        best lies at an edge.
      seeds: Runs at each tuned rate. They differ in the order of the data, and in
        the params if those are a function. Runs that cannot differ are made once.
      progress: Whether to show progress.
      out: A folder that keeps each finished trial, so that the same call resumes.
        One with the trials of a different call is refused.

    Returns:
      The result. Print it, or leave it at the end of a notebook cell.

    Examples:
      >>> import curvopt, jax.numpy as jnp, optax
      >>> loss = lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2
      >>> field = [optax.adam, curvopt.quasi_newton]
      >>> result = curvopt.bench.compare(
      ...     loss, jnp.array([-1.2, 1.0]), optimizers=field, steps=100, progress=False
      ... )
      >>> result.standings["quasi_newton"].loss < 1e-9
      True
      >>> print(result.code("quasi_newton"))
      tx = curvopt.quasi_newton()  # pass value=loss; end with curvopt.best_params
    """
    check_count = functools.partial(checks.check_count, hint="")
    check_count("steps", steps, least=2)
    check_count("trials", trials, least=5)
    check_count("seeds", seeds, least=1)
    if batch_size is not None:
        check_count("batch_size", batch_size, least=1)
    seeded = checks.is_function(params)
    init = params if seeded else lambda seed: params
    with _explained("compare calls a function in `params` with an integer seed."):
        start = init(0)
    checks.check_inexact("params", start)
    field = None if optimizers is None else entrants.entrants(optimizers)

    def output(params: Tree, batch: Any) -> Any:
        with _explained(_CALLS):
            return loss(params) if batches is None else loss(params, batch)

    def metrics(params: Tree, batch: Any) -> Metrics:
        value = output(params, batch)
        if residuals:
            return {"loss": optax.tree.norm(value, squared=True) / 2}
        value = value[0] if isinstance(value, tuple) else value
        checks.check_scalar("loss", value, jnp.floating, _SCALAR)
        return {"loss": value}

    probe = jax.jit(jax.value_and_grad(lambda p, batch: metrics(p, batch)["loss"]))
    given = {"validation": validation, "test": test}
    sets = splits.split(batches, batch_size, steps, given, lambda b: probe(start, b))
    problem = Problem("compare", init, metrics, int(steps), *sets)
    if residuals:
        problem = replace(problem, residuals=output)
    if not problem.noisy:
        problem = replace(problem, metrics=at_full_precision(metrics))
    field = field or entrants.defaults(start, not problem.noisy, residuals)
    runs = tuple(range(seeds if seeded or problem.noisy else 1))

    runner = Runner(problem, Report(quiet=not progress))
    for split in problem.held_out:
        if not math.isfinite(value := runner.untrained(split, 0)["loss"]):
            raise ValueError(
                f"The loss at the initial params is {value}, so nothing can be "
                "trained. Check `params` and the data."
            )
    remarks, first_steps = zip(*(_tried_out(runner, c) for c in field), strict=True)
    if out is not None:
        setup = fingerprints.of_race(runner, field, runs) | {"trials": int(trials)}
        runner.open(Path(out).expanduser(), flag="`out`", **setup)
    search = Search(trials, extensions=_EXTENSIONS, final_seeds=runs)
    with runner.report:
        found = standings.measure(runner, list(field), search, runs)
    summary = {
        "steps": problem.steps,
        "full_batch": not problem.noisy,
        "standings": list(map(asdict, found)),
        "code": {
            s.name: _filled_in(line, s, steps) + remark
            for s, line, remark in zip(found, field.values(), remarks, strict=True)
        },
        "first_step_seconds": {
            s.name: t for s, t in zip(found, first_steps, strict=True)
        },
    }
    runner.results.record(SUMMARY, summary)
    return Comparison(runner.results.text())


def _filled_in(line: str, standing: standings.Standing, steps: int) -> str:
    line = line.replace(entrants.SETTINGS, ", ".join(keywords(standing.settings)))
    return line.replace(entrants.RATE, schedule.code(standing.rate or 0, steps))


def _tried_out(runner: Runner, contestant: Contestant) -> tuple[str, float]:
    """Meets its errors before any time is spent.

    It gives the remark for its code, and the seconds of a first step that compiles.
    """
    note = f"compare was trying out {contestant.name!r}."
    if contestant.rate is not None:
        note += (
            " A function in `optimizers` is given a schedule as its first argument. "
            "If it takes only a number, call it yourself and pass the result."
        )
    if runner.problem.residuals is None:
        note += " It gets `residual_fn` only with `residuals=True`."
    with _explained(note):
        state, seconds = runner.first_step(contestant)
    return entrants.remark(state), seconds


@contextlib.contextmanager
def _explained(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise

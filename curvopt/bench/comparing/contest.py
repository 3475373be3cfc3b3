"""`compare`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp
import optax

from curvopt.bench import report, standings
from curvopt.bench.comparing import data, entrants
from curvopt.bench.comparing.comparison import SUMMARY, Comparison
from curvopt.bench.problem import Metrics, Problem
from curvopt.bench.runner import Runner
from curvopt.bench.tuning import Search
from curvopt.core import checks
from curvopt.core.trees import Tree

_WARMUP_SHARE = 20
# A first rate of zero is 0/0 to optimizers that find their own scale.
_FIRST_RATE = 0.01


def compare(
    loss: Callable[..., Any],
    params: Any,
    batches: Any = None,
    optimizers: Any = None,
    *,
    steps: int = 500,
    batch_size: int | None = None,
    validation: Any = None,
    test: Any = None,
    trials: int = 6,
    seeds: int = 3,
    progress: bool = True,
) -> Comparison:
    """Tunes optimizers alike on your problem, and races them to the first one's loss.

    It trains each optimizer about 15 times, for `steps` steps each time.

    Args:
      loss: `loss(params, batch)`, or `loss(params)` if there are no batches. It
        gives a scalar, or a tuple that starts with one, and must work under jit.
      params: The initial params, or a function that makes them from an integer seed.
      batches: A list or an iterable of batches, or with `batch_size` a tree of whole
        arrays. None, or a list of one, makes it a full-batch problem.
      optimizers: A list, or a dict by name. A function of the learning rate, such as
        `optax.adamw`, is tuned. A finished transformation runs as it is. By default:
        AdamW, and those of ours that suit the problem.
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

    sets = data.split(
        batches, batch_size, steps, {"validation": validation, "test": test}
    )
    metrics = _metrics(loss if batches is not None else lambda p, _: loss(p))
    problem = Problem("compare", init, metrics, int(steps), *sets, schedule=_schedule)
    field = field or entrants.entrants(entrants.defaults(start, not problem.noisy))

    console = report.console(quiet=not progress)
    runner = Runner(problem, None, report.progress_bars(console))
    _check_loss(runner)
    field = [_tried_out(runner, entrant) for entrant in field]
    runs = tuple(range(seeds if seeded or problem.noisy else 1))
    search = Search(trials, extensions=18, final_seeds=runs)
    with runner.progress:
        found = standings.measure(
            runner,
            [entrant.contestant for entrant in field],
            search,
            runs,
            console.print,
        )
    summary = {
        "steps": problem.steps,
        "full_batch": not problem.noisy,
        "standings": list(map(asdict, found)),
        "code": {
            standing.name: entrant.code(_schedule_code(standing.rate, problem.steps))
            for standing, entrant in zip(found, field, strict=True)
        },
    }
    runner.results.record(SUMMARY, summary)
    return Comparison(runner.results.text())


def _schedule(count: jax.Array, steps: jax.Array) -> jax.Array:
    """Optax's own, so that the line to paste is short, and repeats the run."""
    shape = optax.warmup_cosine_decay_schedule(_FIRST_RATE, 1, 1 / _WARMUP_SHARE, 1)
    return shape(count / steps)


def _schedule_code(rate: float | None, steps: int) -> str:
    warmup = f"{steps / _WARMUP_SHARE:.12g}"
    first = f"{_FIRST_RATE * (rate or 0):.3g}"
    return f"optax.warmup_cosine_decay_schedule({first}, {rate}, {warmup}, {steps})"


def _metrics(loss: Callable[[Tree, Any], Any]) -> Callable[[Tree, Any], Metrics]:
    def metrics(params: Tree, batch: Any) -> Metrics:
        value = loss(params, batch)
        value = value[0] if isinstance(value, tuple) else value
        checks.check_scalar("loss", value, jnp.floating, "a function to a real scalar")
        return {"loss": value}

    return metrics


def _check_loss(runner: Runner) -> None:
    for split in runner.problem.held_out:
        with _explained(
            "compare calls `loss(params, batch)`, or `loss(params)` if there are no "
            "`batches`."
        ):
            value = runner.untrained(split, seed=0)
        if not math.isfinite(value):
            raise ValueError(
                f"The loss at the initial params is {value}, so nothing can be "
                "trained. Check `params` and the data."
            )


def _tried_out(runner: Runner, entrant: entrants.Entrant) -> entrants.Entrant:
    """Meets its errors before any time is spent, and sees what state it keeps."""
    note = f"compare was trying out {entrant.contestant.name!r}."
    if entrant.contestant.rate is not None:
        note += (
            " A function in `optimizers` is given a schedule as its first argument. "
            "If it takes only a number, call it yourself and pass the result."
        )
    with _explained(note):
        stretch = next(runner.trainer(entrant.contestant).run(0.0, 1, seed=0))
    return entrant.with_remark(stretch.state)


@contextlib.contextmanager
def _explained(note: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise

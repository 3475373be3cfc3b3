"""`curvopt bench sketch`: the sketched radius against the exact one, in training."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import curvopt
from curvopt.bench.contestants import ROC
from curvopt.bench.problem import Contestant, Problem, warmup_then_decay
from curvopt.bench.report import Report
from curvopt.bench.runner import Runner
from curvopt.bench.suites import train
from curvopt.bench.trainer import Trainer

# With no ε, the tracker's radius is the exact value of the one that ROC estimates.
_OBSERVED = Contestant(
    "ROC sketch, tracked",
    lambda rate: optax.chain(
        curvopt.track_curvature(), curvopt.roc(rate, eps=0, history="sketch")
    ),
    ROC.rate,
)


def sparse_embedding() -> Problem:
    """Fits the 64 rows of a 20,000-row table that a Zipf law picks for each step."""
    tokens = np.random.default_rng(0).zipf(1.2, 20_000) % 20_000
    return _regression("sparse-embedding", (20_000, 32), tokens, 64, lambda w, x: w[x])


def rank_one() -> Problem:
    """Fits a matrix to one example a step, so that each gradient has rank one."""
    inputs = np.random.default_rng(0).random((1000, 512), np.float32)
    return _regression("rank-one", (512, 512), inputs, 1, lambda w, x: x @ w)


def one_column() -> Problem:
    """The same, with each gradient all in one column, as a softmax's nearly is."""
    inputs = np.random.default_rng(0).random((1000, 2048), np.float32)

    def predict(w: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.sum(x * w[:, x[:, :128].argmax(-1)].T, -1)

    return _regression("one-column", (2048, 128), inputs, 1, predict)


def errors(problem: Problem, rate: float) -> np.ndarray:
    """The sketched radius's relative error, at each step after the first."""

    def error(params: Any, state: Any) -> jax.Array:
        found = curvopt.diagnostics(state)
        return found["roc/radius"] / found["curvature/radius"] - 1

    stretches = Trainer(problem, _OBSERVED, error).run(rate, problem.steps, seed=0)
    return np.abs(np.concatenate([stretch.watched for stretch in stretches])[1:])


def run(report: Report, workloads: Sequence[Problem]) -> None:
    """Trains each problem once, at exact ROC's tuned rate."""
    rows = []
    for problem in (*workloads, sparse_embedding(), rank_one(), one_column()):
        report.note(problem.name)
        rate = Runner(problem, report.out, report.progress).tune(ROC, train.SEARCH)
        found = 100 * errors(problem, rate)
        rows.append(
            {
                "Problem": problem.name,
                "Steps within 10 %": f"{np.mean(found <= 10):.1%}",
                "Median error, %": f"{np.median(found):.1f}",
                "95th percentile, %": f"{np.percentile(found, 95):.1f}",
            }
        )
    report.table("sketch", "The sketched radius against the exact one", rows)


def _regression(
    name: str,
    shape: tuple[int, int],
    inputs: np.ndarray,
    batch_size: int,
    predict: Callable[[jax.Array, jax.Array], jax.Array],
) -> Problem:
    examples, validation, test = jax.device_put(np.split(inputs, [-200, -100]))
    return Problem(
        name,
        init=lambda seed: jax.random.normal(jax.random.key(seed), shape),
        metrics=lambda w, batch: {"loss": optax.l2_loss(predict(w, batch) - 1).mean()},
        steps=500,
        train=examples,
        batch_size=batch_size,
        held_out={"validation": validation, "test": test},
        schedule=warmup_then_decay,
    )

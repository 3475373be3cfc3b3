"""Regressions whose gradients are sparse or of rank one, which is hard on a sketch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from curvopt.bench.racing.problem import Problem


def problems() -> list[Problem]:
    """With gradients in 64 rows of a table, of rank one, and in one column."""
    rng = np.random.default_rng
    tokens = rng(0).zipf(1.2, 20_000) % 20_000
    narrow, wide = (rng(0).random((1000, n), np.float32) for n in (512, 2048))

    def one_column(w: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.sum(x * w[:, x[:, :128].argmax(-1)].T, -1)

    return [
        _problem("sparse-embedding", (20_000, 32), tokens, 64, lambda w, x: w[x]),
        _problem("rank-one", (512, 512), narrow, 1, lambda w, x: x @ w),
        _problem("one-column", (2048, 128), wide, 1, one_column),
    ]


def _problem(
    name: str, shape: tuple, inputs: np.ndarray, batch_size: int, predict: Callable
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
    )

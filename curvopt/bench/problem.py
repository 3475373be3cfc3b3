"""What is raced: a problem, and the optimizers that contest it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from curvopt.core.trees import Tree

Metrics = Mapping[str, jax.Array]


class Batches(tuple):
    """Ready-made batches, which may differ in shape. One alone is the full batch."""


def constant(count: jax.Array, steps: jax.Array) -> float:
    """The full rate throughout."""
    return 1.0


def warmup_then_decay(count: jax.Array, steps: jax.Array) -> jax.Array:
    """Up to the full rate over the first twentieth of a run, then down to zero."""
    progress = (count + 0.5) / steps
    return jnp.minimum(progress / 0.05, (1 - progress) / 0.95)


@dataclass(frozen=True, eq=False)
class Problem:
    """A loss to minimise.

    Attributes:
      name: Names its trials and its result file.
      init: Makes the initial params from a seed.
      metrics: Maps params and a batch to scalars. "loss" is the one minimised.
      steps: The length of a run.
      train: Arrays with examples along the first axis, `Batches`, or None for a
        plain function.
      batch_size: Examples in a step. Each of `Batches` counts as one.
      held_out: The "validation" and "test" data: one batch each, or `Batches`.
      schedule: The rate's multiplier, from the steps taken and the run's length.
      tolerance: If set, a run ends at the first loss below it.
    """

    name: str
    init: Callable[[int], Tree]
    metrics: Callable[[Tree, Any], Metrics]
    steps: int
    train: Tree = None
    batch_size: int = 0
    held_out: Mapping[str, Tree] = field(
        default_factory=lambda: {"validation": None, "test": None}
    )
    schedule: Callable[[jax.Array, jax.Array], Any] = constant
    tolerance: float | None = None

    def loss(self, params: Tree, batch: Any) -> jax.Array:
        """The metric that is minimised."""
        return self.metrics(params, batch)["loss"]

    @property
    def examples(self) -> int:
        """The size of the training set."""
        ready_made = isinstance(self.train, Batches)
        return len(self.train if ready_made else jax.tree.leaves(self.train)[0])

    @property
    def noisy(self) -> bool:
        """Whether a step sees only part of the training set."""
        return self.train is not None and self.batch_size < self.examples

    @property
    def epoch_steps(self) -> int:
        """Whole batches in one pass over the training set."""
        return self.examples // self.batch_size

    def order(self, seed: int, steps: int) -> np.ndarray:
        """Each step's example indices, shuffled anew for each epoch."""
        if self.train is None:
            return np.zeros((steps, 0), np.int32)
        rng = np.random.default_rng(seed)
        epochs = [
            rng.permutation(self.examples)[: self.epoch_steps * self.batch_size]
            for _ in range(-(-steps // self.epoch_steps))
        ]
        return np.reshape(epochs, (-1, self.batch_size))[:steps].astype(np.int32)


@dataclass(frozen=True, eq=False)
class Contestant:
    """An optimizer with all but its learning rate fixed.

    Attributes:
      name: Its label in tables, plots and result files.
      build: Makes the transformation from a rate or a schedule.
      rate: Where tuning starts, or None if `build` ignores the rate.
    """

    name: str
    build: Callable[[optax.ScalarOrSchedule], optax.GradientTransformation]
    rate: float | None

"""What is raced: a problem, and the optimizers that contest it."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from curvopt.core.precision import at_full_precision
from curvopt.core.trees import Tree

Metrics = Mapping[str, jax.Array]


class Batches(tuple):
    """Ready-made batches, which may differ in shape. One alone is the full batch."""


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
      scheduled: Whether the rate warms up and decays, or else is constant.
      tolerance: If set, a run ends at the first loss below it.
      is_fit: Whether `steps` counts evaluations on all of `train`, a line search's
        too. A fit is judged by its lowest loss.
      bounds: A fit's (lower, upper), if it has any.
      traceable: Whether `metrics` works under jit, as it does unless it is PyTorch's.
      residuals: If the loss is half a sum of squares, maps params and a batch to those.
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
    scheduled: bool = True
    tolerance: float | None = None
    is_fit: bool = False
    bounds: tuple | None = None
    traceable: bool = True
    residuals: Callable[[Tree, Any], Tree] | None = None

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
            for _ in range(math.ceil(steps / self.epoch_steps))
        ]
        return np.reshape(epochs, (-1, self.batch_size))[:steps].astype(np.int32)


def fit_problem(
    name: str, init: Callable, metrics: Callable, evaluations: int, data: Tree = None
) -> Problem:
    """A full-batch fit, which is tested on the data that it minimises."""
    data = jax.device_put(data)
    metrics = at_full_precision(metrics)
    return Problem(
        name, init, metrics, evaluations, data, 0, {"test": data}, is_fit=True
    )


@dataclass(frozen=True, eq=False)
class Contestant:
    """An optimizer, and what may be tuned in it.

    Attributes:
      name: Its label in tables, plots and result files.
      build: Makes the optimizer from a rate or a schedule.
      rate: Where tuning starts, or None if `build` ignores the rate.
      loop: Makes the `Loop` that runs it on a problem, if not the training loop.
      most_variables: Past this size its steps take too long to run.
      choices: Keywords of `build` that a race tunes, with the values that it tries.
        It starts from the first of each.
      untuned: Whether it runs at `rate`, as a user would who follows the manual.
    """

    name: str
    build: Callable[..., Any]
    rate: float | None = None
    loop: Callable[[Problem, "Contestant"], Any] | None = None
    most_variables: float = math.inf
    choices: Mapping[str, tuple] = field(default_factory=dict)
    untuned: bool = False

    def having(self, settings: Mapping[str, Any]) -> "Contestant":
        """With these keywords fixed, and named in its label."""
        if not settings:
            return self
        name = ", ".join([self.name, *keywords(settings)])
        build = functools.partial(self.build, **settings)
        return replace(self, name=name, build=build, choices={})


def keywords(settings: Mapping[str, Any]) -> list[str]:
    """Each setting as it is written in a call."""
    return [f"{key}={value!r}" for key, value in settings.items()]

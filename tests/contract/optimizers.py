"""The optimizers under contract. A new one joins with one line in `OPTIMIZERS`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import optax

import curvopt


@dataclass(frozen=True)
class Optimizer:
    """A builder, with a rate at which it solves the suite's problems.

    Attributes:
      traits: Any of "norms" (it sums across leaves, and takes `axis_name`),
        "whole" (it refuses hand-split params) and "copies" (it needs temporaries).
    """

    builder: Callable
    rate: float
    options: dict = field(default_factory=dict)
    traits: str = ""

    def __call__(self, learning_rate=None, **options):
        rate = self.rate if learning_rate is None else learning_rate
        return self.builder(rate, **self.options | options)

    def injected(self, **settings):
        return partial(
            optax.inject_hyperparams(self.builder, **settings),
            self.rate,
            **self.options,
        )


def tracked(learning_rate, b2=0.999, eps=1e-8, weight_decay=0.0, axis_name=None):
    """The tracker takes no steps, so it is tested in front of something that does."""
    return optax.chain(
        curvopt.track_curvature(axis_name=axis_name),
        curvopt.angulargrad(learning_rate, b2=b2, eps=eps, weight_decay=weight_decay),
    )


OPTIMIZERS = {
    "roc": Optimizer(curvopt.roc, 0.003, traits="norms"),
    "roc-leaf": Optimizer(
        curvopt.roc, 0.003, {"granularity": "leaf", "nesterov": True}, "norms"
    ),
    "roc-element": Optimizer(curvopt.roc, 0.003, {"granularity": "element"}),
    "roc-sketch": Optimizer(curvopt.roc, 0.003, {"history": "sketch"}, "norms whole"),
    "angulargrad-cos": Optimizer(curvopt.angulargrad, 0.01),
    "angulargrad-tan": Optimizer(curvopt.angulargrad, 0.01, {"variant": "tan"}),
    "track_curvature": Optimizer(tracked, 0.01, traits="norms copies"),
}

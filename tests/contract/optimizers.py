"""The optimizers under contract. A new one joins with one line in `OPTIMIZERS`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import optax
import pytest

import curvopt


@dataclass(frozen=True)
class Optimizer:
    """A builder, with a rate at which it solves the suite's problems.

    Attributes:
      traits: Any of "norms" (it sums across leaves, and takes `axis_name`),
        "whole" (it refuses hand-split params), "copies" (it needs temporaries),
        "factors" (it takes matrix products of its leaves),
        "search" (it has no rate, ε or decay, and wants the full batch),
        "residuals" (it reads those, and not the gradients),
        "dense" (it is for small problems) and
        "slow" (it compiles for long, or is a variant of another, so only CI runs it).
    """

    builder: Callable
    rate: float | None
    options: dict = field(default_factory=dict)
    traits: str = ""

    def __call__(self, learning_rate=None, **options):
        return self.builder(**self._arguments(learning_rate, **options))

    def injected(self, **settings):
        whole_numbers = [k for k, v in self.options.items() if type(v) is int]
        builder = optax.inject_hyperparams(self.builder, whole_numbers, **settings)
        return lambda **options: builder(**self._arguments(None, **options))

    def _arguments(self, learning_rate, **options):
        if "search" in self.traits:
            options.pop("weight_decay", None)
            # The tolerance stands in for ε, as a number that may be traced.
            return {"tolerance": options.pop("eps", 0.0)} | self.options | options
        rate = self.rate if learning_rate is None else learning_rate
        return {"learning_rate": rate} | self.options | options


def needs_a_rate(optimizer):
    if "search" in optimizer.traits:
        pytest.skip("it has no rate, ε or decay")


def tracked(learning_rate, b2=0.999, eps=1e-8, weight_decay=0.0, axis_name=None):
    """The tracker takes no steps, so it is tested in front of something that does."""
    return optax.chain(
        curvopt.track_curvature(axis_name=axis_name),
        curvopt.angulargrad(learning_rate, b2=b2, eps=eps, weight_decay=weight_decay),
    )


def needs_gradients(optimizer):
    if "residuals" in optimizer.traits:
        pytest.skip("gauss_newton does not read the gradients")


def bowl_residuals(params):
    """They vanish at the bottom of the bowl."""
    shifts = [
        x.astype(jnp.promote_types(x.dtype, "float32")) - 1
        for x in jax.tree.leaves(params)
    ]
    return [jnp.where(jnp.isfinite(d), d + jnp.arcsinh(d.real) / 2, 0) for d in shifts]


def fitting(tolerance=0.0):
    """gauss_newton, on the bowl's residuals unless it is given others."""
    tx = curvopt.gauss_newton(tolerance=tolerance)
    update = functools.partial(tx.update, residual_fn=bowl_residuals)
    return optax.GradientTransformationExtraArgs(tx.init, update)


OPTIMIZERS = {
    "roc": Optimizer(curvopt.roc, 0.003, traits="norms"),
    "roc-leaf": Optimizer(
        curvopt.roc, 0.003, {"granularity": "leaf", "nesterov": True}, "norms slow"
    ),
    "roc-element": Optimizer(curvopt.roc, 0.003, {"granularity": "element"}, "slow"),
    "roc-sketch": Optimizer(
        curvopt.roc, 0.003, {"history": "sketch"}, "norms whole slow"
    ),
    "angulargrad-cos": Optimizer(curvopt.angulargrad, 0.01),
    "angulargrad-tan": Optimizer(curvopt.angulargrad, 0.01, {"variant": "tan"}, "slow"),
    "track_curvature": Optimizer(tracked, 0.01, traits="norms copies slow"),
    "kronecker": Optimizer(
        curvopt.kronecker,
        0.01,
        {"block_size": 28, "refresh_every": 4},
        "whole copies factors slow",
    ),
    "low_rank": Optimizer(curvopt.low_rank, 0.005, {"rank": 3}, "whole copies factors"),
    "quasi_newton-dense": Optimizer(
        curvopt.quasi_newton,
        None,
        {"memory": 2},
        "norms whole copies search dense slow",
    ),
    "quasi_newton-limited": Optimizer(
        curvopt.quasi_newton,
        None,
        {"model": "limited", "memory": 8},
        "norms copies search slow",
    ),
    "gauss_newton": Optimizer(
        fitting, None, traits="whole copies search residuals dense slow"
    ),
}

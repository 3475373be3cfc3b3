"""A plain Optax loop that records every call, and a problem to run it on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import curvopt

CURVATURES = np.geomspace(1, 1e3, 12)
ROTATION = np.linalg.qr(np.random.default_rng(0).standard_normal((12, 12)))[0]
TARGET = np.linspace(1, 2, 12)


def ravine(x, target=TARGET):
    return jnp.sum(CURVATURES * (ROTATION @ (x - target)) ** 2) / 2


class Run(NamedTuple):
    params: Any
    state: Any
    path: Any
    bests: Any
    reports: dict

    @property
    def best(self):
        return self.bests[-1]

    def __call__(self, quantity):
        return np.asarray(self.reports[f"quasi_newton/{quantity}"])


def run(tx, loss, params, calls, state=None, announce=lambda call: False):
    """`loss` takes the params, and the call's number if it has a `call` argument."""
    timed = "call" in loss.__code__.co_varnames

    def step(carry, call):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params, *[call] * timed)
        updates, state = tx.update(
            grads,
            state,
            params,
            value=value,
            objective_changed=announce(call),
        )
        record = params, curvopt.best_params(state), curvopt.diagnostics(state)
        return (optax.apply_updates(params, updates), state), record

    params = jnp.asarray(params)
    start = params, tx.init(params) if state is None else state
    end, records = jax.lax.scan(step, start, jnp.arange(calls))
    return Run(*end, *records)


def first(flags):
    assert np.any(flags)
    return int(np.argmax(flags))

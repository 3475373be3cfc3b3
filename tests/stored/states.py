"""The checkpoints that each release stores, made with public names alone.

With a release importable, `python tests/stored/states.py VERSION` writes its archive.
A released archive is never replaced.
"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from flax import serialization

import curvopt

STEPS_BEFORE, STEPS_AFTER = 6, 2


def small():
    kernel = jnp.sin(jnp.arange(1.0, 21) ** 2).reshape(5, 4)
    return {"w": 3 * kernel, "b": jnp.arange(3.0)}


def mixed():
    return small() | {"half": jnp.full(2, 0.1, jnp.bfloat16), "z": jnp.array([2j, -1])}


def sketchable():
    """Few distinct values, so that the archive is small."""
    return {"w": jnp.tile(jnp.array([-1.0, 0.5]), (256, 32)), "b": jnp.arange(3.0)}


def partitioned():
    return small() | {"w": nn.Partitioned(small()["w"], ("fsdp", None))}


def wrapped():
    injected = optax.inject_hyperparams(curvopt.angulargrad)(0.01)
    groups = {"w": optax.MultiSteps(curvopt.roc(0.1), 2), "b": injected}
    return optax.apply_if_finite(optax.partition(groups, {"w": "w", "b": "b"}), 3)


KRONECKER = curvopt.kronecker(0.01, block_size=3, refresh_every=5)
LOW_RANK = curvopt.low_rank(0.01, rank=2)
CASES = {
    "roc": (curvopt.roc(0.1, weight_decay=0.1), mixed),
    "roc-leaf": (curvopt.roc(0.1, granularity="leaf", nesterov=True), small),
    "roc-element": (curvopt.roc(0.1, granularity="element"), mixed),
    "roc-sketch": (curvopt.roc(0.1, history="sketch"), sketchable),
    "angulargrad-cos": (curvopt.angulargrad(0.01), mixed),
    "angulargrad-tan": (curvopt.angulargrad(0.01, variant="tan"), small),
    "track_curvature": (optax.chain(curvopt.track_curvature(), optax.sgd(0.1)), small),
    "kronecker": (KRONECKER, mixed),
    "kronecker-partitioned": (KRONECKER, partitioned),
    "low_rank": (LOW_RANK, mixed),
    "low_rank-partitioned": (LOW_RANK, partitioned),
    "quasi_newton": (curvopt.quasi_newton(), small),
    "quasi_newton-dense": (curvopt.quasi_newton(memory=2), small),
    "quasi_newton-limited": (curvopt.quasi_newton(model="limited"), small),
    "quasi_newton-partitioned": (curvopt.quasi_newton(), partitioned),
    "gauss_newton": (curvopt.gauss_newton(), small),
    "wrapped": (wrapped(), small),
}


def loss(params):
    squares = [jnp.abs(leaf - 1) ** 2 for leaf in jax.tree.leaves(params)]
    return sum(jnp.sum(s / 4 + 1.5 * jnp.sqrt(1 + s)) for s in squares)


def residuals(params):
    return jax.tree.map(lambda x: jnp.sinh(4 * (x - 1)), params)


def fresh(name):
    tx, make_params = CASES[name]
    return {"params": make_params(), "state": tx.init(make_params())}


def resumed(name, checkpoint, steps):
    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        grads = optax.tree.conj(grads)
        updates, state = CASES[name][0].update(
            grads, state, params, value=value, residual_fn=residuals
        )
        return {"params": optax.apply_updates(params, updates), "state": state}

    for _ in range(steps):
        checkpoint = step(**checkpoint)
    return checkpoint


def write(folder):
    saved = {name: resumed(name, fresh(name), STEPS_BEFORE) for name in CASES}
    later = {name: resumed(name, saved[name], STEPS_AFTER)["params"] for name in CASES}
    (folder / "pickle").write_bytes(pickle.dumps(jax.device_get(saved)))
    (folder / "flax").write_bytes(serialization.to_bytes(saved))
    (folder / "later").write_bytes(pickle.dumps(jax.device_get(later)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", saved)
    # Orbax only looks for this file, in which it wrote the scratch folder's name.
    (folder / "orbax" / "commit_success.txt").write_text("")


if __name__ == "__main__":
    archive = Path(__file__).with_name(sys.argv[1]) / "states.zip"
    archive.parent.mkdir(exist_ok=True)
    archive.touch(exist_ok=False)
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        shutil.make_archive(archive.with_suffix(""), "zip", scratch)

"""`curvopt bench step`: the time and memory of one step, beside `optax.adam`."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from curvopt.bench.problems import shapes
from curvopt.bench.racing import contestants, timing
from curvopt.bench.racing.problem import Contestant
from curvopt.bench.racing.results import NUMBER, Results
from curvopt.bench.reports.report import Report
from curvopt.bench.suites.options import Optimizers, Out
from curvopt.core.trees import Tree

Dtype = Literal["float32", "bfloat16"]
Interface = Literal["jit", "eager", "flax", "sharded"]
# Small trees are timed more often, since one of their steps is within the noise.
_PARAMETERS_TIMED, _ROUNDS = 500_000_000, (7, 100)
_LEAF_COST = 50_000  # The overhead of a leaf, in parameters.


def step(
    *,
    tree: tuple[shapes.Name, ...] = ("mlp", "resnet50", "gpt2", "leaves-1000"),
    dtype: tuple[Dtype, ...] = get_args(Dtype),
    interface: tuple[Interface, ...] = get_args(Interface),
    optimizer: Optimizers = ("roc", "roc-sketch", "angulargrad-cos"),
    out: Out = Path("results/step"),
) -> None:
    """Time, state, temporaries and compile time of one step, beside optax.adam.

    Args:
      tree: The parameter shapes. "gpt2" needs about 16 GB of memory.
      dtype: Of the params and gradients.
      interface: How the step is called. On a CPU, "sharded" uses two devices.
    """
    # It is too late, and needless, where the caller has set JAX's devices up.
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", 2)
    results = Results(out / "step.json", devices=jax.device_count())
    field, rows = contestants.named("adam", *optimizer), []
    names = [contestant.name for contestant in field]
    with Report(out) as report:
        for case in report.track(list(itertools.product(tree, dtype, interface))):
            report.note(label := ", ".join(case))
            compiled = [] if "eager" in case else ["compile_seconds", "temporary_bytes"]
            costs = ["seconds", "state_bytes", "param_bytes", *compiled]
            form = dict.fromkeys(names, dict.fromkeys(costs, NUMBER))
            key = ", ".join([label, *names])
            found = results.recall(key, partial(_measure, field, *case), form)
            rows += [_row(label, name, found[name], found["Adam"]) for name in names]
    report.table("step", "One optimizer step, and its ratio to Adam's", rows)


def _measure(
    field: Sequence[Contestant], tree: str, dtype: str, interface: str
) -> dict:
    # Otherwise an earlier case's traces would shorten this one's compile times.
    jax.clear_caches()
    rng = np.random.default_rng(0)
    params, grads = (
        {
            f"leaf{i}": (size * rng.standard_normal(shape, np.float32)).astype(dtype)
            for i, shape in enumerate(shapes.TREES[tree]())
        }
        for size in (0.1, 0.01)
    )
    place = partial(jax.tree.map, partial(_placed, sharded=interface == "sharded"))
    grads, calls, costs = place(grads), {}, {}
    for c in field:
        tx = c.build(1e-3)
        calls[c.name], costs[c.name] = _stepper(tx, place(params), grads, interface)
    work = optax.tree.size(params) + _LEAF_COST * len(params)
    rounds = int(np.clip(_PARAMETERS_TIMED // work, *_ROUNDS))
    seconds = timing.interleaved(calls, rounds)
    return {name: costs[name] | {"seconds": seconds[name]} for name in calls}


def _placed(leaf: np.ndarray, sharded: bool) -> jax.Array:
    """A copy, which steps may donate. If sharded, a matrix's last axis is split."""
    mesh = Mesh(jax.devices(), ("devices",))
    split = leaf.ndim > 1 and leaf.shape[-1] % mesh.size == 0
    spec = (
        PartitionSpec(*[None] * (leaf.ndim - 1), "devices")
        if split
        else PartitionSpec()
    )
    return jax.device_put(leaf.copy(), NamedSharding(mesh, spec) if sharded else None)


def _stepper(
    tx: Any, params: Tree, grads: Tree, interface: str
) -> tuple[Callable, dict]:
    """A call that applies the same gradients each time, and its costs but for time."""

    def apply(carry: Any, grads: Tree) -> Any:
        if interface == "flax":
            return carry.apply_gradients(grads=grads)
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    flax = TrainState.create(apply_fn=None, params=params, tx=tx)
    carry = flax if interface == "flax" else (params, flax.opt_state)
    advance: Any = apply if interface == "eager" else jax.jit(apply, donate_argnums=0)
    trees = {"state_bytes": flax.opt_state, "param_bytes": params}
    costs = {k: sum(x.nbytes for x in jax.tree.leaves(v)) for k, v in trees.items()}
    if interface != "eager":
        start = time.perf_counter()
        memory = advance.lower(carry, grads).compile().memory_analysis()
        costs["compile_seconds"] = time.perf_counter() - start
        costs["temporary_bytes"] = memory.temp_size_in_bytes

    def call() -> Any:
        nonlocal carry
        return (carry := advance(carry, grads))

    return call, costs


def _row(case: str, name: str, costs: dict, adam: dict) -> dict[str, str]:
    def beside_adam(key: str, unit: float) -> str:
        value = np.format_float_positional(
            costs[key] / unit, 3, fractional=False, trim="-"
        )
        return f"{value} ({costs[key] / adam[key]:.2f})"

    compiled = "compile_seconds" in costs
    temporaries = costs.get("temporary_bytes", 0) / costs["param_bytes"]
    return {
        "Case": case,
        "Optimizer": name,
        "Time, ms": beside_adam("seconds", 1e-3),
        "State, MB": beside_adam("state_bytes", 1e6),
        "Temporaries ÷ params": f"{temporaries:.3f}" if compiled else "",
        "Compile, s": beside_adam("compile_seconds", 1) if compiled else "",
    }

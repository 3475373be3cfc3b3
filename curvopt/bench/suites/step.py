"""`curvopt bench step`: the time and memory of one step, beside `optax.adam`."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal, get_args

import jax
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

from curvopt.bench.problems import shapes
from curvopt.bench.racing import contestants, devices, timing
from curvopt.bench.racing.problem import Contestant
from curvopt.bench.racing.results import NUMBER, Results
from curvopt.bench.reports import tables
from curvopt.bench.reports.report import Report
from curvopt.bench.suites.options import Optimizers, Out
from curvopt.core.trees import Tree

Dtype = Literal["float32", "bfloat16"]
Interface = Literal["jit", "eager", "vmap", "flax", "nnx", "sharded"]
# Small trees are timed more often, since one of their steps is within the noise.
_PARAMETERS_TIMED, _ROUNDS = 500_000_000, (7, 100)
_LEAF_COST = 50_000  # The overhead of a leaf, in parameters.
_MEMBERS = 2  # Under vmap.
# These compile in parts, so they have no one figure for temporaries.
_IN_PARTS = "eager", "nnx"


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
      interface: How the step is called. "flax" is Linen's TrainState, and "vmap" takes
        two models. On a CPU, "sharded" uses two devices.
    """
    results = Results(out / "step.json", devices=devices.at_least_two())
    field, rows = contestants.named("adam", *optimizer), []
    names = [contestant.name for contestant in field]
    with Report(out) as report:
        for case in report.track(list(itertools.product(tree, dtype, interface))):
            report.note(label := ", ".join(case))
            form = dict.fromkeys(names, _form(case[-1]))
            key = ", ".join([label, *names])
            found = results.recall(key, partial(_measure, field, *case), form)
            rows += [_row(label, name, found[name], found["Adam"]) for name in names]
    report.table("step", "One optimizer step, and its ratio to Adam's", rows)


def _form(interface: str) -> dict:
    """Of a stored record. Files from 0.2.0 have no first call for eager steps."""
    compiled = NUMBER | EllipsisType if interface in _IN_PARTS else NUMBER
    always = dict.fromkeys(["seconds", "state_bytes", "param_bytes"], NUMBER)
    return always | dict.fromkeys(["compile_seconds", "temporary_bytes"], compiled)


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
    place = partial(jax.tree.map, partial(_placed, interface=interface))
    grads, calls, costs = place(grads), {}, {}
    for c in field:
        tx = c.build(1e-3)
        calls[c.name], costs[c.name] = _stepper(tx, place(params), grads, interface)
    work = optax.tree.size(params) + _LEAF_COST * len(params)
    rounds = int(np.clip(_PARAMETERS_TIMED // work, *_ROUNDS))
    seconds = timing.interleaved(calls, rounds)
    return {name: costs[name] | {"seconds": seconds[name]} for name in calls}


def _placed(leaf: np.ndarray, interface: str) -> jax.Array:
    """A copy, which steps may donate."""
    if interface == "sharded":
        return (devices.split if leaf.ndim > 1 else devices.replicated)(leaf.copy())
    return jax.device_put(
        np.stack([leaf] * _MEMBERS) if interface == "vmap" else leaf.copy()
    )


def _stepper(
    tx: Any, params: Tree, grads: Tree, interface: str
) -> tuple[Callable, dict]:
    """A call that applies the same gradients each time, and its costs but for time."""

    def apply(carry: Any, grads: Tree) -> Any:
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    advance: Any
    carry: Any
    jit = partial(jax.jit, donate_argnums=0)
    match interface:
        case "flax":
            carry = TrainState.create(apply_fn=None, params=params, tx=tx)
            carry = carry.replace(step=np.int32(0))
            advance = jit(lambda state, grads: state.apply_gradients(grads=grads))
        case "nnx":
            carry, grads, advance = _in_nnx(tx, params, grads)
        case "vmap":
            carry, advance = (params, jax.vmap(tx.init)(params)), jit(jax.vmap(apply))
        case _:
            carry = params, tx.init(params)
            advance = apply if interface == "eager" else jit(apply)

    def call() -> Any:
        nonlocal carry
        return (carry := advance(carry, grads))

    own, held = (sum(x.nbytes for x in jax.tree.leaves(t)) for t in (params, carry))
    costs: dict = {"state_bytes": held - own, "param_bytes": own}
    costs["compile_seconds"] = timing.seconds(call)
    if interface not in _IN_PARTS:
        memory = advance.lower(carry, grads).compile().memory_analysis()
        costs["temporary_bytes"] = memory.temp_size_in_bytes
    return call, costs


def _in_nnx(tx: Any, params: Tree, grads: Tree) -> tuple[Tree, Tree, Callable]:
    """A model with its optimizer, its gradients, and a step that updates the pair."""
    model, slopes = (nnx.Dict(jax.tree.map(nnx.Param, t)) for t in (params, grads))

    @nnx.jit(donate_argnums=0)
    def update(pair: tuple, grads: Tree) -> None:
        pair[1].update(pair[0], grads)

    def advance(pair: tuple, grads: Tree) -> tuple:
        update(pair, grads)
        return pair

    return (model, nnx.Optimizer(model, tx, wrt=nnx.Param)), nnx.state(slopes), advance


def _row(case: str, name: str, costs: dict, adam: dict) -> dict[str, str]:
    def beside_adam(key: str, unit: float) -> str:
        value = tables.significant(costs[key] / unit)
        return f"{value} ({costs[key] / adam[key]:.2f})"

    timed = ... not in (costs["compile_seconds"], adam["compile_seconds"])
    temporaries = costs["temporary_bytes"]
    return {
        "Case": case,
        "Optimizer": name,
        "Time, ms": beside_adam("seconds", 1e-3),
        "State, MB": beside_adam("state_bytes", 1e6),
        "Temporaries ÷ params": ""
        if temporaries is ...
        else f"{temporaries / costs['param_bytes']:.3f}",
        "First call, s": beside_adam("compile_seconds", 1) if timed else "",
    }

"""`curvopt bench step`: the time and memory of one step, beside `optax.adam`."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import jax
import numpy as np

from curvopt.bench import contestants, timing, trees
from curvopt.bench.interfaces import Interface, Stepper, place, tree_bytes
from curvopt.bench.problem import Contestant
from curvopt.bench.report import Report
from curvopt.bench.results import Results

Dtype = Literal["float32", "bfloat16"]
# Small trees are timed more often, since one of their steps is within the noise.
_PARAMETERS_TIMED = 500_000_000
_ROUNDS = 7, 100


def run(
    report: Report,
    tree_names: Sequence[trees.Name],
    dtypes: Sequence[Dtype],
    interfaces: Sequence[Interface],
    names: Sequence[contestants.Name],
) -> None:
    """Measures Adam and the named optimizers in each combination."""
    results = Results(report.out / "step.json", devices=jax.device_count())
    field = contestants.named("adam", *names)
    cases = list(itertools.product(tree_names, dtypes, interfaces))
    rows = []
    for case in report.progress.track(cases, description="Timing steps"):
        label = ", ".join(case)
        report.note(label)
        key = ", ".join([label, *(contestant.name for contestant in field)])
        costs = results.recall(key, partial(_measure, field, *case))
        adam = costs[field[0].name]
        rows += [_row(label, name, each, adam) for name, each in costs.items()]
    report.table("step", "One optimizer step, and its ratio to Adam's", rows)


def _measure(
    field: Sequence[Contestant], tree: trees.Name, dtype: Dtype, interface: Interface
) -> dict[str, dict[str, float]]:
    # Otherwise an earlier case's traces would shorten this one's compile times.
    jax.clear_caches()
    rng = np.random.default_rng(0)
    params, grads = (
        {
            f"leaf{i}": (size * rng.standard_normal(shape, np.float32)).astype(dtype)
            for i, shape in enumerate(trees.TREES[tree]())
        }
        for size in (0.1, 0.01)
    )
    grads = place(grads, interface)
    steppers = {
        # Each gets its own copy of the params, which its steps donate.
        c.name: Stepper(
            c.build(1e-3),
            place(jax.tree.map(np.copy, params), interface),
            grads,
            interface,
        )
        for c in field
    }
    parameters = sum(leaf.size for leaf in params.values())
    rounds = np.clip(_PARAMETERS_TIMED // (parameters + 50_000 * len(params)), *_ROUNDS)
    seconds = timing.interleaved(steppers, int(rounds))
    return {
        name: stepper.costs
        | {"seconds": seconds[name], "param_bytes": tree_bytes(params)}
        for name, stepper in steppers.items()
    }


def _row(
    case: str, name: str, costs: dict[str, float], adam: dict[str, float]
) -> dict[str, Any]:
    def beside_adam(key: str, unit: float) -> str:
        if key not in costs:
            return ""
        value = np.format_float_positional(
            costs[key] / unit, 3, fractional=False, trim="-"
        )
        return f"{value} ({costs[key] / adam[key]:.2f})"

    temporary = costs.get("temporary_bytes")
    return {
        "Case": case,
        "Optimizer": name,
        "Time, ms": beside_adam("seconds", 1e-3),
        "State, MB": beside_adam("state_bytes", 1e6),
        "Temporaries ÷ params": ""
        if temporary is None
        else f"{temporary / costs['param_bytes']:.3f}",
        "Compile, s": beside_adam("compile_seconds", 1),
    }

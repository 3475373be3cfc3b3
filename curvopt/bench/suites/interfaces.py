"""`curvopt bench interfaces`: whole solves, through each way of calling them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from curvopt.bench.baselines import fitters
from curvopt.bench.baselines.fitters import Fitter
from curvopt.bench.problems import spectra
from curvopt.bench.racing import devices, timing
from curvopt.bench.racing.results import NUMBER, Results
from curvopt.bench.reports import tables
from curvopt.bench.reports.report import Report
from curvopt.bench.suites.options import Out
from curvopt.core.trees import Tree

Interface = Literal["eager", "jit", "vmap", "linen", "nnx", "sharded"]
_FIELDS = (fitters.OURS, *fitters.PEERS), (fitters.MINIMIZE, *fitters.MINIMIZERS)
_EFFORT, _MEMBERS = fitters.Effort(1e-8, 2000), 8
# A right answer's loss is within this share of the lowest that any solver found.
_RIGHT = 1e-6


def interfaces(
    *,
    size: tuple[Literal["small", "large"], ...] = ("small", "large"),
    interface: tuple[Interface, ...] = get_args(Interface),
    out: Out = Path("results/interfaces"),
) -> None:
    """least_squares and minimize beside their fastest peers, with the first call.

    Args:
      size: Of the spectrum that is fitted.
      interface: How the solver is called. "sharded" splits the points.
    """
    results, rows = Results(out / "interfaces.json", devices=devices.at_least_two()), []
    cases = list(itertools.product(_FIELDS, size, interface))
    with Report(out) as report, jax.enable_x64(True):
        for field, *case in report.track(cases):
            able = [f for f in field if f.traceable or case[1] == "eager"]
            report.note(label := ", ".join([field[0].name, *case]))
            form = {fitter.name: [NUMBER, NUMBER, bool] for fitter in able}
            found = results.recall(
                label, functools.partial(_measure, able, *case), form
            )
            rows.append({"Case": label} | _cells(found))
    report.table(
        "interfaces", "Milliseconds to a fit, and the first call's seconds", rows
    )


class _LinenSpectrum(nn.Module):
    size: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return spectra.predicted(self.param("p", nn.zeros_init(), (self.size,)), x)


class _NnxSpectrum(nnx.Module):
    def __init__(self, start: jax.Array) -> None:
        self.p = nnx.Param(start)

    def __call__(self, x: jax.Array) -> jax.Array:
        return spectra.predicted(self.p[...], x)


def _merged(graph: Any, state: Tree, x: jax.Array) -> jax.Array:
    return nnx.merge(graph, state)(x)


def _measure(field: Sequence[Fitter], size: str, interface: str) -> dict[str, list]:
    """Each one's first and later seconds, and whether it was right."""
    jax.clear_caches()
    members = _MEMBERS if interface == "vmap" else 1
    fits = [spectra.drawn(*spectra.SIZES[size], seed) for seed in range(members)]
    calls = {fitter.name: _call(fitter, interface, fits) for fitter in field}
    first = timing.interleaved(calls, 1, 0)
    later = timing.interleaved(calls, 3, 0, timing.steady_seconds)

    def loss(call: Callable) -> float:
        [params] = jax.tree.leaves(call().params)
        pairs = zip(np.atleast_2d(params), fits, strict=True)
        return sum(
            np.sum((spectra.predicted(p, x) - y) ** 2) for p, (_, (x, y)) in pairs
        )

    losses = {name: loss(call) for name, call in calls.items()}
    target = (1 + _RIGHT) * np.nanmin(list(losses.values()))
    return {n: [first[n], later[n], bool(losses[n] <= target)] for n in calls}


def _call(fitter: Fitter, interface: str, fits: list) -> Callable:
    start: Tree
    model: Callable
    (start, data), model = fits[0], spectra.predicted
    if fitter.traceable:
        start, data = jax.device_put((start, data))
    match interface:
        case "vmap":
            start, data = jax.tree.map(lambda *rows: jnp.stack(rows), *fits)
        case "linen":
            start, model = {"params": {"p": start}}, _LinenSpectrum(len(start)).apply
        case "nnx":
            # Ours take the module itself too, but Optimistix takes only a pure dict.
            graph, state = nnx.split(_NnxSpectrum(start))
            start, model = nnx.to_pure_dict(state), functools.partial(_merged, graph)
        case "sharded":
            start, data = devices.replicated(start), tuple(map(devices.split, data))
    solve = fitter.make(lambda p, point: model(p, point[0]) - point[1], _EFFORT)
    solve = jax.vmap(solve) if interface == "vmap" else solve
    return functools.partial(
        solve if interface == "eager" else jax.jit(solve), start, data
    )


def _cells(found: dict[str, Any]) -> dict[str, str]:
    """Ours comes first. A peer that is wrong counts only if all are."""

    def cell(name: str) -> str:
        first, later, right = found[name]
        times = f"{tables.significant(1e3 * later)} ({first:.1f} s)"
        return times if right else f"{times}, wrong"

    ours, *peers = found
    peer = min(peers, key=lambda name: (not found[name][2], found[name][1]))
    ratio = found[ours][1] / found[peer][1]
    return {
        "Ours": cell(ours),
        "Fastest peer": cell(peer),
        "Which": peer,
        "Ours ÷ peer": f"{ratio:.2f}",
    }

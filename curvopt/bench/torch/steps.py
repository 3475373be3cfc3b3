"""The time of an optimizer's step alone, on given gradients."""

import functools
from collections.abc import Callable

import torch

import curvopt.torch
from curvopt.bench.problems import shapes
from curvopt.bench.racing import timing
from curvopt.bench.racing.results import NUMBER, Results
from curvopt.bench.reports.report import Report

Shapes = list[tuple[int, ...]]


def _as_in_torch(name: str) -> Shapes:
    return [shape[::-1] for shape in shapes.TREES[name]()]


TREES: dict[str, Callable[[], Shapes]] = {
    "24 large": lambda: [(512, 1024), (1024, 512)] * 12,
    "200 small": lambda: list(shapes.TREES["leaves-250"]())[:200],
    "ResNet-50": functools.partial(_as_in_torch, "resnet50"),
    "U-Net": functools.partial(_as_in_torch, "unet"),
    "Llama": functools.partial(_as_in_torch, "llama"),
}
FIELD: dict[str, Callable] = {
    "AdamW": torch.optim.AdamW,
    "AdamW, fused": functools.partial(torch.optim.AdamW, fused=True),
    "ROC": curvopt.torch.ROC,
    "AngularGrad": curvopt.torch.AngularGrad,
    "LowRank": curvopt.torch.LowRank,
    "Kronecker": curvopt.torch.Kronecker,
}


def step_cost(
    report: Report, trees: dict[str, Callable[[], Shapes]], device: str
) -> None:
    """Reports each step's time over default AdamW's, and the first step's seconds."""
    results, rows = Results(report.out / "step.json", torch=torch.__version__), []
    for name, tree in report.track(trees.items(), description="steps"):
        measure = functools.partial(_seconds, tree(), device)
        found = results.recall(name, measure, {label: [NUMBER] * 2 for label in FIELD})
        base = found["AdamW"][1]
        cells = {
            k: f"{later / base:.2f} ({first:.1f} s)"
            for k, (first, later) in found.items()
        }
        rows.append({"Tensors": name} | cells | {"AdamW": f"{1e3 * base:.3g} ms"})
    report.table("step", "A step's time ÷ AdamW's, and the first step's seconds", rows)


def _seconds(sizes: Shapes, device: str) -> dict[str, list[float]]:
    def stepper(build: Callable) -> Callable:
        params = [
            torch.randn(size, device=device, requires_grad=True) for size in sizes
        ]
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer = build(params, lr=1e-3)
        # Reading an entry waits for a GPU.
        return lambda: (optimizer.step(), params[-1].flatten()[0].item())

    calls = {name: stepper(build) for name, build in FIELD.items()}
    first = timing.interleaved(calls, 1, 0)
    later = timing.interleaved(calls, 9, 1, timing.steady_seconds)
    return {name: [first[name], later[name]] for name in calls}

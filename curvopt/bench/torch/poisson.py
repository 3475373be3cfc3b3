"""A physics-informed network in PyTorch: `QuasiNewton` beside `torch.optim.LBFGS`."""

import functools
import math
import time
from collections.abc import Callable

import torch
from torch import nn

import curvopt.torch
from curvopt.bench.racing.results import NUMBER, Results
from curvopt.bench.reports.report import Report
from curvopt.bench.reports.tables import median_and_range


def _lbfgs(params: list, evaluations: int) -> torch.optim.Optimizer:
    limits: dict = {
        "max_iter": evaluations,
        "max_eval": evaluations,
        "history_size": 100,
    }
    return torch.optim.LBFGS(
        params,
        **limits,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )


FIELD: dict[str, Callable] = {
    "QuasiNewton": lambda params, n: curvopt.torch.QuasiNewton(params, max_eval=n),
    "torch.optim.LBFGS": _lbfgs,
}


def race(report: Report, evaluations: int, seeds: int, device: str) -> None:
    """Reports each one's error after as many evaluations."""
    results, rows = Results(report.out / "pinn.json", evaluations=evaluations), []
    for name, build in report.track(FIELD.items(), description="PINN"):
        run = functools.partial(_solve, build, evaluations, device)
        errors, counts, seconds = zip(
            *(
                results.recall(
                    f"{name}, seed {s}", functools.partial(run, s), [NUMBER] * 3
                )
                for s in range(seeds)
            ),
            strict=True,
        )
        row = {"Optimizer": name, "Relative error": median_and_range(errors, ".1e")}
        row |= {"Evaluations": median_and_range(counts, ".0f")}
        rows.append(row | {"Seconds": median_and_range(seconds, ".1f")})
    report.table("pinn", f"Poisson's equation; median and range of {seeds} seeds", rows)


def _solve(build: Callable, evaluations: int, device: str, seed: int) -> list[float]:
    """The Poisson problem of `problems.pinns`, with PyTorch's own initial weights."""
    torch.manual_seed(seed)
    layers = nn.Linear(2, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1)
    network = nn.Sequential(*layers).to(device, torch.float64)
    drawn = torch.quasirandom.SobolEngine(2, True, 0).draw(10_512, dtype=torch.float64)
    points, grid = (2 * drawn - 1).to(device).split([512, 10_000])
    optimizer, calls = build(list(network.parameters()), evaluations), 0

    def u(x: torch.Tensor) -> torch.Tensor:
        return (1 - x**2).prod(1) * network(x)[:, 0]

    def exact(x: torch.Tensor) -> torch.Tensor:
        return torch.sin(math.pi * x).prod(1)

    def closure() -> torch.Tensor:
        nonlocal calls
        calls, x = calls + 1, points.clone().requires_grad_()
        slope = functools.partial(torch.autograd.grad, inputs=x, create_graph=True)
        [first] = slope(u(x).sum())
        laplacian = sum(slope(first[:, i].sum())[0][:, i] for i in range(2))
        loss = (laplacian + 2 * math.pi**2 * exact(points)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        return loss

    began = time.perf_counter()
    optimizer.step(closure)
    seconds = time.perf_counter() - began
    return [
        ((u(grid) - exact(grid)).norm() / exact(grid).norm()).item(),
        calls,
        seconds,
    ]

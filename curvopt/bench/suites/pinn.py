"""`curvopt bench pinn`: the errors of `gauss_newton` and `quasi_newton`."""

import functools
import time
from pathlib import Path
from typing import Literal

import jax
import optax
from cyclopts.types import PositiveFloat, PositiveInt

import curvopt
from curvopt.bench.problems import pinns
from curvopt.bench.racing.results import NUMBER, Results
from curvopt.bench.reports.report import Report
from curvopt.bench.reports.tables import median_and_range
from curvopt.bench.suites.options import Out
from curvopt.core.trees import Tree

Name = Literal["poisson", "burgers", "poisson-wide", "allen-cahn"]
LongName = Literal["burgers-fine", "poisson-huge", "poisson-huge-dense"]
_PINNS = {
    "allen-cahn": lambda name: pinns.allen_cahn(name, (20, 20, 20)),
    "burgers-fine": lambda name: pinns.burgers(name, (20, 20, 20, 20), 8192),
    "poisson-huge": lambda name: pinns.poisson(name, (128,) * 4, 1024),
    "poisson-huge-dense": lambda name: pinns.poisson(name, (128,) * 4, 4096),
}


def pinn(
    *problems: Name | LongName,
    evaluations: PositiveInt = pinns.EVALUATIONS,
    seconds: PositiveFloat | None = None,
    seeds: PositiveInt = 3,
    out: Out = Path("results/pinn"),
) -> None:
    """gauss_newton on physics-informed networks, for as long as quasi_newton takes.

    Args:
      problems: By default, the first four.
      evaluations: Of quasi_newton, whose seconds gauss_newton gets.
      seconds: Run gauss_newton alone, for so long.
      seeds: How many starts to run.
    """
    with Report(out) as report, jax.enable_x64(True):
        results = Results(out / "pinn.json", evaluations=evaluations, seconds=seconds)
        known, rows = {p.name: p for p in pinns.standard()}, []
        for name in report.track(
            problems or [*known, "allen-cahn"], description="PINNs"
        ):
            race = _Race(known.get(name) or _PINNS[name](name), evaluations, seconds)
            form = [NUMBER | None] * 5
            spent, theirs, ours, steps, memory = zip(
                *(
                    results.recall(
                        f"{name}, seed {s}", functools.partial(race.run, s), form
                    )
                    for s in range(seeds)
                ),
                strict=True,
            )
            row = {"Problem": name, "Params": f"{optax.tree.size(race.pinn.init(0)):,}"}
            row |= {"Points": f"{sum(map(len, race.pinn.points)):,}"}
            row |= {"Seconds": f"{sorted(spent)[seeds // 2]:.1f}"}
            row |= {} if seconds else {"quasi_newton": median_and_range(theirs, ".1e")}
            row |= {"gauss_newton": median_and_range(ours, ".1e")}
            row |= {"Its steps": median_and_range(steps, ".0f")}
            rows.append(row | {"Its temporaries, GB": f"{memory[0] / 1e9:.2f}"})
        report.table("pinn", f"Relative error; median and range of {seeds} seeds", rows)


class _Race:
    """The two solvers, compiled for one network."""

    def __init__(
        self, pinn: pinns.Pinn, evaluations: int, seconds: float | None
    ) -> None:
        self.pinn, self._seconds, self._tx = pinn, seconds, curvopt.gauss_newton()
        self._points, loss = jax.device_put(pinn.points), pinn.problem().loss

        def step(params: Tree, state: Tree, points: list) -> Tree:
            updates, state = self._tx.update(
                None, state, params, residual_fn=pinn.residuals(), data=points
            )
            return optax.apply_updates(params, updates), state

        self._step = jax.jit(step)
        self._minimize = jax.jit(
            lambda start, points: curvopt.minimize(
                loss, start, args=(points,), model="dense", max_evaluations=evaluations
            )
        )

    def run(self, seed: int) -> list:
        """The seconds, each solver's error, and gauss_newton's steps and bytes."""
        start, allowed, theirs = (
            jax.device_put(self.pinn.init(seed)),
            self._seconds,
            None,
        )
        if allowed is None:
            solve = self._minimize.lower(start, self._points).compile()
            began = time.perf_counter()
            found = jax.block_until_ready(solve(start, self._points))
            allowed = time.perf_counter() - began
            theirs = float(self.pinn.error(found.params))
        carry = start, self._tx.init(start)
        step = self._step.lower(*carry, self._points).compile()
        deadline = time.perf_counter() + allowed
        # The step that crosses the deadline does not count.
        while not curvopt.diagnostics(carry[1])["gauss_newton/stopped"]:
            stepped = jax.block_until_ready(step(*carry, self._points))
            if time.perf_counter() > deadline:
                break
            carry = stepped
        memory = step.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
        return [
            allowed,
            theirs,
            float(self.pinn.error(carry[0])),
            int(carry[1].count),
            memory,
        ]

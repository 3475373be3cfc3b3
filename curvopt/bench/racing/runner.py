"""Runs, saves, tunes and times the trials on one problem."""

import collections
import functools
import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import curvopt
from curvopt.bench.racing import timing
from curvopt.bench.racing.problem import Batches, Contestant, Problem
from curvopt.bench.racing.results import Results
from curvopt.bench.racing.trainer import optimizer, stretch_steps, trainer
from curvopt.bench.racing.trial import Trial, stored_form
from curvopt.bench.racing.tuning import Score, Search, Seeds, best_rate
from curvopt.bench.reports.report import Report
from curvopt.core.trees import Tree, nodes_of

_CURVE_POINTS = 100  # Enough for a plot, and few enough to store every trial.
_SEARCHES = (
    curvopt.GaussNewtonState,
    curvopt.QuasiNewtonState,
    optax.ScaleByBacktrackingLinesearchState,
    optax.ScaleByZoomLinesearchState,
)


class Runner:
    """Gives every contestant the same initial values, data order and schedule.

    It shows progress in `report`, and keeps the trials under `out`, if given.
    """

    def __init__(
        self, problem: Problem, report: Report, out: Path | None = None
    ) -> None:
        self.problem, self.report = problem, report
        self.parameters = int(optax.tree.size(problem.init(0)))
        self.loop = functools.cache(lambda c: (c.loop or trainer)(problem, c))
        self.untrained = functools.cache(self._untrained)
        self._metrics = (
            jax.jit(problem.metrics) if problem.traceable else problem.metrics
        )
        self.open(out)

    def open(self, out: Path | None, **options: Any) -> None:
        """Keeps the trials in a folder from now on. `options` are for `Results`."""
        problem = self.problem
        sizes = {"batch_size": problem.batch_size, "tolerance": problem.tolerance}
        options |= {"evaluations": problem.steps} if problem.is_fit else sizes
        path = out and out / f"{problem.name}.json"
        self.results = Results(path, parameters=self.parameters, **options)

    def trial(
        self, contestant: Contestant, rate: float, seed: int, steps: int | None = None
    ) -> Trial:
        """One run, of the problem's length unless `steps` is given."""
        steps, is_fit = steps or self.problem.steps, self.problem.is_fit
        length = "" if is_fit else f"{steps} steps, "
        key = f"{contestant.name}, rate {rate:g}, {length}seed {seed}"
        run = functools.partial(self._run, key, contestant, rate, steps, seed)
        form = stored_form(self.untrained("test", 0), is_fit)
        record = self.results.recall(key, run, form)
        if is_fit:
            return Trial(rate, record["curve"], None, {"test": record["answer"]})
        return Trial(**record)

    def trials(self, entry: Contestant, rate: float, seeds: Seeds) -> list[Trial]:
        """One run for each seed."""
        return [self.trial(entry, rate, seed) for seed in seeds]

    def mean_loss(self, entry: Contestant, rate: float, seeds: Seeds) -> float:
        """The final validation loss, averaged over the seeds."""
        trials = self.trials(entry, rate, seeds)
        return statistics.fmean(trial.loss("validation") for trial in trials)

    def tune(
        self, contestant: Contestant, search: Search, start: float | None = None
    ) -> tuple[float, bool]:
        """The best rate, and whether it has worse ones on both sides."""
        if contestant.rate is None or contestant.untuned:
            return contestant.rate or 0.0, True
        start = start or contestant.rate
        runs = functools.partial(self.trials, contestant)

        def score(rate: float) -> Score:
            ranked = search.score or (lambda trial: trial.score)
            return statistics.median_high(map(ranked, runs(rate, search.seeds)))

        def final_score(rate: float) -> float:
            return self.mean_loss(contestant, rate, search.final_seeds)

        def erratic(rate: float) -> bool:
            return runs(rate, search.seeds)[0].erratic

        if search.score or self.problem.tolerance is not None:
            return best_rate(score, start, search)
        untrained = self.untrained("validation", search.seeds[0])["loss"]
        final = final_score if search.final_seeds else None
        return best_rate(score, start, search, untrained, final, erratic)

    def tuned(self, entry: Contestant, search: Search, seeds: Seeds) -> list[Trial]:
        """One run for each seed, at the contestant's best rate."""
        self.report.note(f"{self.problem.name}: {entry.name}")
        return self.trials(entry, self.tune(entry, search)[0], seeds)

    def first_step(self, contestant: Contestant) -> tuple[optax.OptState, float]:
        """The state after a step at a rate of zero, and its seconds, which compile."""
        began = time.perf_counter()
        state = next(self.loop(contestant)(0.0, 1, 0)).state
        return state, time.perf_counter() - began

    def searches(self, contestant: Contestant) -> bool:
        """Whether its steps differ in cost, as they do with a line search."""
        tx = optimizer(self.problem, contestant, 1.0, 1)
        return bool(nodes_of(jax.eval_shape(tx.init, self.problem.init(0)), *_SEARCHES))

    def step_seconds(
        self,
        rates: Mapping[Contestant, float],
        rounds: int,
        steps: int = 0,
        whole_runs: Mapping[Contestant, int] | None = None,
    ) -> dict[Contestant, float]:
        """Seconds for a step or a fit's evaluation, in runs of `steps`, interleaved.

        Those in `whole_runs` are timed from their start, for the steps given there.
        """
        # By default, one run lasts through two calls in each round and the warm-up.
        steps = steps or 2 * (1 + rounds) * stretch_steps(self.problem)
        lengths, counts = whole_runs or {}, {}

        def stretches(contestant: Contestant) -> Iterator[Tree]:
            while True:
                for stretch in self.loop(contestant)(rates[contestant], steps, 0):
                    counts[contestant] = len(stretch.losses)
                    yield stretch

        def whole_run(c: Contestant) -> Tree:
            return collections.deque(self.loop(c)(rates[c], lengths[c], 0), 1).pop()

        calls = {
            c: functools.partial(whole_run, c)
            if c in lengths
            else stretches(c).__next__
            for c in rates
        }
        with self.report.task(f"{self.problem.name}: timing"):
            seconds = timing.interleaved(calls, rounds, 1, timing.steady_seconds)
        each = {c: seconds[c] / (lengths.get(c) or counts[c]) for c in rates}
        unit = "evaluation" if self.problem.is_fit else "step"
        self.results.record(f"seconds per {unit}", {c.name: each[c] for c in each})
        return each

    def _untrained(self, split: str, seed: int) -> dict[str, float]:
        return self._evaluate(jax.tree.map(jnp.asarray, self.problem.init(seed)), split)

    def _evaluate(self, params: Tree, split: str) -> dict[str, float]:
        """The metrics on a split. Over `Batches`, their mean, weighted by size."""
        data = self.problem.held_out[split]
        batches = data if isinstance(data, Batches) else [data]
        sizes = [optax.tree.size(batch) or 1 for batch in batches]
        shares = np.divide(sizes, sum(sizes)).tolist()
        found = [self._metrics(params, batch) for batch in batches]
        return {
            name: sum(s * float(f[name]) for s, f in zip(shares, found, strict=True))
            for name in found[0]
        }

    def _run(
        self, label: str, contestant: Contestant, rate: float, steps: int, seed: int
    ) -> dict[str, Any]:
        problem, losses, reached = self.problem, np.zeros(0), None
        with self.report.task(f"{problem.name}: {label}", steps) as task:
            for stretch in self.loop(contestant)(rate, steps, seed):
                losses = np.append(losses, stretch.losses)
                self.report.update(task, completed=len(losses))
                if problem.tolerance is not None and np.any(losses < problem.tolerance):
                    reached = int(np.argmax(losses < problem.tolerance))
                    losses = losses[: reached + 1]
                    break
                # A line search recovers from a bad loss, but nothing from bad params.
                finite = (np.isfinite(x).all() for x in jax.tree.leaves(stretch.params))
                if not np.isfinite(losses[-1]) and not all(finite):
                    break
            final = {s: self._evaluate(stretch.answer, s) for s in problem.held_out}
        if problem.is_fit:
            return {"curve": _new_lows(losses), "answer": final["test"]}
        curve = _thinned(losses, problem.noisy)
        return {"rate": rate, "curve": curve, "reached": reached, "held_out": final}


def _thinned(losses: np.ndarray, noisy: bool) -> list[tuple[int, float]]:
    windows = np.array_split(np.arange(len(losses)), min(_CURVE_POINTS, len(losses)))
    with np.errstate(all="ignore"):
        points = [(w[-1], losses[w if noisy else w[-1]].mean()) for w in windows]
    return [(int(step), loss) for step, loss in points if np.isfinite(loss)]


def _new_lows(losses: np.ndarray) -> list[tuple[int, float]]:
    lows = np.fmin.accumulate([np.inf, *np.where(np.isinf(losses), np.inf, losses)])
    return [(int(n), lows[n]) for n in np.flatnonzero(lows[1:] < lows[:-1]) + 1]

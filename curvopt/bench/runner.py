"""Runs, saves, tunes and times the trials on one problem."""

import functools
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from rich.progress import Progress

from curvopt.bench import timing, tuning
from curvopt.bench.problem import Batches, Contestant, Problem
from curvopt.bench.results import Results
from curvopt.bench.trainer import Trainer
from curvopt.core.trees import Tree

_CURVE_POINTS = 100


@dataclass(frozen=True)
class Trial:
    """One finished run.

    Attributes:
      rate: Its peak learning rate.
      curve: (step, training loss) pairs. Mini-batch losses are averaged between them.
      reached: Steps to the problem's tolerance, if it got there.
      held_out: The final metrics of each split. None stands for NaN or infinity.
    """

    rate: float
    curve: list[tuple[int, float]]
    reached: int | None
    held_out: dict[str, dict[str, float | None]]

    def loss(self, split: str = "test") -> float:
        """The final loss, which is infinite if the run diverged."""
        loss = self.held_out[split]["loss"]
        return math.inf if loss is None else loss

    def accuracy(self, split: str = "test") -> float:
        """The final accuracy, in per cent."""
        return 100 * (self.held_out[split]["accuracy"] or 0.0)

    @property
    def erratic(self) -> bool:
        """Whether the training loss rose far above its start."""
        first, *_ = losses = [loss for _, loss in self.curve] or [0.0]
        return max(losses) - first > 10 * max(abs(first), first - min(losses))

    @property
    def score(self) -> tuple[float, float]:
        """What tuning minimises: steps to the tolerance, else the validation loss."""
        if self.reached is None:
            return math.inf, self.loss("validation")
        return self.reached, 0.0


class Runner:
    """Gives every contestant the same initial values, data order and schedule.

    Args:
      problem: What they contest.
      out: The folder for the result file, or None for no file.
      progress: Where each trial shows its progress.
      resume: Whether trials that are in the file already are recalled.
    """

    def __init__(
        self,
        problem: Problem,
        out: Path | None,
        progress: Progress,
        resume: bool = True,
    ) -> None:
        self.problem = problem
        shapes = jax.eval_shape(lambda: problem.init(0))
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        self.results = Results(
            None if out is None else out / f"{problem.name}.json",
            resume,
            parameters=self.parameters,
            batch_size=problem.batch_size,
            tolerance=problem.tolerance,
        )
        self.progress = progress
        self._metrics = jax.jit(problem.metrics)
        self.trainer = functools.cache(functools.partial(Trainer, problem))

    def trials(
        self,
        contestant: Contestant,
        rate: float,
        seeds: Iterable[int],
        steps: int | None = None,
    ) -> list[Trial]:
        """One run for each seed, of the problem's length unless `steps` is given."""
        length = steps or self.problem.steps
        return [self._trial(contestant, rate, length, seed) for seed in seeds]

    def tune(self, contestant: Contestant, search: tuning.Search) -> float:
        """The contestant's best rate. Test data plays no part in it."""
        if contestant.rate is None:
            return 0.0

        def score(rate: float) -> tuple[float, float]:
            trials = self.trials(contestant, rate, search.seeds)
            return statistics.median_high(
                (-t.accuracy("validation"), t.loss("validation"))
                if search.by_accuracy
                else t.score
                for t in trials
            )

        def final_score(rate: float) -> float:
            trials = self.trials(contestant, rate, search.final_seeds)
            return statistics.fmean(trial.loss("validation") for trial in trials)

        if self.problem.tolerance is not None or search.by_accuracy:
            return tuning.best_rate(score, contestant.rate, search)
        return tuning.best_rate(
            score,
            contestant.rate,
            search,
            self.untrained("validation", search.seeds[0]),
            final_score if search.final_seeds else None,
            lambda rate: self.trials(contestant, rate, search.seeds)[0].erratic,
        )

    def untrained(self, split: str, seed: int) -> float:
        """The loss at the initial params."""
        params = jax.tree.map(jnp.asarray, self.problem.init(seed))
        return self.evaluate(params, self.problem.held_out[split])["loss"]

    def evaluate(self, params: Tree, data: Tree) -> dict[str, float]:
        """The metrics on a batch, or their mean over `Batches`, weighted by size."""
        batches = data if isinstance(data, Batches) else [data]
        sizes = [optax.tree.size(batch) or 1 for batch in batches]
        shares = np.divide(sizes, sum(sizes)).tolist()
        found = [self._metrics(params, batch) for batch in batches]
        return {
            name: sum(s * float(f[name]) for s, f in zip(shares, found, strict=True))
            for name in found[0]
        }

    def step_seconds(
        self, rates: Mapping[Contestant, float], rounds: int
    ) -> dict[str, float]:
        """Seconds for a whole training step, measured afresh and interleaved."""
        warm_up = 1
        calls = {}
        for contestant, rate in rates.items():
            trainer = self.trainer(contestant)
            stretches = 2 * (warm_up + rounds)
            run = trainer.run(rate, stretches * trainer.stretch_steps, seed=0)
            calls[contestant.name] = run.__next__
        task = self.progress.add_task(f"{self.problem.name}: timing", total=None)
        seconds = timing.interleaved(calls, rounds, warm_up, timing.steady_seconds)
        self.progress.remove_task(task)
        per_step = {name: s / trainer.stretch_steps for name, s in seconds.items()}
        return self.results.record("seconds per step", per_step)

    def _trial(
        self, contestant: Contestant, rate: float, steps: int, seed: int
    ) -> Trial:
        key = f"{contestant.name}, rate {rate:g}, {steps} steps, seed {seed}"
        record = self.results.recall(
            key, lambda: asdict(self._run(key, contestant, rate, steps, seed))
        )
        return Trial(**record)

    def _run(
        self, label: str, contestant: Contestant, rate: float, steps: int, seed: int
    ) -> Trial:
        problem, trainer = self.problem, self.trainer(contestant)
        task = self.progress.add_task(f"{problem.name}: {label}", total=steps)
        losses, reached = np.zeros(0), None
        for stretch in trainer.run(rate, steps, seed):
            losses = np.append(losses, stretch.losses)
            self.progress.update(task, completed=len(losses))
            if problem.tolerance is not None and np.any(losses < problem.tolerance):
                reached = int(np.argmax(losses < problem.tolerance))
                losses = losses[: reached + 1]
                break
            # A line search recovers from a bad loss, but nothing from bad params.
            if not np.isfinite(losses[-1]) and not _is_finite(stretch.params):
                break
        answer = stretch.answer
        held_out: dict = {
            split: self.evaluate(answer, data)
            for split, data in problem.held_out.items()
        }
        self.progress.remove_task(task)
        return Trial(rate, self._curve(losses), reached, held_out)

    def _curve(self, losses: np.ndarray) -> list[tuple[int, float]]:
        windows = np.array_split(
            np.arange(len(losses)), min(_CURVE_POINTS, len(losses))
        )
        noisy = self.problem.noisy
        with np.errstate(all="ignore"):
            points = [
                (int(w[-1]), float(losses[w].mean() if noisy else losses[w[-1]]))
                for w in windows
            ]
        return [point for point in points if math.isfinite(point[1])]


def _is_finite(params: Tree) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))

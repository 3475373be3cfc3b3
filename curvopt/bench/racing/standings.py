"""Each tuned contestant's steps and seconds to the baseline's loss."""

import dataclasses
import functools
import math
import operator
import statistics
from collections.abc import Callable, Sequence
from typing import Any, Literal

from curvopt.bench.racing import settings
from curvopt.bench.racing.problem import Contestant, keywords
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.trial import Trial
from curvopt.bench.racing.tuning import Search
from curvopt.bench.reports.tables import median_and_range

LONGEST = 2  # The longest run, as a multiple of the baseline's.
# A full-batch loss can fall by orders of magnitude between two lengths.
_FULL_BATCH_BISECTIONS = 3
# A run is short of a minimum if it is above it by this many of a target's margins.
_SHORT = 10

Outcome = Literal["succeeded", "stopped short", "no gain", "diverged"]


@dataclasses.dataclass(frozen=True)
class Standing:
    """How one optimizer did.

    Attributes:
      name: Its label.
      rate: Its tuned peak rate, or None if it had none to tune.
      bracketed: Whether worse rates were found on both sides of that one.
      trials: Its run at that rate, for each seed.
      steps: For each seed, the steps to the baseline's loss, or infinity.
      step_seconds: The time of a whole training step, without compilation.
      settings: What else was tuned, by keyword.
      outcome: "diverged" or "no gain" if any seed ended on a loss that is not finite,
        or no lower than at the start. "stopped short" if it gained under half of
        what another did, or ended above a full batch's known minimum.
        Otherwise "succeeded".
    """

    name: str
    rate: float | None
    bracketed: bool
    trials: list[Trial]
    steps: list[float]
    step_seconds: float
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    outcome: Outcome = "succeeded"

    @property
    def loss(self) -> float:
        """The median final loss, which is infinite if most runs diverged."""
        return statistics.median(trial.loss() for trial in self.trials)

    @property
    def seconds(self) -> float:
        """The median time to the baseline's loss."""
        return statistics.median(self.steps) * self.step_seconds

    @property
    def stable(self) -> bool:
        """Whether every run ended on a finite loss."""
        return all(math.isfinite(trial.loss()) for trial in self.trials)

    @property
    def trained(self) -> bool:
        """Whether every run ended lower than it began."""
        return self.outcome in ("succeeded", "stopped short")


def measure(
    runner: Runner,
    field: Sequence[Contestant],
    search: Search,
    seeds: Sequence[int],
    rounds: int = 7,
) -> list[Standing]:
    """Tunes and races the field. The first that trains is the baseline.

    The step time is the median of so many `rounds`.
    """
    problem, length = runner.problem, runner.problem.steps
    found: dict[Contestant, Standing] = {}
    rates: dict[Contestant, float] = {}
    targets: list[float] = []
    starts = [runner.untrained("test", seed)["loss"] for seed in seeds]

    def steps_needed(entry: Contestant, seed: int, target: float) -> float:
        run = functools.partial(runner.trial, entry, rates[entry], seed)
        more = 0 if problem.noisy else _FULL_BATCH_BISECTIONS
        return steps_to_target(lambda n: run(n).loss(), target, length, more)

    for place, entry in enumerate(field, 1):
        runner.report.note(f"{problem.name}: {entry.name} ({place} of {len(field)})")
        tuned, chosen, rate, bracketed = settings.tune(runner, entry, search)
        rates[tuned], trials = rate, runner.trials(tuned, rate, seeds)
        ends = [trial.loss() for trial in trials]
        outcome = _outcome(ends, starts)
        if not targets and outcome == "succeeded":
            targets = [x + _margin(x, s) for x, s in zip(ends, starts, strict=True)]
        steps = list(map(functools.partial(steps_needed, tuned), seeds, targets))
        figures = (
            entry.rate and rate,
            bracketed,
            trials,
            steps or [math.inf] * len(seeds),
        )
        found[tuned] = Standing(entry.name, *figures, math.nan, chosen, outcome)

    start = statistics.median(starts)
    lowest = min((s.loss for s in found.values() if s.trained), default=start)
    whole_runs, above = {}, (start + lowest) / 2
    if not problem.noisy:
        needed = {c: min(statistics.median(s.steps), length) for c, s in found.items()}
        whole_runs = {c: math.ceil(n) for c, n in needed.items() if runner.searches(c)}
        near = lowest + _SHORT * _margin(lowest, start)
        # The lowest loss is a minimum if half of the steps are enough to reach it.
        halves = (
            statistics.median(
                runner.trial(c, rates[c], i, length // 2).loss() for i in seeds
            )
            for c, s in found.items()
            if s.loss <= near
        )
        above = near if any(loss <= near for loss in halves) else above
    seconds = runner.step_seconds(rates, rounds, whole_runs=whole_runs)
    return [
        dataclasses.replace(
            s,
            step_seconds=seconds[c],
            outcome="stopped short" if s.trained and s.loss > above else s.outcome,
        )
        for c, s in found.items()
    ]


def baseline(standings: Sequence[Standing]) -> Standing:
    """The one whose loss is the target."""
    return next((standing for standing in standings if standing.trained), standings[0])


def rows(standings: Sequence[Standing], steps: int, loss: str) -> list[dict[str, str]]:
    """A table of medians and ranges. `loss` is that column's heading."""
    base, never = baseline(standings), f"> {LONGEST * steps}"
    losses = [s.loss for s in standings if math.isfinite(s.loss)] or [0.0]
    # A loss with a large constant in it differs only in later digits.
    spec = "#.7g" if math.isclose(min(losses), max(losses), rel_tol=2e-3) else "#.4g"
    any_settings = any(s.settings for s in standings)
    # The loss's cell already says "diverged".
    any_outcomes = any(s.stable and s.outcome != "succeeded" for s in standings)
    return [
        {
            "Optimizer": s.name,
            "Rate": _rate(s),
            loss: median_and_range((t.loss() for t in s.trials), spec, "diverged"),
            f"Steps to {base.name}'s": median_and_range(s.steps, ".0f", never),
            "Seconds": median_and_range((n * s.step_seconds for n in s.steps), ".3g"),
            f"Step time ÷ {base.name}'s": f"{s.step_seconds / base.step_seconds:.2f}",
        }
        | ({"Outcome": s.outcome} if any_outcomes else {})
        | ({"Settings": ", ".join(keywords(s.settings))} if any_settings else {})
        for s in standings
    ]


def steps_to_target(
    loss_after: Callable[[int], float], target: float, steps: int, bisections: int = 0
) -> float:
    """The length of a run that just reaches `target`, or infinity past `LONGEST`.

    A run cut short misses its schedule's decay, so whole runs are halved or doubled
    until two lie on either side of the target, and their gap may then be bisected.
    Across it, the loss is taken as linear in the log of the length, or its log is if
    it is positive.
    """
    enough = steps
    # Where long runs overfit, a shorter one may be the one that gets there.
    while enough > 1 and loss_after(enough) > max(target, loss_after(enough // 2)):
        enough //= 2
    if loss_after(enough) > target:
        enough = LONGEST * steps
        if loss_after(enough) > target:
            return math.inf
    while enough > 1 and loss_after(enough // 2) <= target:
        enough //= 2
    if not (shorter := enough // 2):
        return enough
    for _ in range(bisections):
        middle = (shorter + enough) // 2
        reached = loss_after(middle) <= target
        shorter, enough = (shorter, middle) if reached else (middle, enough)
    below, above = loss_after(enough), loss_after(shorter)
    if below > 0:
        below, target, above = map(math.log, (below, target, above))
    return enough * (shorter / enough) ** ((target - below) / (above - below))


def _outcome(ends: Sequence[float], starts: Sequence[float]) -> Outcome:
    if not all(map(math.isfinite, ends)):
        return "diverged"
    return "succeeded" if all(map(operator.lt, ends, starts)) else "no gain"


def _margin(loss: float, untrained: float) -> float:
    """A shade on top of a target loss, so that rounding decides nothing."""
    gain = untrained - loss
    # A fourth digit, the loss's own rounding, and that of a residual near zero.
    return max(1e-4 * min(abs(loss), gain), 1e-6 * abs(loss), 1e-12 * gain)


def _rate(standing: Standing) -> str:
    if standing.rate is None:
        return "not tuned"
    return f"{standing.rate:g}" if standing.bracketed else "no clear best"

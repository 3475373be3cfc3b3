"""The search for an optimizer's settings beside its rate, the same for every one."""

from dataclasses import replace
from typing import Any, NamedTuple

from curvopt.bench.racing.problem import Contestant
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.tuning import Search


class Tuned(NamedTuple):
    """A contestant with its best settings fixed, those settings, and its best rate."""

    contestant: Contestant
    settings: dict[str, Any]
    rate: float
    bracketed: bool


def tune(runner: Runner, entry: Contestant, search: Search) -> Tuned:
    """Tunes the rate, then tries each other choice in turn, and keeps those that help.

    If any did, the rate is tuned again. Choices are ranked as the best few rates are.
    """
    search = replace(search, strict=False)
    settings = first = {key: values[0] for key, values in entry.choices.items()}
    best = entry.having(settings)
    rate, bracketed = runner.tune(best, search)

    def loss(contestant: Contestant) -> float:
        return runner.mean_loss(contestant, rate, search.final_seeds or search.seeds)

    for key, values in entry.choices.items():
        for value in values[1:]:
            other = entry.having(settings | {key: value})
            if loss(other) < loss(best):
                best, settings = other, settings | {key: value}
    if settings != first and entry.rate is not None:
        # The best rate has moved little, so a finer grid around it finds it sooner.
        nearby = replace(search, trials=0, ratio=search.ratio**0.5)
        rate, bracketed = runner.tune(best, nearby, start=rate)
    return Tuned(best, settings, rate, bracketed)

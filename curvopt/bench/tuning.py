"""The search for a learning rate, the same for every optimizer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from curvopt.bench.errors import BenchError

_MOST_EXTENSIONS = 12


@dataclass(frozen=True)
class Search:
    """A tuning budget.

    Attributes:
      trials: Rates tried in all. More are tried only while the best is at an edge.
      reach: Rates on each side of the start in the first grid.
      ratio: Between neighbours in the first grid.
      seeds: Each rate is scored by its median over these.
      by_accuracy: Whether to rank by validation accuracy, and not by loss.
    """

    trials: int
    reach: int = 1
    ratio: float = 3.0
    seeds: tuple[int, ...] = (0,)
    by_accuracy: bool = False


def best_rate(score: Callable[[float], Any], start: float, search: Search) -> float:
    """The rate with the lowest score, with a worse or equal one tried on each side.

    A geometric grid grows until its best lies inside. The rest of the budget
    halves the wider gap beside the best.
    """

    def rate(power: float) -> float:
        return float(f"{start * search.ratio**power:.3g}")

    first = range(-search.reach, search.reach + 1)
    scores = {float(power): score(rate(power)) for power in first}
    while True:
        powers = sorted(scores)
        best = min(powers, key=scores.__getitem__)
        index = powers.index(best)
        if index in (0, len(powers) - 1):
            if len(powers) >= len(first) + _MOST_EXTENSIONS:
                raise BenchError(
                    f"No best rate lies between {rate(powers[0])} and "
                    f"{rate(powers[-1])}: the loss diverges, or ignores the rate."
                )
            candidate = best + (1 if index else -1)
        elif len(scores) >= search.trials:
            return rate(best)
        else:
            sides = powers[index - 1], powers[index + 1]
            side = min(sides, key=lambda p: (-abs(p - best), scores[p]))
            candidate = (best + side) / 2
        scores[candidate] = score(rate(candidate))

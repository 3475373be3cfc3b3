"""The search for a learning rate, the same for every optimizer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from curvopt.bench.errors import BenchError
from curvopt.bench.racing.trial import Trial

# Scores are compared in order, and lower is better.
Score = tuple[float, ...]
Seeds = Sequence[int]

_LEAST_REFINEMENTS = 2  # One for each side of the best.
_PLATEAU = 0.002  # Scores within this share of each other are level.
_ROUNDING = 1e-6  # About ten units in float32's last place.
_LUCKY_SPAN = 4  # How far below the best, in grid steps, to look for a stable run.


@dataclass(frozen=True)
class Search:
    """A tuning budget.

    Attributes:
      trials: Rates tried in all. More are tried only to make up for a poor start.
      reach: Rates on each side of the start in the first grid.
      ratio: Between neighbours in the first grid.
      seeds: Each rate is scored by its median over these.
      score: What ranks the trials, if not `Trial.score`.
      extensions: The most rates by which the first grid grows.
      final_seeds: If any, the best few rates are ranked again over these.
      strict: Whether a best rate at the grid's edge is an error.
    """

    trials: int
    reach: int = 1
    ratio: float = 3.0
    seeds: Seeds = (0,)
    score: Callable[[Trial], Score] | None = None
    extensions: int = 12
    final_seeds: Seeds = ()
    strict: bool = True


def best_rate(
    score: Callable[[float], Score],
    start: float,
    search: Search,
    untrained: float | None = None,
    final_score: Callable[[float], float] | None = None,
    erratic: Callable[[float], bool] = lambda rate: False,
) -> tuple[float, bool]:
    """The rate with the lowest score, and whether worse ones lie on each side.

    A geometric grid grows until its best lies inside. The rest of the budget, and
    at least two trials, each halve the wider gap beside the best.

    Args:
      score: Of a rate.
      start: The middle of the first grid.
      search: The budget.
      untrained: If a score ends in a loss, that loss before any step.
      final_score: A surer, more expensive score, which chooses among the best few.
      erratic: Whether a rate's run blew up on the way, so that its score is luck.
    """

    def rate(power: float) -> float:
        return float(f"{start * search.ratio**power:.3g}")

    scores: dict[float, Score] = {
        power: score(rate(power)) for power in range(-search.reach, search.reach + 1)
    }
    most = len(scores) + search.extensions
    while (
        power := _extension(scores, untrained, erratic(rate(min(scores))))
    ) is not None:
        if len(scores) >= most:
            if not search.strict:
                return rate(_best(scores)), False
            raise BenchError(
                f"No best rate lies between {rate(min(scores))} and "
                f"{rate(max(scores))}: the loss diverges, or ignores the rate."
            )
        scores[power] = score(rate(power))
    for _ in range(max(search.trials - len(scores), _LEAST_REFINEMENTS)):
        power = _refinement(scores)
        scores[power] = score(rate(power))
    if final_score is None:
        return rate(_best(scores)), True
    ranked = sorted(sorted(scores), key=scores.__getitem__)
    # The top two may both be at the edge of stability, so a lower rate joins them.
    safer = next((power for power in ranked if power <= ranked[0] - 0.5), min(scores))
    return min(map(rate, (*ranked[:2], safer)), key=final_score), True


def _best(scores: dict[float, Score]) -> float:
    return min(sorted(scores), key=scores.__getitem__)


def _extension(
    scores: dict[float, Score], untrained: float | None, lowest_is_erratic: bool
) -> float | None:
    best, lowest, highest = _best(scores), min(scores), max(scores)
    if lowest_is_erratic and best - lowest < _LUCKY_SPAN:
        return lowest - 1
    # Rates far too high diverge or kill a network, and then one wins by chance.
    pairs = zip(scores[lowest], scores[best], strict=True)
    level = all(math.isclose(a, b, rel_tol=_PLATEAU) for a, b in pairs)
    if untrained is not None:
        gains = {power: untrained - score[-1] for power, score in scores.items()}
        rounding = _ROUNDING * abs(untrained)
        if all(abs(gain) <= rounding for gain in gains.values()):
            return highest + 1
        if gains[lowest] < -rounding:
            return lowest - 1
        # Rates far too low are level too, but they gain in proportion.
        level &= gains[lowest] >= gains[best] / 2
    if level or best == lowest or scores[lowest][-1] == math.inf:
        return lowest - 1
    return highest + 1 if best == highest else None


def _refinement(scores: dict[float, Score]) -> float:
    best = _best(scores)
    below = max(power for power in scores if power < best)
    above = min(power for power in scores if power > best)
    side = min(below, above, key=lambda power: (-abs(power - best), scores[power]))
    return (best + side) / 2

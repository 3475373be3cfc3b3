"""One finished run, and its stored form."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from curvopt.bench.racing.results import NUMBER

# A run that rises by this many times its start, or its gain, has blown up.
_ERRATIC = 10


@dataclass(frozen=True)
class Trial:
    """One finished run.

    Attributes:
      rate: Its peak learning rate.
      curve: (step, training loss) pairs. Mini-batch losses are averaged between them.
        A fit has (evaluations, loss) at each new lowest loss.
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

    def first_at(self, target: float) -> float:
        """Where its curve first reaches the target, or infinity."""
        return next((n for n, loss in self.curve if loss <= target), math.inf)

    @property
    def lowest(self) -> float:
        """The lowest loss on its curve."""
        return min((loss for _, loss in self.curve), default=math.inf)

    @property
    def erratic(self) -> bool:
        """Whether the training loss rose far above its start."""
        first, *_ = losses = [loss for _, loss in self.curve] or [0.0]
        return max(losses) - first > _ERRATIC * max(abs(first), first - min(losses))

    @property
    def score(self) -> tuple[float, float]:
        """What tuning minimises: steps to the tolerance, else the validation loss."""
        if self.reached is None:
            return math.inf, self.loss("validation")
        return self.reached, 0.0


def stored_form(metrics: Iterable[str], is_fit: bool = False) -> dict[str, Any]:
    """What a trial's record must hold, for `results.checked`."""
    curve, final = [[int, NUMBER], ...], dict.fromkeys(metrics, NUMBER | None)
    if is_fit:
        return {"curve": curve, "answer": final}
    held_out = {"validation": final, "test": final}
    return {"rate": NUMBER, "curve": curve, "reached": int | None, "held_out": held_out}

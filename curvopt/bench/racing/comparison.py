"""What `compare` returns."""

import base64
import json
import math
import os
import statistics
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from curvopt.bench.racing import results, standings
from curvopt.bench.racing.results import NUMBER
from curvopt.bench.racing.standings import Standing
from curvopt.bench.racing.trial import Trial, stored_form
from curvopt.bench.reports import tables

if TYPE_CHECKING:
    from curvopt.bench.reports.plots import Plot

SUMMARY = "comparison"
# Timings are noisy, so a smaller gain is no reason to leave the baseline.
_WORTHWHILE = 0.75
# Losses that differ by a smaller share look alike in the table.
_VISIBLE = 1e-3
_STANDING = {
    "name": str,
    "rate": NUMBER | None,
    "bracketed": bool,
    "trials": [stored_form(["loss"])] * 2 + [...],
    "steps": [NUMBER | None] * 2 + [...],
    "step_seconds": NUMBER,
}
_LATER = {"settings": dict, "outcome": str}
_FORM = {"steps": int, "full_batch": bool, "standings": [_STANDING, _STANDING, ...]}
_ADVICE = "`Comparison.load` reads what `Comparison.save` wrote."


class Comparison:
    """The result of `compare`. It prints as a table, and shows itself in a notebook.

    Attributes:
      standings (dict[str, Standing]): Each optimizer's figures, by name.
      steps (int): The length of a run.
      full_batch (bool): Whether each step saw all of the data.
    """

    def __init__(self, text: str, place: str = "records") -> None:
        self._text, records = text, json.loads(text)["records"]
        summary = results.checked(records, {SUMMARY: _FORM}, place, _ADVICE)[SUMMARY]
        self.steps: int = summary["steps"]
        self.full_batch: bool = summary["full_batch"]
        self.standings: dict[str, Standing] = {}
        stored = records[SUMMARY]["standings"]
        for fields, whole in zip(summary["standings"], stored, strict=True):
            fields["trials"] = [Trial(**trial) for trial in fields["trials"]]
            fields["steps"] = [math.inf if n is None else n for n in fields["steps"]]
            # Files from 0.2.0 have neither of these, and knew only of divergence.
            outcome = "succeeded" if Standing(**fields).stable else "diverged"
            later = {"settings": {}, "outcome": outcome} | whole
            fields |= results.checked(later, _LATER, place, _ADVICE)
            self.standings[fields["name"]] = Standing(**fields)
        first = records[SUMMARY].get("first_step_seconds", {})
        form: dict = dict.fromkeys(self.standings if first else (), NUMBER)
        self._first_steps = results.checked(
            first, form, f"{place}: first steps", _ADVICE
        )
        form = {SUMMARY: {"code": dict.fromkeys(self.standings, str)}}
        self._code = results.checked(records, form, place, _ADVICE)[SUMMARY]["code"]
        self._baseline = standings.baseline(list(self.standings.values()))

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Comparison":
        """Reads what `save` wrote."""
        file = Path(path).expanduser()
        if SUMMARY not in results.load(file, _ADVICE)["records"]:
            raise ValueError(f"{file} is not of a finished `compare`.")
        return cls(file.read_text(encoding="utf-8"), f"In {file}, records")

    def save(self, path: str | os.PathLike) -> None:
        """Writes JSON, with every trial, the versions and the hardware."""
        results.write(Path(path).expanduser(), self._text)

    @property
    def best(self) -> str | None:
        """The name of the one to use, or None if no run succeeded.

        Of those that did, it is the quickest to the baseline's loss. A baseline that
        succeeded keeps its place unless that one saves a quarter of the time, and its
        slowest seed beats the baseline's quickest.
        """
        base = self._baseline
        able = [s for s in self.standings.values() if s.outcome == "succeeded"]
        if base.outcome == "succeeded":
            able = [base] + [
                s
                for s in able
                if s.seconds <= _WORTHWHILE * base.seconds
                and max(s.steps) * s.step_seconds < min(base.steps) * base.step_seconds
            ]
        return min(able, key=lambda s: s.seconds).name if able else None

    def code(self, name: str | None = None) -> str:
        """The line that builds an optimizer as it was run. By default, the best."""
        name = self.best if name is None else name
        if name is None:
            raise ValueError("No optimizer succeeded, so there is none to choose.")
        if name not in self._code:
            raise ValueError(f"`name` must be one of {list(self._code)}; got {name!r}.")
        return self._code[name]

    def plot(self, path: str | os.PathLike | None = None) -> "Plot":
        """Draws the training loss by step and by second. Saves it, if given a path."""
        from curvopt.bench.reports import plots  # Matplotlib is slow to import.

        curves, timed = {}, {}
        for name, standing in self.standings.items():
            curve = np.reshape(standing.trials[0].curve, (-1, 2)) + np.array([1.0, 0.0])
            if self.full_batch:
                # A line search's rejected trial points are not its answer.
                curve[:, 1] = np.minimum.accumulate(curve[:, 1])
            curves[name], timed[name] = curve, curve * [standing.step_seconds, 1]
        figure, [[left, right]] = plots.panels(1, 2)
        label = "lowest loss so far" if self.full_batch else "training loss"
        plots.losses(left, "By step", curves, "step", label)
        plots.losses(right, "By time", timed, "seconds, without compilation", label)
        stable = [curves[name] for name, s in self.standings.items() if s.stable]
        for panel in left, right:
            plots.zoom(panel, stable)
        if path is not None:
            figure.savefig(Path(path).expanduser())
        return figure

    def __repr__(self) -> str:
        advice = ["\n".join(lines) for lines in self._advice()]
        return "\n\n".join([self._title(), tables.plain(self._rows()), *advice])

    def _repr_html_(self) -> str:
        picture = base64.b64encode(self.plot()._repr_png_()).decode()
        parts = [
            tables.elements("p", self._title()),
            tables.html(self._rows()),
            f'<img alt="Training losses" src="data:image/png;base64,{picture}">',
        ]
        for sentence, *code in self._advice():
            parts += [tables.elements("p", sentence), tables.elements("pre", *code)]
        # The classes keep Jupyter from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _title(self) -> str:
        seeds, kind = len(self._baseline.trials), "full" if self.full_batch else "mini"
        spread = f"; median and range of {seeds} seeds" if seeds > 1 else ""
        return f"{self.steps} {kind}-batch steps{spread}"

    def _rows(self) -> list[dict[str, str]]:
        heading = "Final loss" if self.full_batch else "Test loss"
        field = list(self.standings.values())
        rows = standings.rows(field, self.steps, heading)
        for row, seconds in zip(rows, self._first_steps.values(), strict=False):
            row["Compile, s"] = f"{seconds:.1f}"
        ranks = {s.name: (s.outcome != "succeeded", s.seconds, s.loss) for s in field}
        return sorted(rows, key=lambda row: ranks[row["Optimizer"]])

    def _advice(self) -> list[tuple[str, ...]]:
        """Sentences, each with its line of code. The best one's comes last."""
        if self.best is None:
            if not any(s.stable for s in self.standings.values()):
                return [("Every optimizer diverged, on one seed at least.",)]
            return [("No optimizer lowered the loss on every seed.",)]
        base, best = self._baseline, self.standings[self.best]
        verdict = f"Keep {base.name}. Nothing reaches its loss clearly sooner:"
        if base.outcome == "stopped short":
            verdict = f"{base.name} stops short, and {best.name} does not:"
        elif best is not base:
            gain = base.seconds / best.seconds
            verdict = (
                f"{best.name} reaches {base.name}'s loss {gain:.1f} times sooner, in a "
                f"run of about {statistics.median(best.steps):.0f} steps. As run for "
                f"all {self.steps}:"
            )
        advice: list[tuple[str, ...]] = [(verdict, self.code())]
        succeeded = (s for s in self.standings.values() if s.outcome == "succeeded")
        lowest = min(succeeded, key=lambda standing: standing.loss)
        to_beat = min(trial.loss() for trial in best.trials)
        if all(t.loss() < to_beat - _VISIBLE * abs(to_beat) for t in lowest.trials):
            aside = f"At equal steps, {lowest.name} ends lowest:"
            advice.insert(0, (aside, self.code(lowest.name)))
        if not base.bracketed:
            doubt = f"No best rate was found for {base.name}, so it is a weak baseline."
            advice.insert(0, (doubt,))
        elif statistics.median(base.steps) < self.steps / 2 and not self.full_batch:
            doubt = (
                f"{base.name} gains nothing from half of these steps, so noise or "
                "overfitting may decide this race. Try fewer `steps`."
            )
            advice.insert(0, (doubt,))
        return advice

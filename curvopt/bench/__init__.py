"""Races between optimizers: `compare` on your problem, and the commands on ours."""

from importlib.util import find_spec

if _missing := [n for n in ("cpuinfo", "matplotlib", "rich") if not find_spec(n)]:
    raise ModuleNotFoundError(
        f"curvopt.bench needs the `compare` extra (missing: {', '.join(_missing)}). "
        'In a clone of curvopt, run: pip install ".[compare]"',
        name=_missing[0],
    )

from curvopt.bench.baselines.optimizers import muon
from curvopt.bench.racing.compare import compare
from curvopt.bench.racing.comparison import Comparison
from curvopt.bench.racing.standings import Standing

__all__ = ["Comparison", "Standing", "compare", "muon"]

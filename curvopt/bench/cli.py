"""The command line. Each command is the function of its name in `suites`."""

import importlib
import sys
from collections.abc import Sequence

from cyclopts import App, Parameter

import curvopt
from curvopt.bench.errors import BenchError

app = App(
    name="curvopt",
    help="Run curvopt's optimizers beside tuned baselines.",
    version=curvopt.__version__,
    # An option that takes several values needs at least one.
    default_parameter=Parameter(negative=(), consume_multiple=1),
    result_action="return_value",
)
bench = App(name="bench", help="Measure the optimizers. An interrupted run resumes.")
app.command(bench)
_BENCHMARKS = (
    "step",
    "train",
    "rates",
    "sizes",
    "fit",
    "solve",
    "squares",
    "interfaces",
    "pinn",
    "torch",
    "sketch",
    "scaling",
)
for _name in "demo", "reproduce", *_BENCHMARKS:
    _suite = importlib.import_module(f"curvopt.bench.suites.{_name}")
    (bench if _name in _BENCHMARKS else app).command(getattr(_suite, _name))


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. What the user can fix is told without a traceback."""
    try:
        app(arguments)
    except (BenchError, OSError) as error:
        sys.exit(f"curvopt: {error}")

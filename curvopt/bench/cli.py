"""The command line."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Annotated, get_args

from cyclopts import App, Parameter
from cyclopts.types import PositiveInt

from curvopt.bench.errors import BenchError
from curvopt.bench.report import Report
from curvopt.bench.suites import demo as demo_suite
from curvopt.bench.suites import reproduce as reproduce_suite

app = App(
    name="curvopt",
    help="Run curvopt's optimizers beside tuned baselines.",
    version=metadata.version("curvopt-jax"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)

Out = Annotated[Path, Parameter(help="The folder for tables, plots and result files.")]
Data = Annotated[
    tuple[Path, ...],
    Parameter(
        env_var="CURVOPT_DATA",
        help="A folder that holds the data sets; repeat it for several. "
        "Without one, they are downloaded to a cache.",
        show_default=False,
    ),
]


@app.command
def demo(*, out: Out = Path("results/demo")) -> None:
    """Train a small Flax network with ROC, AngularGrad and Adam. Needs no download."""
    with _reporting(out) as report:
        demo_suite.run(report)


@app.command
def reproduce(
    *experiments: reproduce_suite.Name,
    data: Data = (),
    out: Out = Path("results/reproduce"),
    seeds: PositiveInt = 5,
    epochs: PositiveInt = 20,
) -> None:
    """Rerun the published ROC experiments. An interrupted run resumes.

    Args:
      experiments: Which to run. By default, all four.
      seeds: Runs for each figure.
      epochs: The length of an MNIST run.
    """
    with _reporting(out) as report:
        names = experiments or get_args(reproduce_suite.Name)
        reproduce_suite.run(report, names, data, seeds, epochs)


@contextmanager
def _reporting(out: Path) -> Iterator[Report]:
    report = Report(out)
    with report.progress:
        yield report


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. What the user can mend is told without a traceback."""
    try:
        app(arguments)
    except (BenchError, OSError) as error:
        sys.exit(f"curvopt: {error}")

"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from curvopt.bench.problems import workloads
from curvopt.bench.racing import contestants

Out = Annotated[Path, Parameter(help="The folder for tables, plots and result files.")]
Workloads = Annotated[tuple[workloads.Name, ...], Parameter(help="What to train.")]
Optimizers = Annotated[
    tuple[contestants.Name, ...], Parameter(help="What to run beside the baseline.")
]
Size = Annotated[workloads.Size, Parameter(help="Small suits a CPU, and large a GPU.")]
_DATA = "Folders that hold the data sets. Without any, they are downloaded to a cache."
Data = Annotated[
    tuple[Path, ...], Parameter(help=_DATA, env_var="CURVOPT_DATA", show_default=False)
]

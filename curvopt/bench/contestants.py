"""The optimizers that the suites race. All but the rate is the library's default."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import optax

import curvopt
from curvopt.bench.problem import Contestant
from curvopt.core.trees import Tree

_ADAMS_RATE = 3e-3


def _muon_matrices(params: Tree) -> Tree:
    """Muon's authors advise it for hidden kernels, and Adam for all else."""

    def axes(path: tuple, leaf: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        name = jax.tree_util.keystr(path).lower()
        if leaf.ndim < 2 or "embed" in name or "head" in name:
            return None
        last = leaf.ndim - 1
        return optax.contrib.MuonDimensionNumbers(tuple(range(last)), last)

    return jax.tree.map_with_path(axes, params)


ROC = Contestant("ROC", curvopt.roc, 1.0)
ROC_SKETCH = Contestant("ROC sketch", partial(curvopt.roc, history="sketch"), 1.0)
ROC_LEAF = Contestant("ROC leaf", partial(curvopt.roc, granularity="leaf"), 1.0)
ROC_ELEMENT = Contestant(
    "ROC element", partial(curvopt.roc, granularity="element"), 0.5
)
ANGULAR_COS = Contestant("AngularGrad cos", curvopt.angulargrad, 3e-3)
ANGULAR_TAN = Contestant(
    "AngularGrad tan", partial(curvopt.angulargrad, variant="tan"), 6e-3
)
KRONECKER = Contestant("kronecker", curvopt.kronecker, 1e-2)
KRONECKER_WIDE = Contestant(
    "kronecker, blocks of 1024", partial(curvopt.kronecker, block_size=1024), 1e-2
)
ADAM = Contestant("Adam", optax.adam, _ADAMS_RATE)
ADAMW = Contestant("AdamW", optax.adamw, _ADAMS_RATE)
SGD = Contestant("SGD+momentum", partial(optax.sgd, momentum=0.9), 0.1)
RMSPROP = Contestant("RMSprop", optax.rmsprop, 1e-3)
ADAGRAD = Contestant("Adagrad", optax.adagrad, 0.1)
MUON = Contestant(
    "Muon",
    partial(
        optax.contrib.muon,
        muon_weight_dimension_numbers=_muon_matrices,
        # Gives its steps Adam's size, so that one rate serves both of its parts.
        consistent_rms=0.2,
    ),
    1e-2,
)

Name = Literal[
    "adam",
    "adamw",
    "sgd",
    "muon",
    "roc",
    "roc-sketch",
    "roc-leaf",
    "roc-element",
    "angulargrad-cos",
    "angulargrad-tan",
    "kronecker",
    "kronecker-wide",
]
_BY_NAME: dict[Name, Contestant] = {
    "adam": ADAM,
    "adamw": ADAMW,
    "sgd": SGD,
    "muon": MUON,
    "roc": ROC,
    "roc-sketch": ROC_SKETCH,
    "roc-leaf": ROC_LEAF,
    "roc-element": ROC_ELEMENT,
    "angulargrad-cos": ANGULAR_COS,
    "angulargrad-tan": ANGULAR_TAN,
    "kronecker": KRONECKER,
    "kronecker-wide": KRONECKER_WIDE,
}


def start_rate(builder: Callable) -> float:
    """Where tuning starts for a builder: Adam's rate, unless it is known here."""
    for contestant in _BY_NAME.values():
        if _unwrapped(contestant.build) is _unwrapped(builder) and contestant.rate:
            return contestant.rate
    return _ADAMS_RATE


def _unwrapped(builder: Callable) -> Callable:
    return builder.func if isinstance(builder, partial) else builder


def named(*names: Name) -> list[Contestant]:
    """The contestants with these command-line names, each once."""
    return [_BY_NAME[name] for name in dict.fromkeys(names)]

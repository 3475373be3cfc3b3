"""Optax's optimizers, tuned from a usual rate. Unnamed settings are its defaults."""

from functools import partial

import jax
import optax

from curvopt.bench.racing.problem import Contestant


def _muon_axes(
    path: tuple, leaf: jax.Array
) -> optax.contrib.MuonDimensionNumbers | None:
    """Muon's authors advise it for hidden kernels, and Adam for all else."""
    name, last = jax.tree_util.keystr(path).lower(), leaf.ndim - 1
    if leaf.ndim < 2 or "embed" in name or "head" in name:
        return None
    return optax.contrib.MuonDimensionNumbers(tuple(range(last)), last)


ADAM = Contestant("Adam", optax.adam, 3e-3)
ADAMW = Contestant("AdamW", optax.adamw, 3e-3)
# Optax's default is no momentum. This is the usual one, and ROC's.
SGD = Contestant("SGD+momentum", partial(optax.sgd, momentum=0.9), 0.1)
RMSPROP = Contestant("RMSprop", optax.rmsprop, 1e-3)
ADAGRAD = Contestant("Adagrad", optax.adagrad, 0.1)
_muon = partial(
    optax.contrib.muon,
    muon_weight_dimension_numbers=partial(jax.tree.map_with_path, _muon_axes),
    # Gives its steps Adam's size, so that one rate serves both of its parts.
    consistent_rms=0.2,
)
MUON = Contestant("Muon", _muon, 1e-2)

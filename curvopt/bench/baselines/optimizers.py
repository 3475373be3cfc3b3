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


def muon(
    rate: optax.ScalarOrSchedule, b2: float = 0.999, weight_decay: float = 0.0
) -> optax.GradientTransformation:
    """`optax.contrib.muon`, set up as the races run it.

    Muon takes the kernels, with inputs before outputs, unless "embed" or "head" is in
    their path. Adam takes the rest, with this `b2`. Both share the rate and the decay.
    """
    return optax.contrib.muon(
        rate,
        weight_decay=weight_decay,
        adam_b2=b2,
        adam_weight_decay=weight_decay,
        muon_weight_dimension_numbers=partial(jax.tree.map_with_path, _muon_axes),
        # Gives its steps Adam's size, so that one rate serves both of its parts.
        consistent_rms=0.2,
    )


# What experts tune beside the rate. Each starts from what is most often best.
NESTEROV = {"nesterov": (True, False)}
B2 = {"b2": (0.95, 0.999)}
DECAY = {"weight_decay": (0.1, 0.0)}

ADAM = Contestant("Adam", optax.adam, 3e-3)
ADAMW = Contestant("AdamW", optax.adamw, 3e-3, choices=NESTEROV | B2 | DECAY)
# Optax's default is no momentum. This is the usual one, and ROC's.
SGD = Contestant(
    "SGD+momentum", partial(optax.sgd, momentum=0.9), 0.1, choices=NESTEROV
)
RMSPROP = Contestant("RMSprop", optax.rmsprop, 1e-3)
ADAGRAD = Contestant("Adagrad", optax.adagrad, 0.1)
MUON = Contestant("Muon", muon, 1e-2, choices=B2 | DECAY)


def lbfgs(variables: int) -> Contestant:
    """With its default 10 pairs, and with 100 where their vectors are small."""
    pairs = (10, 100) if variables <= 100_000 else (10,)
    return Contestant(
        "L-BFGS", lambda _, **o: optax.lbfgs(**o), choices={"memory_size": pairs}
    )

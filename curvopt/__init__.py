"""Curvature-aware optimizers for JAX, as Optax transformations."""

from curvopt.optimizers.angulargrad import (
    ScaleByAngularGradState,
    angulargrad,
    scale_by_angulargrad,
)
from curvopt.optimizers.roc import ScaleByRocState, roc, scale_by_roc

__all__ = [
    "ScaleByAngularGradState",
    "ScaleByRocState",
    "angulargrad",
    "roc",
    "scale_by_angulargrad",
    "scale_by_roc",
]

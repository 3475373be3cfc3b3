"""Curvature-aware optimizers for JAX, as Optax transformations."""

from curvopt.diagnostics import diagnostics
from curvopt.optimizers.angulargrad import (
    ScaleByAngularGradState,
    angulargrad,
    scale_by_angulargrad,
)
from curvopt.optimizers.roc import ScaleByRocState, roc, scale_by_roc
from curvopt.optimizers.track_curvature import TrackCurvatureState, track_curvature

__all__ = [
    "ScaleByAngularGradState",
    "ScaleByRocState",
    "TrackCurvatureState",
    "angulargrad",
    "diagnostics",
    "roc",
    "scale_by_angulargrad",
    "scale_by_roc",
    "track_curvature",
]

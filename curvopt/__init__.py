"""Curvature-aware optimizers for JAX, as Optax transformations."""

from curvopt.diagnostics import diagnostics
from curvopt.optimizers.angulargrad import (
    ScaleByAngularGradState,
    angulargrad,
    scale_by_angulargrad,
)
from curvopt.optimizers.roc.builders import roc, scale_by_roc
from curvopt.optimizers.roc.by_element import ScaleByElementRocState
from curvopt.optimizers.roc.by_norms import ScaleByRocState
from curvopt.optimizers.track_curvature import TrackCurvatureState, track_curvature

__all__ = [
    "ScaleByAngularGradState",
    "ScaleByElementRocState",
    "ScaleByRocState",
    "TrackCurvatureState",
    "angulargrad",
    "diagnostics",
    "roc",
    "scale_by_angulargrad",
    "scale_by_roc",
    "track_curvature",
]

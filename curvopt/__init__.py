"""Curvature-aware optimizers for JAX, as Optax transformations."""

import importlib
from types import ModuleType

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


def __getattr__(name: str) -> ModuleType:
    """Loads `curvopt.bench` on first use."""
    if name == "bench":
        return importlib.import_module("curvopt.bench")
    raise AttributeError(f"module 'curvopt' has no attribute {name!r}")

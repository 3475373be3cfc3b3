"""Curvature-aware optimizers for JAX, as Optax transformations."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from curvopt.diagnostics import diagnostics
from curvopt.optimizers.angulargrad import (
    ScaleByAngularGradState,
    angulargrad,
    scale_by_angulargrad,
)
from curvopt.optimizers.gauss_newton.builder import gauss_newton
from curvopt.optimizers.gauss_newton.state import GaussNewtonState
from curvopt.optimizers.kronecker.builders import kronecker, scale_by_kronecker
from curvopt.optimizers.kronecker.stacks import ScaleByKroneckerState
from curvopt.optimizers.low_rank.builders import low_rank, scale_by_low_rank
from curvopt.optimizers.low_rank.state import ScaleByLowRankState
from curvopt.optimizers.quasi_newton.builder import best_params, quasi_newton
from curvopt.optimizers.quasi_newton.step import QuasiNewtonState
from curvopt.optimizers.roc.builders import roc, scale_by_roc
from curvopt.optimizers.roc.by_element import ScaleByElementRocState
from curvopt.optimizers.roc.by_norms import ScaleByRocState
from curvopt.optimizers.track_curvature import TrackCurvatureState, track_curvature
from curvopt.solvers.least_squares import least_squares
from curvopt.solvers.minimize import minimize
from curvopt.solvers.result import Result, Status

if TYPE_CHECKING:
    from curvopt import bench as bench
    from curvopt import torch as torch

__version__ = "0.3.0"
__all__ = [
    "GaussNewtonState",
    "QuasiNewtonState",
    "Result",
    "ScaleByAngularGradState",
    "ScaleByElementRocState",
    "ScaleByKroneckerState",
    "ScaleByLowRankState",
    "ScaleByRocState",
    "Status",
    "TrackCurvatureState",
    "angulargrad",
    "best_params",
    "diagnostics",
    "gauss_newton",
    "kronecker",
    "least_squares",
    "low_rank",
    "minimize",
    "quasi_newton",
    "roc",
    "scale_by_angulargrad",
    "scale_by_kronecker",
    "scale_by_low_rank",
    "scale_by_roc",
    "track_curvature",
]


def __getattr__(name: str) -> ModuleType:
    """Loads `curvopt.bench` or `curvopt.torch` on first use."""
    if name in ("bench", "torch"):
        return importlib.import_module(f"curvopt.{name}")
    raise AttributeError(f"module 'curvopt' has no attribute {name!r}")

"""curvopt's optimizers as `torch.optim` classes. They run the same JAX code."""

import os

# JAX reads this when it first uses a GPU, and would take three quarters of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'curvopt.torch needs PyTorch. In a clone, run: pip install ".[torch]"'
    ) from error

from curvopt.torch.methods import AngularGrad, Kronecker, LowRank
from curvopt.torch.optimizer import Optimizer
from curvopt.torch.quasi_newton import QuasiNewton
from curvopt.torch.roc import ROC

__all__ = ["ROC", "AngularGrad", "Kronecker", "LowRank", "Optimizer", "QuasiNewton"]

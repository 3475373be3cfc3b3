"""The choice of linear algebra, from the problem's shape."""

from typing import Literal

from curvopt.optimizers.gauss_newton.gram import Kernel, Normal
from curvopt.optimizers.gauss_newton.matrix_free import MatrixFree
from curvopt.optimizers.gauss_newton.model import Model
from curvopt.optimizers.gauss_newton.triangular import Triangular

Solver = Literal["auto", "qr", "cholesky", "kernel", "cg"]
FEW_PARAMS = 256
# The most entries of a Jacobian that is kept, and the longest side that is factored.
MOST_ENTRIES, LONGEST_SIDE = 2**27, 8192
_MODELS: dict[str, type[Model]] = {
    "qr": Triangular,
    "cholesky": Normal,
    "kernel": Kernel,
    "cg": MatrixFree,
}


def model_for(solver: Solver, residuals: int, params: int) -> type[Model]:
    """Refuses a solver whose matrices would pass the limits."""
    kept = residuals * params <= MOST_ENTRIES
    fits = {
        "qr": params <= LONGEST_SIDE,
        "cholesky": kept and params <= LONGEST_SIDE,
        "kernel": kept and residuals <= LONGEST_SIDE,
        "cg": True,
    }
    if solver == "auto":
        solver = "qr" if params <= FEW_PARAMS else "cholesky"
        solver = "kernel" if residuals < params else solver
        return _MODELS[solver if fits[solver] else "cg"]
    if not fits[solver]:
        raise ValueError(
            f'solver="{solver}" cannot take {residuals:,} residuals of {params:,} '
            f"params: it keeps at most {MOST_ENTRIES:,} entries of a Jacobian, and "
            f'factors at most {LONGEST_SIDE:,} rows. Pass solver="auto".'
        )
    return _MODELS[solver]

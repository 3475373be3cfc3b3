"""The choice of a model, from what the loss costs beside it."""

import math
from typing import Any

from curvopt.core.tracing import inner_jaxprs
from curvopt.optimizers.quasi_newton.builder import DENSE_BY_DEFAULT, DENSE_START, Model

# Up to this many coordinates, a dense step costs no more than a limited-memory one.
_ALWAYS_DENSE = 300
# A gradient costs about this many evaluations of the loss.
_GRADIENT = 3
_LEAST_START = 8


def model_for(size: int, loss: Any) -> Model:
    """Dense, unless its step would cost more than the gradient of `loss`, a jaxpr."""
    worth_it = size <= _ALWAYS_DENSE or size**2 <= _GRADIENT * _operations(loss)
    return "dense" if size <= DENSE_BY_DEFAULT and worth_it else "limited"


def dense_start(size: int) -> int:
    """Few params need few pairs, and the pairs are most of a small step's cost."""
    return min(max(2 * size, _LEAST_START), DENSE_START)


def _operations(jaxpr: Any) -> float:
    """A rough count, which is infinite with a loop of unknown length."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, variables = equation.primitive.name, equation.invars + equation.outvars
        sizes = [math.prod(getattr(v.aval, "shape", ())) for v in variables]
        if inner := inner_jaxprs(equation):
            repeats = equation.params.get("length", math.inf if name == "while" else 1)
            total += repeats * (1 + sum(map(_operations, inner)))
        elif name in ("dot_general", "conv_general_dilated"):
            # Matrices of m × k, k × n and m × n entries take 2 m k n.
            total += 2 * math.sqrt(math.prod(sizes))
        else:
            total += max(sizes, default=0)
    return total

"""What a user's function is made of, and running it apart from differentiation."""

from collections.abc import Callable
from typing import Any

import jax

from curvopt.core.trees import Tree


def undifferentiated(function: Callable[[], Tree]) -> Tree:
    """`function()`, with the gradient stopped at everything that it closes over."""
    closed, inputs = jax.closure_convert(function)
    return closed(*jax.lax.stop_gradient(inputs))


def inner_jaxprs(equation: Any) -> list:
    """The bodies of a loop, a branch or a call."""
    return [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]


def primitives(jaxpr: Any) -> set[str]:
    """The names of all its operations, at any depth."""
    inner = {id(x): x for equation in jaxpr.eqns for x in inner_jaxprs(equation)}
    own = {equation.primitive.name for equation in jaxpr.eqns}
    return own.union(*map(primitives, inner.values()))

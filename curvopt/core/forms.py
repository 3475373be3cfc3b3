"""A tree that holds functions, as arrays for jit and a form to compile for."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from curvopt.core.reuse import reused
from curvopt.core.trees import Tree

Leaves = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Form:
    """All of a tree but its arrays.

    Attributes:
      structure: Of the tree.
      roles: For each leaf: "free" if it is optimized, else "given" or "static".
      static: The leaves that are no arrays, such as functions and Python integers.
    """

    structure: Any
    roles: tuple[str, ...]
    static: tuple = dataclasses.field(compare=False)

    def joined(self, free: Leaves, given: Leaves) -> Tree:
        """The tree."""
        sources = {
            "free": iter(free),
            "given": iter(given),
            "static": iter(self.static),
        }
        return self.structure.unflatten([next(sources[role]) for role in self.roles])


def parted(tree: Tree, is_free: Sequence[bool] = ()) -> tuple[Leaves, Leaves, Form]:
    """The free leaves, the other arrays, and the rest. `is_free` may stop short."""
    leaves, structure = jax.tree.flatten(tree)
    groups: dict[str, list] = {"free": [], "given": [], "static": []}
    roles = []
    for i, leaf in enumerate(leaves):
        traceable = is_array(leaf) or isinstance(leaf, (float, complex))
        free = i < len(is_free) and is_free[i]
        roles.append("free" if free else "given" if traceable else "static")
        groups[roles[-1]].append(leaf)
    form = Form(structure, tuple(roles), tuple(groups["static"]))
    return groups["free"], groups["given"], form


def compiled_call(function: Callable, *arguments: Tree) -> Tree:
    """`jax.jit(function)(*arguments)`, for arguments that hold a user's functions."""
    _, given, form = parted(arguments)

    def build() -> Callable:
        return jax.jit(lambda given: function(*form.joined([], given)))

    with reused(build, form=(function, form), reads=form.static) as program:
        return program(given)


def is_array(leaf: Any) -> bool:
    """Whether it is JAX's or NumPy's, and holds numbers or booleans."""
    numpy = (
        isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind not in "OSUMm"
    )
    return numpy or isinstance(leaf, jax.Array)

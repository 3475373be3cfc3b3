"""A user's call, as arrays that jit can take and a form that it compiles for."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.core import checks
from curvopt.core.trees import Tree, arrays_per_leaf
from curvopt.core.vectors import Space
from curvopt.optimizers.bounds import Bounds, per_param

Leaves = list[jax.Array]


class Arrays(NamedTuple):
    """What may change from call to call with no new compilation.

    Attributes:
      free: The leaves of the params that are optimized.
      given: The other arrays of the params, the function and its arguments.
      bounds: Of `free`. An entry that is fixed has equal ones.
    """

    free: Leaves
    given: Leaves
    bounds: Bounds | None


@dataclasses.dataclass(frozen=True)
class Form:
    """The rest of a call.

    Attributes:
      structure: Of (params, function, arguments).
      roles: For each leaf of that: "free", "given" or "static".
      static: The leaves that are no arrays, such as functions and Python integers.
    """

    structure: Any
    roles: tuple[str, ...]
    static: tuple = dataclasses.field(compare=False)

    def joined(self, free: Leaves, given: Leaves) -> tuple[Tree, Callable, tuple]:
        """The params, the function and its arguments."""
        sources = {
            "free": iter(free),
            "given": iter(given),
            "static": iter(self.static),
        }
        return self.structure.unflatten([next(sources[role]) for role in self.roles])


def split(
    function: Callable, params: Tree, args: tuple, bounds: Bounds | None, fixed: Tree
) -> tuple[Arrays, Form]:
    """Checks a call, and takes it apart."""
    leaves, structure = jax.tree.flatten((params, function, args))
    masks = arrays_per_leaf("fixed", fixed, params, False)
    is_free = [
        is_number(leaf) and (isinstance(mask, jax.core.Tracer) or not mask.all())
        for leaf, mask in zip(leaves, masks, strict=False)
    ]
    if not any(is_free):
        raise ValueError("`params` holds no number that is not `fixed`.")
    is_free += [False] * (len(leaves) - len(masks))
    groups: dict[str, list] = {"free": [], "given": [], "static": []}
    roles = []
    for leaf, free in zip(leaves, is_free, strict=True):
        traceable = _is_array(leaf) or isinstance(leaf, (float, complex))
        roles.append("free" if free else "given" if traceable else "static")
        groups[roles[-1]].append(_as_inexact(leaf) if free else leaf)
    form, start = Form(structure, tuple(roles), tuple(groups["static"])), groups["free"]

    def of_free(per_leaf: list) -> list:
        return [x for x, free in zip(per_leaf, is_free, strict=False) if free]

    masks = of_free(masks)
    partly = any(isinstance(mask, jax.core.Tracer) or mask.any() for mask in masks)
    if bounds is None and not partly:
        return Arrays(start, groups["given"], None), form
    whole = form.joined(start, groups["given"])[0]
    like = jax.tree.map(lambda x: x if _is_inexact(x) else np.zeros(np.shape(x)), whole)
    sides = per_param((None, None) if bounds is None else bounds, like)
    lower, upper = (of_free(jax.tree.leaves(side)) for side in sides or ())
    if partly:
        lower, upper = (
            list(map(_pinned, masks, start, side)) for side in (lower, upper)
        )
    return Arrays(start, groups["given"], (lower, upper)), form


def packing(free: Leaves) -> tuple[Callable, Callable]:
    """Joins small leaves and parts them again, so that the loop carries few arrays.

    Leaves of several dtypes stay apart, since each is rounded in its own way.
    """
    space = Space(free, None)
    if any(leaf.dtype != space.dtype for leaf in free):
        return list, list
    return space.pack, lambda vector: space.unpack(vector, like=free)


def value_and_aux(output: Any, has_aux: bool) -> tuple[jax.Array, Tree]:
    """Checks what the user's loss gave."""
    if has_aux and not (isinstance(output, (tuple, list)) and len(output) == 2):
        raise TypeError(f"With `has_aux`, `fun` must give (loss, aux); got {output!r}.")
    value, aux = output if has_aux else (output, None)
    meaning = "a function to one real number, or with `has_aux` to (loss, aux)"
    checks.check_scalar("fun", value, jnp.floating, meaning)
    return value, aux


def _pinned(mask: Any, leaf: jax.Array, bound: Any) -> Any:
    if not isinstance(mask, jax.core.Tracer) and not mask.any():
        return bound
    if jnp.iscomplexobj(leaf):
        raise ValueError("`fixed` must hold a complex leaf whole, or not at all.")
    return jnp.where(mask, leaf, bound)


def _is_array(leaf: Any) -> bool:
    numpy = (
        isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind not in "OSUMm"
    )
    return numpy or isinstance(leaf, jax.Array)


def is_number(leaf: Any) -> bool:
    """Booleans, random keys and their unsigned counters are not."""
    if _is_array(leaf):
        kinds = jnp.inexact, jnp.signedinteger
        return any(jnp.issubdtype(leaf.dtype, kind) for kind in kinds)
    return isinstance(leaf, (int, float, complex)) and not isinstance(leaf, bool)


def _is_inexact(leaf: Any) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _as_inexact(leaf: Any) -> Any:
    """A start is often written in whole numbers."""
    if _is_inexact(leaf):
        return leaf
    dtype = jnp.result_type(complex if isinstance(leaf, complex) else float)
    return leaf.astype(dtype) if _is_array(leaf) else np.asarray(leaf, dtype)

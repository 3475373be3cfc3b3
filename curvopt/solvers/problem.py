"""A user's call, as arrays that jit can take and a form that it compiles for."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.core import data
from curvopt.core.forms import Form, Leaves, is_array, parted
from curvopt.core.reuse import reachable
from curvopt.core.trees import Tree, arrays_per_leaf
from curvopt.optimizers.bounds import Bounds, per_param

# A param beyond this may be a time stamp, or another position far from its origin.
_FAR = 1e4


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


def split(
    params: Tree, objective: Tree, bounds: Bounds | None, fixed: Tree
) -> tuple[Arrays, Form]:
    """Checks a call, and takes it apart. The form is of (params, objective)."""
    leaves = jax.tree.leaves(params)
    masks = arrays_per_leaf("fixed", fixed, params, False)
    is_free = [
        is_number(leaf)
        and trained
        and (isinstance(mask, jax.core.Tracer) or not mask.all())
        for leaf, mask, trained in zip(leaves, masks, _trained(params), strict=True)
    ]
    if not any(is_free):
        raise ValueError("`params` holds no number that is not `fixed`.")
    start, given, form = parted((params, objective), is_free)
    start = list(map(_as_inexact, start))
    _check_origins(start, form)

    def of_free(per_leaf: list) -> list:
        return [x for x, free in zip(per_leaf, is_free, strict=True) if free]

    masks = of_free(masks)
    partly = any(isinstance(mask, jax.core.Tracer) or mask.any() for mask in masks)
    if bounds is None and not partly:
        return Arrays(start, given, None), form
    whole = form.joined(start, given)[0]
    like = jax.tree.map(lambda x: x if _is_inexact(x) else np.zeros(np.shape(x)), whole)
    sides = per_param((None, None) if bounds is None else bounds, like)
    lower, upper = (of_free(jax.tree.leaves(side)) for side in sides or ())
    if partly:
        lower, upper = (
            list(map(_pinned, masks, start, side)) for side in (lower, upper)
        )
    return Arrays(start, given, (lower, upper)), form


def _trained(params: Tree) -> list[bool]:
    """For each leaf, False if Flax holds it as state, as it does BatchNorm's means."""
    if isinstance(params, Mapping) and {"params", "batch_stats"} <= params.keys():
        return [
            path[0].key == "params" for path, _ in jax.tree.leaves_with_path(params)
        ]
    # Without NNX loaded, none of its variables can be here.
    nnx = sys.modules.get("flax.nnx")
    variable, param = (nnx.Variable, nnx.Param) if nnx else ((), ())
    nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, variable))
    return [
        isinstance(node, param) or not isinstance(node, variable)
        for node in nodes
        for _ in jax.tree.leaves(node)
    ]


def _check_origins(start: Leaves, form: Form) -> None:
    """A function may subtract an origin from its data in NumPy, but not a param."""
    on_host = (np.ravel(x.real) for x in start if not isinstance(x, jax.Array))
    far = np.concatenate([[], *(x[np.abs(x) > _FAR] for x in on_host)])
    if not far.size:
        return
    for array in filter(data.is_spoiled, reachable(form.static)):
        if ((np.nanmin(array) <= far) & (far <= np.nanmax(array))).any():
            subject = "A param starts within an array that the function reads. It"
            data.refuse_digits(subject, array)


def _pinned(mask: Any, leaf: jax.Array, bound: Any) -> Any:
    if not isinstance(mask, jax.core.Tracer) and not mask.any():
        return bound
    if jnp.iscomplexobj(leaf):
        raise ValueError("`fixed` must hold a complex leaf whole, or not at all.")
    return jnp.where(mask, leaf, bound)


def is_number(leaf: Any) -> bool:
    """Booleans, random keys and their unsigned counters are not."""
    if is_array(leaf):
        kinds = jnp.inexact, jnp.signedinteger
        return any(jnp.issubdtype(leaf.dtype, kind) for kind in kinds)
    return isinstance(leaf, (int, float, complex)) and not isinstance(leaf, bool)


def _is_inexact(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _as_inexact(leaf: Any) -> Any:
    """A start is often written in whole numbers."""
    if _is_inexact(leaf):
        return leaf
    dtype = jnp.result_type(complex if isinstance(leaf, complex) else float)
    return leaf.astype(dtype) if is_array(leaf) else np.asarray(leaf, dtype)

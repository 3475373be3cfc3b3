"""The dtypes in which rules compute, and complex leaves as real coordinates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.core.trees import Tree, with_leaves


class Rounding(NamedTuple):
    """The relative and the absolute error with which an update can place params."""

    eps: float
    tiny: float

    @classmethod
    def of(cls, tree: Tree) -> "Rounding":
        """That of the tree's coarsest dtype."""
        infos = [jnp.finfo(leaf.dtype) for leaf in jax.tree.leaves(tree)]
        return cls(max(float(i.eps) for i in infos), max(float(i.tiny) for i in infos))


def cast(leaf: Any, dtype: Any) -> jax.Array:
    """Converts a leaf, at no cost in eager code if it has the dtype already."""
    if isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type:
        return leaf
    return jnp.asarray(leaf, dtype)


def cast_all(values: Tree, dtype: Any) -> Tree:
    """Converts each leaf. Unlike `optax.tree.cast`, it takes Python numbers too."""
    return jax.tree.map(lambda value: cast(value, dtype), values)


def cast_like(tree: Tree, model: Tree) -> Tree:
    """`optax.tree.cast_like`, but for Python numbers too, and free in eager code."""
    return jax.tree.map(lambda x, y: cast(x, jnp.result_type(y)), tree, model)


def working_dtype(leaf: Any) -> np.dtype:
    """The leaf's dtype, or float32 if it is narrower.

    1e-8 is 0 in float16 and 0.999 is 1 in bfloat16, so neither can hold a rule.
    """
    dtype = jnp.result_type(leaf)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def widen(tree: Tree) -> Tree:
    """Converts each leaf to its working dtype."""
    return jax.tree.map(lambda leaf: cast(leaf, working_dtype(leaf)), tree)


def scalar_dtype(tree: Tree) -> np.dtype:
    """The real dtype for quantities that span the tree: its widest."""
    dtypes = {jnp.finfo(working_dtype(leaf)).dtype for leaf in jax.tree.leaves(tree)}
    return np.result_type(np.float32, *dtypes)


def map_coordinates(rule: Callable[..., Any], *trees: Tree, results: int = 1) -> Any:
    """Maps a real, element-wise rule over trees, in the working dtype.

    The real and imaginary parts of a complex leaf are separate coordinates. A rule
    that returns a tuple of several `results` gives that many trees.
    """

    def on_leaf(*leaves: jax.Array) -> Any:
        leaves = cast_all(leaves, working_dtype(leaves[0]))
        if not jnp.iscomplexobj(leaves[0]):
            return rule(*leaves)
        parts = (rule(*map(part, leaves)) for part in (jnp.real, jnp.imag))
        return jax.tree.map(jax.lax.complex, *parts)

    # The jit traces the rule once for all leaves of one shape.
    mapped = jax.tree.map(jax.jit(on_leaf), *trees)
    if results == 1:
        return mapped
    # Unlike `jax.tree.transpose`, this takes a tree with no leaves.
    found = jax.tree.leaves(mapped)
    return tuple(with_leaves(trees[0], found[i::results]) for i in range(results))

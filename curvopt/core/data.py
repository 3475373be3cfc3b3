"""Data as users bring it: in tables, and in more digits than JAX will keep."""

from typing import Any

import jax
import numpy as np

from curvopt.core.trees import Tree

# Of a column's range. Float32 may not round its entries by more.
_MOST_ROUNDED = 1e-4
# A shorter column's entries may lie close by chance, and a narrower one is a constant.
_LEAST_ROWS, _LEAST_RANGE = 5, 1e-12
_WAY_OUT = (
    "Subtract an origin from them in NumPy, or begin the program with "
    '`jax.config.update("jax_enable_x64", True)`.'
)


def checked_args(args: Any) -> tuple:
    """A function's further arguments, with tables made arrays."""
    # An array would be unpacked into its rows.
    if not isinstance(args, tuple):
        raise TypeError("`args` must be a tuple. For one argument, write `args=(x,)`.")
    args = from_tables(args)
    check_digits("args", args)
    return args


def from_tables(tree: Tree) -> Tree:
    """With each table's column as an array, and each whole table as a dict of those."""

    def arrays(leaf: Any) -> Tree:
        if not hasattr(type(leaf), "to_numpy"):
            return leaf
        if hasattr(leaf, "columns"):
            return {name: leaf[name].to_numpy() for name in leaf.columns}
        return leaf.to_numpy()

    return jax.tree.map(arrays, tree)


def check_digits(name: str, tree: Tree) -> None:
    """Refuses 64-bit arrays, such as Unix times, that 32 bits cannot tell apart."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if is_spoiled(leaf):
            refuse_digits(f"`{name}{jax.tree_util.keystr(path)}`", leaf)


def refuse_digits(subject: str, array: np.ndarray) -> None:
    """Raises the error for an array that `is_spoiled`."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    raise ValueError(
        f"{subject} holds numbers such as {array.flat[-1]}, which need more digits "
        f"than {narrow} has. {_WAY_OUT}"
    )


def is_spoiled(array: Any) -> bool:
    """Whether JAX's conversion would wrap its integers, or blur a column's floats."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iuf":
        return False
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow == array.dtype or not array.size:
        return False
    if array.dtype.kind != "f":
        return bool((array.astype(narrow) != array).any())
    if array.ndim == 0 or len(array) < _LEAST_ROWS:
        return False
    with np.errstate(all="ignore"):
        least, most = np.fmin.reduce(array), np.fmax.reduce(array)
        size, span = np.maximum(-least, most), most - least
        at_risk = np.finfo(narrow).eps * size > _MOST_ROUNDED * span
        at_risk &= span > _LEAST_RANGE * size
        if not at_risk.any():
            return False
        errors = np.abs(array.astype(narrow) - array)
        return bool((at_risk & (errors > _MOST_ROUNDED * span)).any())

"""What a user passes to say what is fitted, and the checks on it."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from curvopt.core import checks
from curvopt.core.data import check_digits, checked_args, from_tables
from curvopt.core.forms import is_array
from curvopt.core.trees import Tree
from curvopt.optimizers.gauss_newton.losses import Loss


class Objective(NamedTuple):
    """A sum of squares.

    Attributes:
      functions: One for each kind of point.
      data: For each, a tree with points along its first axis. With None, the
        function takes no point.
      args: Further arguments of them all.
      loss: Its name.
      loss_scale: The size of residual at which a robust loss turns.
    """

    functions: list[Callable]
    data: list[Tree]
    args: tuple
    loss: Loss
    loss_scale: Any


def check_loss(loss: Any, loss_scale: Any) -> None:
    """Requires a known loss, and a positive scale."""
    checks.check_option("loss", loss, get_args(Loss))
    checks.check_positive(loss_scale=loss_scale)


def checked(
    name: str, functions: Any, data: Tree, args: tuple, loss: Loss, loss_scale: Any
) -> Objective:
    """`name` is that of the argument that holds the functions."""
    args = checked_args(args)
    several = isinstance(functions, (list, tuple))
    listed = list(functions) if several else [functions]
    if not listed or not all(map(callable, listed)):
        raise TypeError(
            f"`{name}` must be a function, or a list of them; got {functions!r}."
        )
    if not several:
        return Objective(listed, [_points("data", data)], args, loss, loss_scale)
    data = [None] * len(listed) if data is None else data
    if not isinstance(data, (list, tuple)) or len(data) != len(listed):
        raise ValueError(
            f"`{name}` holds {len(listed)} functions, so `data` must be a list of as "
            "many sets of points. Put None for a function that takes no point."
        )
    sets = [_points(f"data[{i}]", points) for i, points in enumerate(data)]
    return Objective(listed, sets, args, loss, loss_scale)


def real_vector(output: Tree, reweight: Callable, dtype: Any) -> jax.Array:
    """A function's residuals in one row. A complex one is two."""
    rows = []
    for leaf in _checked_output(output):
        row = reweight(jnp.ravel(leaf))
        rows += [row.real, row.imag] if jnp.iscomplexobj(row) else [row]
    return jnp.concatenate([row.astype(dtype) for row in rows])


def _checked_output(output: Tree) -> list:
    leaves = jax.tree.leaves(output)
    inexact = (
        jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.inexact) for x in leaves
    )
    if not leaves or not all(inexact):
        raise TypeError(
            "The residual function must give floating-point arrays, or a tree of them; "
            f"got {output!r}."
        )
    return leaves


def _points(name: str, data: Tree) -> Tree:
    """With tables, and lists of numbers, made arrays."""

    def is_column(node: Any) -> bool:
        listed = isinstance(node, list) and bool(node)
        return listed and all(isinstance(x, numbers.Number) for x in node)

    if data is None:
        return None
    data = jax.tree.map(
        lambda x: x if is_array(x) else np.asarray(x),
        from_tables(data),
        is_leaf=is_column,
    )
    columns = {keystr(path): x for path, x in jax.tree.leaves_with_path(data)}
    for place, column in columns.items():
        if not is_array(column) and column.ndim:
            raise TypeError(
                f"`{name}{place}` holds {column.dtype}, and not numbers. Leave text "
                "out, and turn dates into seconds from an origin."
            )
        if column.ndim == 0:
            raise TypeError(
                f"`{name}{place}` must be an array of numbers, with points along its "
                f"first axis; got {column!r:.80}. Pass what they share through `args`."
            )
    check_digits(name, data)
    counts = {f"{name}{place}": len(column) for place, column in columns.items()}
    if len(set(counts.values())) != 1:
        raise ValueError(
            f"The arrays of `{name}` must have the same number of points along their "
            f"first axis, but have {counts}. Pass what they share through `args`."
        )
    return data

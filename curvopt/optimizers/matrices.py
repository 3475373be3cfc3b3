"""A leaf of any shape, seen as a stack of real matrices."""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from curvopt.core import checks, sharding
from curvopt.core.trees import Tree, arrays_per_leaf, per_leaf


class MatrixShape(NamedTuple):
    """The shape of a leaf's view. A scalar, a vector or an empty leaf has one row."""

    matrices: int
    rows: int
    columns: int
    # Whether the columns' axes come before the rows' in the leaf.
    transposed: bool = False


def matrix_shapes(params: Tree, stacked: Any) -> list[MatrixShape]:
    """The view of each leaf. `stacked` is as the user gave it."""
    leaves = jax.tree.leaves(params)
    counts = _stacked_axes(params, stacked) if leaves else []
    return [
        _matrix_shape(leaf.shape, leaf.dtype, count)
        for leaf, count in zip(leaves, counts, strict=True)
    ]


def transposed_where(
    shapes: list[MatrixShape], params: Tree, transposed: Any
) -> list[MatrixShape]:
    """With rows and columns exchanged in the leaves that the user's prefix marks."""
    if transposed is False:
        return shapes
    prefix = transposed(params) if checks.is_function(transposed) else transposed
    marks = arrays_per_leaf("transposed", prefix, params, False)
    return [
        MatrixShape(s.matrices, s.columns, s.rows, True) if mark and s.rows > 1 else s
        for s, mark in zip(shapes, marks, strict=True)
    ]


def as_real(leaf: jax.Array) -> jax.Array:
    """A complex leaf's two parts, stacked. A real leaf is itself."""
    return jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf


def as_leaf(array: jax.Array, like: jax.Array) -> jax.Array:
    """Undoes `as_real`."""
    if jnp.iscomplexobj(like):
        return jax.lax.complex(*array)
    return array


def axis_groups(
    lengths: tuple[int, ...], shape: MatrixShape
) -> tuple[tuple[int, ...], ...]:
    """A real leaf's axes in three runs: its stack's, its rows' and its columns'."""
    sizes = [math.prod(lengths[:i]) for i in range(len(lengths))]
    first, second = (
        sizes.index(shape.matrices),
        sizes.index(shape.matrices * shape.rows),
    )
    return lengths[:first], lengths[first:second], lengths[second:]


def product(
    left: jax.Array, right: jax.Array, form: Literal["AB", "AᵀB", "ABᵀ"] = "AB"
) -> jax.Array:
    """A matrix product over the last two axes, at full precision.

    Both `einsum` and `matmul` would leave transposed copies in the program.
    """
    batch = tuple(range(left.ndim - 2))
    summed = (len(batch) + (form != "AᵀB"),), (len(batch) + (form == "ABᵀ"),)
    return jax.lax.dot_general(
        left, right, (summed, (batch, batch)), jax.lax.Precision.HIGHEST
    )


def check_not_split(optimizer: str, tree: Tree) -> None:
    """Refuses leaves that are pieces of matrices, where JAX can tell."""
    if any(map(sharding.varying_axes, jax.tree.leaves(tree))):
        raise ValueError(
            f"{optimizer} cannot take params or gradients that are split by hand "
            "(shard_map), since it mixes the entries along a whole axis. Shard them "
            "under jit, or average the gradients over the devices first."
        )


# Eager code asks at every step.
@functools.cache
def _matrix_shape(shape: tuple[int, ...], dtype: Any, stacked: int) -> MatrixShape:
    if stacked > len(shape):
        raise ValueError(
            f"`stacked` gives {stacked} leading axes to a leaf of shape {shape}. "
            "Give that leaf 0."
        )
    matrices = math.prod(shape[:stacked]) * (2 if dtype.kind == "c" else 1)
    shape = shape[stacked:]
    # A heuristic: the squarest cut parts inputs from outputs in most kernels.
    cuts = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(len(shape) + 1)]
    rows, columns = min(reversed(cuts), key=max)
    if matrices == 0 or min(rows, columns) < 2:
        return MatrixShape(matrices, 1, rows * columns)
    return MatrixShape(matrices, rows, columns)


def _stacked_axes(params: Tree, stacked: Any) -> list[int]:
    prefix = stacked(params) if checks.is_function(stacked) else stacked
    try:
        entries = per_leaf(prefix, params, lambda node: node is None)
    except ValueError as error:
        raise ValueError(
            "`stacked` must be a number of leading axes, a prefix of the params tree "
            f"that holds those, or a function that returns one; got {stacked!r}."
        ) from error
    counts = [0 if entry is None else entry for entry in entries]
    for count in counts:
        checks.check_count("stacked", count, least=0)
    return list(map(int, counts))

"""Sums over whole trees, with leaves that `pmap` or `shard_map` may have split."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from curvopt.core.dtypes import cast, scalar_dtype
from curvopt.core.sharding import varying_axes
from curvopt.core.trees import Tree, group_indices, per_leaf

Axes = tuple[str, ...]
# The mapped axes that split each leaf, or None to read them from the leaves' types.
LeafAxes = tuple[Axes, ...] | None


def leaf_axes(axis_name: Any, tree: Tree) -> LeafAxes:
    """Spreads the user's `axis_name`, perhaps a tree prefix, over `tree`'s leaves."""
    if axis_name is None:
        return None
    try:
        return tuple(
            (names,) if isinstance(names, str) else tuple(names or ())
            for names in per_leaf(axis_name, tree, _is_names)
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            "`axis_name` must be a name, a tuple of names, or a prefix of the "
            f"params tree that holds those or None; got {axis_name!r}."
        ) from error


def splitting_axes(leaves: Sequence[jax.Array], axes: LeafAxes) -> list[Axes]:
    """The mapped axes over which each leaf's pieces must be summed."""
    if axes is None:
        return [tuple(sorted(varying_axes(leaf))) for leaf in leaves]
    return [
        tuple(name for name in names if name in varying_axes(leaf) or _untracked(name))
        for leaf, names in zip(leaves, axes, strict=True)
    ]


def total(sums: Sequence[jax.Array], axes: Sequence[Axes]) -> jax.Array:
    """Adds partial sums over each other and their devices, counting replicas once."""
    dtype = scalar_dtype(sums)
    parts = (
        jax.lax.psum(sum(cast(sums[i], dtype) for i in group), axes[group[0]])
        for group in group_indices(axes)
    )
    return sum(parts, jnp.zeros((), dtype))


def leaf_totals(sums: Sequence[jax.Array], axes: Sequence[Axes]) -> jax.Array:
    """Adds partial sums over their devices alone, into a vector."""
    return jnp.stack(list(map(jax.lax.psum, sums, axes)), dtype=scalar_dtype(sums))


def zero_total(tree: Tree, axis_name: Any) -> jax.Array:
    """A zero of the type that a `total` over `tree` has, as a loop's carry must."""
    leaves, result = jax.tree.leaves(tree), jnp.zeros((), scalar_dtype(tree))
    if any(map(varying_axes, leaves)):
        summed = splitting_axes(leaves, leaf_axes(axis_name, tree))
        unsummed = map(frozenset.difference, map(varying_axes, leaves), summed)
        for name in frozenset().union(*unsummed):
            result += 0 * jax.lax.axis_index(name)
    return result


def coordinates(leaves: Sequence[jax.Array], axes: Sequence[Axes]) -> int:
    """How many real coordinates the leaves have on all devices."""
    return sum(
        leaf.size * (1 + jnp.iscomplexobj(leaf)) * jax.lax.axis_size(split)
        for leaf, split in zip(leaves, axes, strict=True)
    )


def mean(tree: Tree, axes: LeafAxes) -> jax.Array:
    """The mean of all real coordinates on all devices, or 0 if there are none."""
    leaves = jax.tree.leaves(tree)
    names = splitting_axes(leaves, axes)
    sums = [jnp.sum(leaf.real + leaf.imag) for leaf in leaves]
    return total(sums, names) / float(max(coordinates(leaves, names), 1))


def _untracked(name: str) -> bool:
    """Whether types are silent about this axis, as under `pmap`."""
    try:
        return name not in varying_axes(jax.lax.axis_index(name))
    except NameError as error:
        raise ValueError(
            f"`axis_name` names {name!r}, but no enclosing pmap or shard_map has "
            "that axis. Under plain jit, leave `axis_name` out."
        ) from error


def _is_names(node: Any) -> bool:
    if isinstance(node, tuple) and not hasattr(node, "_fields"):
        return all(isinstance(name, str) for name in node)
    return node is None or isinstance(node, str)

"""Sums over whole trees, however their leaves are spread over devices."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from curvopt.history.precision import (
    Tree,
    cast,
    map_leaves,
    scalar_dtype,
    working_dtype,
)

Axes = tuple[str, ...]
# The mapped axes that split each leaf, or None to read them from the leaves' types.
LeafAxes = tuple[Axes, ...] | None


def leaf_axes(axis_name: Any, tree: Tree) -> LeafAxes:
    """Spreads the user's `axis_name`, perhaps a tree prefix, over `tree`'s leaves."""
    if axis_name is None:
        return None
    axes: list[Axes] = []

    def spread(names: str | Axes | None, subtree: Tree) -> None:
        names = (names,) if isinstance(names, str) else tuple(names or ())
        axes.extend(names for _ in jax.tree.leaves(subtree))

    try:
        jax.tree.map(spread, axis_name, tree, is_leaf=_is_names)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "`axis_name` must be a name, a tuple of names, or a prefix of the "
            f"params tree that holds those or None; got {axis_name!r}."
        ) from error
    return tuple(axes)


def inner_products(*pairs: tuple[Tree, Tree], stored: Tree) -> tuple[Tree, ...]:
    """Each leaf's real inner products, over the part that this device can see.

    Args:
      *pairs: Two or more pairs of trees. Each gives one tree of scalars.
      stored: The history from which they were read, for its dtypes.
    """
    return map_leaves(_inner_products, stored, *chain(*pairs), results=len(pairs))


def total(sums: Tree, axes: LeafAxes) -> jax.Array:
    """Adds per-leaf sums over all leaves and devices, counting replicas once."""
    dtype = scalar_dtype(sums)
    groups = defaultdict(list)
    for leaf, names in _with_axes(sums, axes):
        groups[names].append(cast(leaf, dtype))
    parts = (jax.lax.psum(sum(group), names) for names, group in groups.items())
    return sum(parts, jnp.zeros((), dtype))


def mean(tree: Tree, axes: LeafAxes) -> jax.Array:
    """The mean of all real coordinates on all devices, or 0 if there are none."""
    dtype = scalar_dtype(tree)
    coordinates = sum(
        leaf.size * (1 + jnp.iscomplexobj(leaf)) * jax.lax.axis_size(names)
        for leaf, names in _with_axes(tree, axes)
    )
    sums = [jnp.sum(x.real + x.imag, dtype=dtype) for x in jax.tree.leaves(tree)]
    return total(sums, axes) / float(max(coordinates, 1))


def varying_axes(leaf: Any) -> frozenset[str]:
    """The `shard_map` axes over which JAX knows that the leaf differs."""
    kind = jax.typeof(leaf)
    # JAX 0.10 renamed `vma`.
    return kind.mat.varying if hasattr(kind, "mat") else kind.vma


def _with_axes(tree: Tree, axes: LeafAxes) -> Iterable[tuple[jax.Array, Axes]]:
    for index, leaf in enumerate(jax.tree.leaves(tree)):
        varying = varying_axes(leaf)
        if axes is None:
            yield leaf, tuple(sorted(varying))
        else:
            yield leaf, tuple(n for n in axes[index] if n in varying or _untracked(n))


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


@jax.jit
def _inner_products(stored: jax.Array, *factors: jax.Array) -> tuple[jax.Array, ...]:
    # Not vdot, which flattens, and so cannot run on explicitly sharded leaves.
    pairs = zip(factors[::2], factors[1::2], strict=True)
    terms = tuple((left.conj() * right).real for left, right in pairs)
    if stored.dtype == working_dtype(stored) or stored.ndim == 0:
        return _sums(terms)
    return jax.lax.platform_dependent(terms, cpu=_sums_by_rows, default=_sums)


def _sums(terms: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(map(jnp.sum, terms))


def _sums_by_rows(terms: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    # XLA's CPU backend fuses a cast into a reduction only if it has several results.
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    rows = jax.lax.reduce(terms, zeros, optax.tree.add, (terms[0].ndim - 1,))
    return _sums(rows)

"""What `jax.tree` and `optax.tree` lack."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

Tree = Any


def with_leaves(tree: Tree, leaves: Iterable) -> Tree:
    """A tree of the same structure, with these leaves."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def per_leaf(prefix: Tree, tree: Tree, is_entry: Callable[[Any], bool]) -> list:
    """For each leaf of `tree`, the entry of a tree prefix that covers it."""
    entries = jax.tree.broadcast(prefix, tree, is_leaf=is_entry)
    return jax.tree.structure(tree).flatten_up_to(entries)  # type: ignore[attr-defined]


def arrays_per_leaf(name: str, prefix: Tree, tree: Tree, default: Any) -> list:
    """For each leaf of `tree`, the array of a user's prefix that broadcasts to it.

    None, or a key left out of a dict, stands for `default`. In the place of a leaf, a
    list is an array.
    """
    leaves = jax.tree.leaves_with_path(tree)
    kind = np.bool_ if isinstance(default, bool) else np.number
    places = {path for path, _ in leaves}

    def as_array(entry: Any) -> Any:
        filled = jax.tree.map(
            lambda x: default if x is None else x, entry, is_leaf=lambda x: x is None
        )
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(filled))
        array = (jnp if traced else np).asarray(filled)
        if not jnp.issubdtype(array.dtype, kind):
            raise TypeError(f"{entry!r} is no {kind.__name__}.")
        return array

    def spread(path: tuple, entry: Any, subtree: Tree) -> None:
        array, parts = as_array(entry), jax.tree.leaves(subtree)
        # A list of numbers is often meant as a vector.
        is_vector = isinstance(subtree, (list, tuple)) and not any(map(np.ndim, parts))
        matches = is_vector and array.shape == (len(parts),)
        found.extend(array if matches else [array] * len(parts))

    found: list = []
    try:
        jax.tree.map_with_path(
            spread,
            _with_missing_keys(prefix, tree),
            tree,
            is_leaf=lambda path, node: node is None or path in places,
            is_leaf_takes_path=True,
        )
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must be None, a scalar, or a prefix of the params tree that "
            f"holds those or arrays: {error}"
        ) from error
    for (path, leaf), array in zip(leaves, found, strict=True):
        shape = np.shape(leaf)
        sides = zip(array.shape[::-1], shape[::-1], strict=False)
        if array.ndim > len(shape) or any(a not in (1, b) for a, b in sides):
            raise ValueError(
                f"`{name}` has shape {array.shape} for params{keystr(path)}, which has "
                f"shape {shape}."
            )
    return found


def _with_missing_keys(prefix: Tree, tree: Tree) -> Tree:
    if {type(prefix), type(tree)} == {list, tuple}:
        return type(tree)(prefix)
    if not (isinstance(prefix, dict) and isinstance(tree, dict)):
        return prefix
    return prefix | {k: _with_missing_keys(prefix.get(k), v) for k, v in tree.items()}


def nodes_of(tree: Tree, *kinds: type) -> list:
    """The outermost nodes of these types, such as states inside a chain's."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def group_indices(keys: Iterable[Hashable]) -> list[list[int]]:
    """The positions of equal keys, for leaves that can share one kernel."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return list(groups.values())


def ungroup(groups: Iterable[list[int]], results: Iterable[Iterable]) -> list:
    """Puts the results of each group's members back in the members' first order."""
    found: dict[int, Any] = {}
    for group, members in zip(groups, results, strict=True):
        found.update(zip(group, members, strict=True))
    return [found[index] for index in range(len(found))]

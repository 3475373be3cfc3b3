"""What `jax.tree` and `optax.tree` lack."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax

Tree = Any


def with_leaves(tree: Tree, leaves: Iterable) -> Tree:
    """A tree of the same structure, with these leaves."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def per_leaf(prefix: Tree, tree: Tree, is_entry: Callable[[Any], bool]) -> list:
    """For each leaf of `tree`, the entry of a tree prefix that covers it."""
    entries = jax.tree.broadcast(prefix, tree, is_leaf=is_entry)
    return jax.tree.structure(tree).flatten_up_to(entries)  # type: ignore[attr-defined]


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

"""Flax's partition metadata, for state that is not shaped like its parameter.

Linen's `Partitioned` and NNX's `Variable` are tree nodes that box a leaf with a name
for each of its axes. State inherits the params' boxes, and Flax shards it by those
names. The boxes are part of a checkpoint, so they stay, and only the names change.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from curvopt.core.trees import Tree

Rename = Callable[..., tuple]
# NNX has used each of these keys since Flax 0.12.0.
_NNX_KEYS = "out_sharding", "optimizer_sharding", "sharding_names"


def rename_axes(rename: Rename, tree: Tree, *others: Tree) -> Tree:
    """Gives each box the names `rename(names, *leaves of the others in its place)`."""

    def on_node(node: Any, *counterparts: Any) -> Any:
        if not _is_box(node):
            return node
        leaves = jax.tree.leaves(counterparts)
        if hasattr(node, "unbox"):
            return node.replace(names=rename(tuple(node.names), *leaves))
        variable = jax.tree.map(lambda leaf: leaf, node)
        for key, names in node.get_metadata().items():
            if key in _NNX_KEYS and names:
                variable.set_metadata(**{key: _renamed(names, rename, leaves)})
        return variable

    return jax.tree.map(on_node, tree, *others, is_leaf=_is_box)


def without_axis_names(tree: Tree) -> Tree:
    """The tree with boxes that ask for no sharding."""
    return rename_axes(lambda names: (), tree)


def _renamed(names: Any, rename: Rename, leaves: list) -> Any:
    """NNX also takes a sharding, alone or with a layout, in place of names."""
    names = getattr(names, "sharding", names)
    if not isinstance(names, NamedSharding):
        return rename(tuple(names), *leaves)
    return names.update(spec=PartitionSpec(*rename(tuple(names.spec), *leaves)))


def _is_box(node: Any) -> bool:
    """By its methods, since curvopt does not import Flax."""
    kind = type(node)
    linen = hasattr(kind, "unbox") and hasattr(node, "names")
    return linen or (hasattr(kind, "get_metadata") and hasattr(kind, "set_metadata"))

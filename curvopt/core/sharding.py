"""Keeps state on the params' devices, and rules working on leaves that are sharded."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from curvopt.core.trees import Tree, with_leaves


def full_like(tree: Tree, value: Any = 0) -> Tree:
    """Fresh, strongly typed buffers, sharded like `tree` even under jit."""

    def fill(leaf: jax.Array) -> jax.Array:
        # A plain constant has no link to the leaf, so jit would replicate it.
        return jnp.where(leaf != leaf, value, jnp.full_like(leaf, value, leaf.dtype))

    return jax.tree.map(fill, tree)


def mesh_size(leaf: jax.Array) -> int:
    """The devices of the mesh that the leaf is traced on, and may be sharded over."""
    meshes = jax.typeof(leaf).sharding.mesh, jax.sharding.get_abstract_mesh()
    return max(1, *(mesh.size for mesh in meshes))


def on_several_devices(leaf: jax.Array) -> bool:
    """Whether the leaf may be sharded."""
    return mesh_size(leaf) > 1


def varying_axes(leaf: Any) -> frozenset[str]:
    """The `shard_map` axes over which JAX knows that the leaf differs."""
    return jax.typeof(leaf).mat.varying


def with_auto_axes(
    function: Callable[..., Tree], like: Tree, beside: Tree = ()
) -> Callable[..., Tree]:
    """Lets the compiler lay `function` out, with results sharded as `like` is.

    Explicit axes refuse the reshapes and contractions that Auto axes work out. It
    looks for them in `like`, and in the inputs that are `beside` it.
    """
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(like)]
    others = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(beside)]
    explicit = [sharding.mesh for sharding in shardings + others if any(sharding.spec)]
    if not explicit:
        return function
    results = [NamedSharding(explicit[0], sharding.spec) for sharding in shardings]
    return jax.sharding.auto_axes(function, out_sharding=with_leaves(like, results))


def replicated(array: jax.Array) -> jax.Array:
    """Keeps the compiler from splitting an array over Auto axes."""
    mesh: Any = jax.typeof(array).sharding.mesh
    if mesh.size < 2 or not mesh.auto_axes:
        return array
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))


def gathered(array: jax.Array) -> jax.Array:
    """`replicated`, but only once it has been computed where its operands lie."""
    mesh: Any = jax.typeof(array).sharding.mesh
    if mesh.size < 2 or not mesh.auto_axes:
        return array
    free = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * array.ndim)
    return replicated(
        jax.lax.with_sharding_constraint(array, NamedSharding(mesh, free))
    )


def whole_along(x: jax.Array, axes: tuple[int, ...], onto: int) -> jax.Array:
    """`x`, with any Auto sharding of `axes` moved `onto` another, and not gathered.

    A trace cannot see Auto shardings. So the compiler is led to them, by a condition
    that always holds, which is made along each of `axes` and then laid along `onto`.
    """
    mesh: Any = jax.typeof(x).sharding.mesh
    if mesh.size < 2 or not mesh.auto_axes:
        return x
    free = [None if a in axes else PartitionSpec.UNCONSTRAINED for a in range(x.ndim)]
    layout = NamedSharding(mesh, PartitionSpec(*free))
    moved = jax.lax.with_sharding_constraint(x, layout)
    for axis in axes:
        if (pieces := math.gcd(mesh.size, x.shape[axis], x.shape[onto])) > 1:
            sums = jnp.abs(x).sum([a for a in range(x.ndim) if a != axis])
            holds = sums.reshape(pieces, -1).sum(1) != -1
            along = jnp.repeat(holds, x.shape[onto] // pieces)
            moved = jnp.where(along.reshape(-1, *[1] * (x.ndim - onto - 1)), moved, 0)
    return jax.lax.with_sharding_constraint(moved, layout)


def sharded_like(array: jax.Array, model: jax.Array) -> jax.Array:
    """`array`, tied to `model` so that the compiler shards the two alike."""
    if not on_several_devices(model):
        return array
    # The condition always holds, though XLA cannot know it.
    return jnp.where(jnp.abs(model) != -1, array, model.astype(array.dtype))

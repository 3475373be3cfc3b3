"""Rules that reshape or contract leaves, on params that `jit` has sharded."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from curvopt.history.precision import Tree


def compiler_sharded(function: Callable[..., Tree], like: Tree) -> Callable[..., Tree]:
    """Lets the compiler lay `function` out, with results sharded as `like` is.

    Explicit axes refuse the reshapes and contractions that Auto axes work out.
    """
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(like)]
    explicit = [sharding.mesh for sharding in shardings if any(sharding.spec)]
    if not explicit:
        return function
    results = [NamedSharding(explicit[0], sharding.spec) for sharding in shardings]
    return jax.sharding.auto_axes(
        function, out_sharding=jax.tree.unflatten(jax.tree.structure(like), results)
    )


def replicated(array: jax.Array) -> jax.Array:
    """Keeps the compiler from splitting an array over Auto axes."""
    mesh: Any = jax.typeof(array).sharding.mesh
    if mesh.size < 2 or not mesh.auto_axes:
        return array
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))


def sharded_as(array: jax.Array, model: jax.Array) -> jax.Array:
    """`array`, tied to `model` so that the compiler shards the two alike."""
    # The condition always holds, though XLA cannot know it.
    return jnp.where(jnp.abs(model) != -1, array, model.astype(array.dtype))

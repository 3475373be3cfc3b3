"""A small, fixed linear sketch that nearly preserves norms.

It is a count sketch (Charikar, Chen and Farach-Colton, 2002). A leaf's longest axis
is cut into up to 32 slabs, which are added with an independent sign for each entry.
The squared norm is unbiased, and errs only where large entries share a bucket. Every
entry counts, so sparse leaves are not missed, and the signs have no structure that
a low-rank leaf could line up with.

The layout and the signs are part of the stored format of a state.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from curvopt.history.norms import on_several_devices, varying_axes
from curvopt.history.precision import Tree, widen

LEAST_BUCKETS = 8192
# One bit of a bucket's 32-bit hash is the sign of each slab.
MOST_SLABS = 32


def sketch(tree: Tree) -> Tree:
    """Sketches each large leaf, in its working dtype. Small ones pass unchanged."""
    return jax.tree.map(_sketch_leaf, tree)


def refuse_split_by_hand() -> None:
    """Raises the error for params that each device sees only a piece of."""
    raise ValueError(
        'history="sketch" cannot take params that are split by hand (shard_map, or '
        "`axis_name`), since the result would depend on the split. Shard them under "
        'jit, or use history="exact".'
    )


def _sketch_leaf(leaf: jax.Array) -> jax.Array:
    if varying_axes(leaf):
        refuse_split_by_hand()
    if leaf.size < 2 * LEAST_BUCKETS:
        return leaf
    axis = leaf.shape.index(max(leaf.shape))
    sharding = jax.typeof(leaf).sharding
    fold = functools.partial(_fold, axis=axis, sharded=on_several_devices(leaf))
    if not any(sharding.spec):
        return fold(leaf)
    # Explicit axes refuse uneven cuts, so the compiler lays these out.
    spec = (None if i == axis else names for i, names in enumerate(sharding.spec))
    result = NamedSharding(sharding.mesh, PartitionSpec(*spec))
    return jax.sharding.auto_axes(fold, out_sharding=result)(leaf)


@functools.partial(jax.jit, static_argnames=("axis", "sharded"))
def _fold(leaf: jax.Array, axis: int, sharded: bool) -> jax.Array:
    length = leaf.shape[axis]
    # A power of two, so that slabs line up with the usual numbers of shards.
    slabs = 2 ** int(math.log2(min(MOST_SLABS, length, leaf.size // LEAST_BUCKETS)))
    width = math.ceil(length / slabs)
    before, after = leaf.shape[:axis], leaf.shape[axis + 1 :]
    hashes = _hashes((*before, width, *after))

    def padded(part: jax.Array, size: int) -> jax.Array:
        ends = [(0, 0)] * leaf.ndim
        ends[axis] = 0, size - part.shape[axis]
        return jnp.pad(widen(part), ends) if ends[axis][1] else widen(part)

    if sharded:
        # Each device adds up its own slabs, and only the sums travel.
        stack = padded(leaf, slabs * width).reshape(*before, slabs, width, *after)
        index = jax.lax.broadcasted_iota(jnp.uint32, stack.shape, axis)
        return _signed(stack, jnp.expand_dims(hashes, axis), index).sum(axis)
    # The same sum, spelled out: a CPU would not fuse the signs into a reduction.
    parts = (
        jax.lax.slice_in_dim(leaf, start, min(start + width, length), axis=axis)
        for start in range(0, length, width)
    )
    terms = (_signed(padded(part, width), hashes, i) for i, part in enumerate(parts))
    return functools.reduce(jnp.add, terms)


def _signed(values: jax.Array, hashes: jax.Array, slab: jax.Array | int) -> jax.Array:
    return jnp.where(hashes & (jnp.uint32(1) << slab) == 0, values, -values)


def _hashes(shape: tuple[int, ...]) -> jax.Array:
    """MurmurHash3's 32-bit finalizer, of each bucket's position counted from 1."""
    word = jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint32).reshape(shape)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        word = (word ^ (word >> shift)) * jnp.uint32(factor)
    return word ^ (word >> 16)

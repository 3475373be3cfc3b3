"""A small, fixed linear sketch that nearly preserves norms.

It is a count sketch (Charikar, Chen and Farach-Colton, 2002). One axis of a leaf is
cut into up to 32 slabs, which are added with an independent sign for each entry. The
squared norm is unbiased, and errs only where large entries share a bucket. Every
entry counts, so sparse leaves are not missed. In a matrix, each slab's columns are
first rotated by its own offset, so that one column spreads over many buckets.

The layout and the signs are part of the stored format of a state.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from curvopt.core.dtypes import widen
from curvopt.core.partition_metadata import rename_axes
from curvopt.core.sharding import full_like, on_several_devices
from curvopt.core.trees import Tree

# A squared norm from b buckets errs by at most about √(2/b): here 1.6 per cent.
LEAST_BUCKETS = 8192
# One bit of a bucket's 32-bit hash is the sign of each slab.
MOST_SLABS = 32
# So that up to this many devices can each fold their own part of an axis.
MOST_BLOCKS = 64
# The largest share of a block that may be padding.
_MOST_PADDING = 1 / 8


class _Layout(NamedTuple):
    """How a leaf is folded.

    Attributes:
      axis: The one that is cut.
      blocks: Equal parts of that axis. Each is folded alone, so that a device which
        holds whole blocks sends nothing.
      slabs: In each block.
      width: Of a slab.
      offsets: Slab i is rotated by i modulo this.
    """

    axis: int
    blocks: int
    slabs: int
    width: int
    offsets: int


def sketch(tree: Tree) -> Tree:
    """Sketches each large leaf, in its working dtype. Small ones pass unchanged."""
    return jax.tree.map(_sketch_leaf, tree)


def zeros_like(tree: Tree) -> Tree:
    """An empty sketch, with only the axis names that it can still be split by."""

    def names_that_fit(names: tuple, leaf: jax.Array, sketched: jax.Array) -> tuple:
        # The names may be logical ones, so any count of shards has to fit.
        counts = range(2, jax.device_count() + 1)
        return tuple(
            name if all(after % n == 0 for n in counts if before % n == 0) else None
            for name, before, after in zip(
                names, leaf.shape, sketched.shape, strict=False
            )
        )

    sketches = full_like(sketch(tree))
    return rename_axes(names_that_fit, sketches, tree, sketches)


def _layout(shape: tuple[int, ...]) -> _Layout:
    slabs = _power_of_two(MOST_SLABS, math.prod(shape) // LEAST_BUCKETS, max(shape))
    # The last axis is kept whole if it can be, since memory runs along it.
    rows = max(shape[:-1], default=0)
    length = rows if rows >= slabs else max(shape)
    axis = shape.index(length)
    blocks = math.gcd(length, MOST_BLOCKS)
    while blocks > 1 and -(length // blocks) % slabs > _MOST_PADDING * length / blocks:
        blocks //= 2
    enough = math.ceil(slabs * LEAST_BUCKETS / length)
    # Rotation takes time, and a kernel's gradient is seldom all in one column.
    rotated = len(shape) == 2 and axis == 0
    offsets = _power_of_two(slabs, enough, shape[-1]) if rotated else 1
    return _Layout(axis, blocks, slabs, math.ceil(length / blocks / slabs), offsets)


def _power_of_two(*limits: int) -> int:
    return 1 << (min(limits).bit_length() - 1)


def _sketch_leaf(leaf: jax.Array) -> jax.Array:
    if leaf.size < 2 * LEAST_BUCKETS:
        return leaf
    layout, sharding = _layout(leaf.shape), jax.typeof(leaf).sharding
    fold = functools.partial(_fold, layout=layout, sharded=on_several_devices(leaf))
    if not any(sharding.spec):
        return fold(leaf)
    # Explicit axes refuse uneven cuts, so the compiler lays these out.
    spec = list(sharding.spec)
    shards = leaf.shape[layout.axis] // sharding.shard_shape(leaf.shape)[layout.axis]
    if layout.blocks % shards:
        spec[layout.axis] = None
    result = NamedSharding(sharding.mesh, PartitionSpec(*spec))
    return jax.sharding.auto_axes(fold, out_sharding=result)(leaf)


@functools.partial(jax.jit, static_argnames=("layout", "sharded"))
def _fold(leaf: jax.Array, layout: _Layout, sharded: bool) -> jax.Array:
    before, after = leaf.shape[: layout.axis], leaf.shape[layout.axis + 1 :]
    blocks = widen(leaf).reshape(*before, layout.blocks, -1, *after)
    shape = *before, layout.blocks, layout.width, *after
    numbers = jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint32).reshape(shape)
    add_slabs = _add_stacked if sharded else _add_one_by_one
    return add_slabs(blocks, numbers, layout).reshape(*before, -1, *after)


def _add_stacked(blocks: jax.Array, numbers: jax.Array, layout: _Layout) -> jax.Array:
    """Rotates by one bit of the offsets at a time, so that few entries travel."""
    axis, slabs, offsets = layout.axis + 1, layout.slabs, layout.offsets
    before, after = numbers.shape[:axis], numbers.shape[axis:]
    stack = _padded(blocks, axis, slabs * layout.width).reshape(*before, slabs, *after)
    slab = jax.lax.broadcasted_iota(jnp.uint32, stack.shape, axis)
    column = jnp.arange(stack.shape[-1], dtype=jnp.uint32)
    rotated = (column + len(column) - slab % offsets) % len(column)
    bucket = jnp.expand_dims(numbers, axis) - column + rotated
    stack = _signed(stack, _hash(bucket), slab)
    for bit in range(offsets.bit_length() - 1):
        even, odd = jnp.unstack(stack.reshape(*before, -1, 2, *after), axis=axis + 1)
        stack = even + jnp.roll(odd, -(1 << bit), axis=-1)
    return stack.sum(axis)


def _add_one_by_one(
    blocks: jax.Array, numbers: jax.Array, layout: _Layout
) -> jax.Array:
    """The same sum, spelled out so that one device makes a single pass."""
    axis, width, hashes = layout.axis + 1, layout.width, _hash(numbers)
    # A whole rotation would not vectorize, so the columns that wrap are added apart.
    edge = layout.offsets - 1
    rest = hashes.shape[-1] - edge
    shifted, wrapped = [], []
    for i, start in enumerate(range(0, blocks.shape[axis], width)):
        stop, offset = min(start + width, blocks.shape[axis]), i % layout.offsets
        slab = _padded(jax.lax.slice_in_dim(blocks, start, stop, 1, axis), axis, width)
        shifted.append(
            _signed(slab[..., offset : rest + offset], hashes[..., :rest], i)
        )
        # Pads fuse into the sum, where a concatenation would be a kernel of its own.
        tail = _padded(slab[..., rest + offset :], -1, edge)
        head = _padded(slab[..., :offset], -1, edge, start=edge - offset)
        wrapped.append(_signed(tail + head, hashes[..., rest:], i))
    sums = [functools.reduce(jnp.add, terms) for terms in (shifted, wrapped)]
    # Without the barrier, the join swallows both sums and stops their vectorization.
    return jnp.concatenate(jax.lax.optimization_barrier(sums), axis=-1)


def _padded(array: jax.Array, axis: int, length: int, start: int = 0) -> jax.Array:
    ends = [(0, 0)] * array.ndim
    ends[axis] = start, length - start - array.shape[axis]
    return jnp.pad(array, ends) if any(ends[axis]) else array


def _signed(values: jax.Array, hashes: jax.Array, slab: jax.Array | int) -> jax.Array:
    return jnp.where(hashes & (jnp.uint32(1) << slab) == 0, values, -values)


def _hash(word: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finalizer."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        word = (word ^ (word >> shift)) * jnp.uint32(factor)
    return word ^ (word >> 16)

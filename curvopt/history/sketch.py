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
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from curvopt.core.dtypes import widen
from curvopt.core.partition_metadata import rename_axes
from curvopt.core.sharding import full_like, mesh_size
from curvopt.core.trees import Tree

# A squared norm from b buckets errs by at most about √(2/b): here 1.6 per cent.
LEAST_BUCKETS = 8192
# One bit of a bucket's 32-bit hash is the sign of each slab.
MOST_SLABS = 32
# So that up to this many devices can each fold their own part of an axis.
MOST_BLOCKS = 64
# The largest share of a block that may be padding.
_MOST_PADDING = 1 / 8
# XLA widens a whole copy of a half-precision leaf for a kernel that takes more.
_SLABS_AT_ONCE = 11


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
    fold = functools.partial(_fold, layout=layout, pieces=_pieces(leaf, layout))
    if not any(sharding.spec):
        return fold(leaf)
    # Explicit axes refuse uneven cuts, so the compiler lays these out.
    spec = list(sharding.spec)
    shards = leaf.shape[layout.axis] // sharding.shard_shape(leaf.shape)[layout.axis]
    if layout.blocks % shards:
        spec[layout.axis] = None
    result = NamedSharding(sharding.mesh, PartitionSpec(*spec))
    return jax.sharding.auto_axes(fold, out_sharding=result)(leaf)


def _pieces(leaf: jax.Array, layout: _Layout) -> int:
    """Equal parts of the last axis, of which a device holds whole ones if it can."""
    if layout.offsets == 1:
        return 1
    columns = leaf.shape[-1]
    common = math.gcd(columns, mesh_size(leaf))
    return max(n for n in range(1, columns // layout.offsets + 1) if common % n == 0)


@functools.partial(jax.jit, static_argnames=("layout", "pieces"))
def _fold(leaf: jax.Array, layout: _Layout, pieces: int) -> jax.Array:
    before, after = leaf.shape[: layout.axis], leaf.shape[layout.axis + 1 :]
    parted = after if layout.offsets == 1 else (pieces, after[0] // pieces)
    blocks = widen(leaf).reshape(*before, layout.blocks, -1, *parted)
    shape = *before, layout.blocks, layout.width, *parted
    numbers = jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint32).reshape(shape)
    # A whole rotation would not vectorize, so a piece's last columns are added apart.
    rest = shape[-1] - (layout.offsets - 1)
    sums = [_add_slabs(blocks, numbers[..., :rest], layout)]
    if layout.offsets > 1:
        sums.append(_add_edges(blocks, numbers[..., rest:], layout))
    # Without the barrier, the join swallows both sums and stops their vectorization.
    joined = jnp.concatenate(jax.lax.optimization_barrier(sums), axis=-1)
    return joined.reshape(*before, -1, *after)


def _add_slabs(
    blocks: jax.Array,
    numbers: jax.Array,
    layout: _Layout,
    columns: Callable[[jax.Array, int], jax.Array] | None = None,
    at_once: int = _SLABS_AT_ONCE,
) -> jax.Array:
    """Spelled out slab by slab, so that each device reads its part once.

    `columns` maps a slab and its offset to its entries for the buckets of these
    `numbers`. By default they are the ones from the offset on.
    """
    axis, width, hashes = layout.axis + 1, layout.width, _hash(numbers)
    columns = columns or (lambda slab, n: slab[..., n : n + numbers.shape[-1]])
    total = jnp.zeros(numbers.shape, blocks.dtype)
    for i, start in enumerate(range(0, blocks.shape[axis], width)):
        stop = min(start + width, blocks.shape[axis])
        slab = _padded(jax.lax.slice_in_dim(blocks, start, stop, 1, axis), axis, width)
        if i and i % at_once == 0:
            total = jax.lax.optimization_barrier(total)
        total += _signed(columns(slab, i % layout.offsets), hashes, i)
    return total


def _add_edges(blocks: jax.Array, numbers: jax.Array, layout: _Layout) -> jax.Array:
    """A matrix's buckets that are filled from one piece's end and the next's start."""
    edge = numbers.shape[-1]

    def wrapped(slab: jax.Array, offset: int) -> jax.Array:
        # Pads fuse into the sum, where a concatenation would be a kernel of its own.
        end = _padded(slab[..., slab.shape[-1] - edge + offset :], -1, edge)
        return end + _padded(slab[..., :offset], -1, edge, start=edge - offset)

    if blocks.shape[-2] == 1:
        return _add_slabs(blocks, numbers, layout, wrapped, _SLABS_AT_ONCE // 2 + 1)
    # The starts are summed where they lie, so that only their sum travels.
    ends = _padded(blocks[..., -edge:], -1, 2 * edge)
    starts = _padded(blocks[..., :edge], -1, 2 * edge, start=edge)
    both = jax.lax.optimization_barrier(jnp.stack([ends, starts], -2))
    numbers = jnp.stack([numbers, jnp.roll(numbers, 1, -2)], -2)
    sums = _add_slabs(both, numbers, layout, at_once=MOST_SLABS)
    own, of_next = jnp.unstack(jax.lax.optimization_barrier(sums), axis=-2)
    return own + jnp.roll(of_next, -1, -2)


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

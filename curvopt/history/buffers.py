"""State buffers that are never aliased, and that XLA can rewrite in place.

Under donation, XLA copies a whole buffer unless data dependencies prove that
every read of its old value precedes the write of its new one. A rule that keeps
history has two such hazards:

1. the old history is read, and then overwritten (`overwrite`);
2. `params` is copied into the history, and then updated (`once_recorded`).

Each gets its dependency from a `where` whose condition always holds, though XLA
cannot know it. `optimization_barrier` does not serve: it is gone by the time
that copies are inserted.
"""

from typing import Any

import jax
import jax.numpy as jnp

from curvopt.history.norms import on_several_devices
from curvopt.history.precision import Tree, cast, cast_like, widen

# Smaller arrays are still in the cache when they are read again.
_LEAST_UNCACHED = 2**18


def full_like(tree: Tree, value: Any = 0) -> Tree:
    """Fresh, strongly typed buffers, sharded like `tree` even under jit."""

    def fill(leaf: jax.Array) -> jax.Array:
        # A plain constant has no link to the leaf, so jit would replicate it.
        return jnp.where(leaf != leaf, value, jnp.full_like(leaf, value, leaf.dtype))

    return jax.tree.map(fill, tree)


def copy(tree: Tree) -> Tree:
    """Fresh, strongly typed buffers with the values of `tree`."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, leaf.dtype), tree)


def change(current: Tree, previous: Tree) -> Tree:
    """`current - previous`, in the working dtype.

    `current` is first rounded as its record will be, so a repeat gives zero.
    """
    stored = cast_like(current, previous)
    return jax.tree.map(jnp.subtract, widen(stored), widen(previous))


def overwrite(previous: Tree, current: Tree, *, after: Tree) -> Tree:
    """Copies `current` into the history, once the old history has been read.

    Args:
      previous: The old history.
      current: Its replacement.
      after: For each leaf, a non-negative scalar or array that depends on every
        read of that leaf of `previous`.
    """
    after = jax.tree.map(_cheapest_witness, after)
    return jax.tree.map(_first_of, cast_like(current, previous), previous, after)


def once_recorded(updates: Tree, record: Tree, *, after: Tree) -> Tree:
    """Returns `updates`, held back until `record` has been written.

    Args:
      updates: The values to return.
      record: The copy of `params` that `overwrite` made.
      after: What `overwrite` was given.
    """

    def hold(update: jax.Array, copy: jax.Array, after: jax.Array) -> jax.Array:
        # A sketch is finished before its norm is, so it needs no further order.
        same = update.shape == copy.shape
        return _first_of(update, _as_stored(copy), after) if same else update

    return jax.tree.map(hold, updates, record, after)


def _cheapest_witness(after: jax.Array) -> jax.Array:
    """One entry spares a CPU a pass over the array, but would split a GPU's kernel."""
    if after.size < _LEAST_UNCACHED or on_several_devices(after):
        return after
    return jax.lax.platform_dependent(
        after,
        cpu=lambda x: jnp.broadcast_to(x[(0,) * x.ndim], x.shape),
        default=lambda x: x,
    )


def _as_stored(leaf: jax.Array) -> jax.Array:
    # XLA would bypass a half-precision buffer, and widen its source instead.
    half = leaf.dtype.itemsize == 2
    return jax.lax.bitcast_convert_type(leaf, jnp.uint16) if half else leaf


@jax.jit
def _first_of(first: jax.Array, second: jax.Array, after: jax.Array) -> jax.Array:
    return jnp.where(after.real != -1, first, cast(second, first.dtype))

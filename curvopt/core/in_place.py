"""Orders reads and writes, so that XLA can update donated buffers in place.

No rule's mathematics is here. XLA copies a whole donated buffer unless data
dependencies prove that every read of its old value precedes the write of its new one.
Each function adds such a dependency, with a `where` whose condition always holds,
though XLA cannot know it. `optimization_barrier` does not serve: it is gone by the
time that copies are inserted.

A `token` is any array, never −1, that was computed from every read in question.
"""

import functools

import jax
import jax.numpy as jnp

from curvopt.core.dtypes import cast
from curvopt.core.sharding import on_several_devices
from curvopt.core.trees import Tree

# Entries. Smaller arrays, of under 1 MB, are still in a CPU's cache when read again.
_LEAST_UNCACHED = 2**18


def overwrite(old: jax.Array, new: jax.Array, token: jax.Array) -> jax.Array:
    """`new`, written over `old`, and in its dtype, once `old` has been read."""
    return _first_after(cast(new, old.dtype), old, _cheapest_witness(token))


def after_copy(update: jax.Array, copy: jax.Array, token: jax.Array) -> jax.Array:
    """`update`, held back until `overwrite` has made this copy of its parameter."""
    if copy.dtype.itemsize == 2:
        # XLA would bypass a half-precision buffer, and widen its source instead.
        copy = jax.lax.bitcast_convert_type(copy, jnp.uint16)
    return _first_after(update, copy, token)


class Queue:
    """Makes the work on large leaves take turns on a CPU, and so share its temporaries.

    Left alone, XLA starts on all of them at once, and then their fresh pages of memory
    cost more than the arithmetic.
    """

    def __init__(self) -> None:
        self._token: jax.Array | None = None

    def wait(self, first_input: jax.Array, leaf: jax.Array) -> jax.Array:
        """An input of the work on `leaf`, held back until the last work is done."""
        if self._token is None or not self._takes_a_turn(leaf):
            return first_input
        return jax.lax.platform_dependent(
            first_input,
            self._token,
            cpu=lambda x, token: _first_after(x, jnp.zeros_like(x), token),
            default=lambda x, token: x,
        )

    def done(self, last_results: Tree, leaf: jax.Array) -> None:
        """Marks the end of the work on `leaf`."""
        if self._takes_a_turn(leaf):
            entries = [jnp.abs(x.ravel()[-1]) for x in jax.tree.leaves(last_results)]
            self._token = jax.lax.stop_gradient(functools.reduce(jnp.add, entries))

    @staticmethod
    def _takes_a_turn(leaf: jax.Array) -> bool:
        return leaf.size >= _LEAST_UNCACHED and not on_several_devices(leaf)


def _cheapest_witness(token: jax.Array) -> jax.Array:
    """One entry spares a CPU a pass over the array, but would split a GPU's kernel."""
    if token.size < _LEAST_UNCACHED or on_several_devices(token):
        return token
    return jax.lax.platform_dependent(
        token,
        cpu=lambda x: jnp.broadcast_to(x[(0,) * x.ndim], x.shape),
        default=lambda x: x,
    )


@jax.jit
def _first_after(first: jax.Array, second: jax.Array, token: jax.Array) -> jax.Array:
    return jnp.where(token.real != -1, first, cast(second, first.dtype))

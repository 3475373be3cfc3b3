"""A guard for rules that share statistics between the entries of a matrix."""

import jax
import jax.numpy as jnp

from curvopt.core.arithmetic import largest, saturate

# An entry may be this many times the usual norm of its whole matrix.
_SPIKE = 3
# Gradients are capped at this power of the largest float: 1e15 in float32, where 3e8
# squares still have a finite sum. Adam's ratio does not depend on their size.
_CAP_POWER = 0.39


def limit(usual: jax.Array, by_row: jax.Array) -> jax.Array:
    """The largest entry that each matrix's gradient may have.

    Args:
      usual: The average of ‖g‖² so far. Where that is still zero, all rows but the
        largest stand in for it.
      by_row: The sum of g² over each row, which is the last axis.
    """
    others = jnp.where(by_row < by_row.max(-1, keepdims=True), by_row, 0).sum(-1)
    square = jax.lax.stop_gradient(jnp.where(usual > 0, usual, others))
    found = jnp.where(square > 0, _SPIKE * jnp.sqrt(square), jnp.inf)
    return jnp.minimum(found, _cap(found))


def clipped(g: jax.Array, limit: jax.Array | None = None) -> jax.Array:
    """Within its `limit`, or else small enough to square. NaN and infinity show."""
    return saturate(g, _cap(g) if limit is None else limit, source=g)


def _cap(x: jax.Array) -> float:
    return largest(x) ** _CAP_POWER

"""A guard for rules that share statistics between the entries of a matrix."""

import jax
import jax.numpy as jnp

from curvopt.core.arithmetic import largest, saturate

# An entry may be this many times the usual norm of its whole matrix.
_SPIKE = 3
# Or this many times ε, so that a gradient after a long silence still takes its step.
_LEAST = 1000
# Gradients are capped at this power of the largest float: 1e15 in float32, where 3e8
# squares still have a finite sum. Adam's ratio does not depend on their size.
_CAP_POWER = 0.39


def limit(usual: jax.Array, by_row: jax.Array, eps: jax.Array) -> jax.Array:
    """The largest entry that each matrix's gradient may have.

    Args:
      usual: The average of ‖g‖² so far. Where that is still zero, the rows' geometric
        mean gives it, since a few spikes barely move that.
      by_row: The sum of g² over each row, which is the last axis.
      eps: The rule's ε.
    """
    usual, by_row, eps = jax.lax.stop_gradient((usual, by_row, eps))
    live, cap = jnp.sum(by_row > 0, -1, by_row.dtype), _cap(by_row)
    logs = jnp.log(jnp.where(by_row > 0, jnp.minimum(by_row, cap**2), 1))
    first = live * jnp.exp(logs.sum(-1) / live.clip(1))
    norm = jnp.sqrt(jnp.where(usual > 0, usual, first))
    found = jnp.where(norm > 0, jnp.maximum(_SPIKE * norm, _LEAST * eps), cap)
    return jnp.minimum(found, cap)


def clipped(g: jax.Array, limit: jax.Array | None = None) -> jax.Array:
    """Within its `limit`, or else small enough to square. NaN and infinity show."""
    return saturate(g, _cap(g) if limit is None else limit, source=g)


def _cap(x: jax.Array) -> float:
    return largest(x) ** _CAP_POWER

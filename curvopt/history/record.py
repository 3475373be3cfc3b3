"""The params and gradients of one step, kept for the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.core import in_place
from curvopt.core.dtypes import cast_like, widen
from curvopt.core.trees import Tree, with_leaves


class Point(NamedTuple):
    """θ and the gradient g there, or one tree for each of those."""

    params: Tree
    grads: Tree


def change(current: Tree, previous: Tree) -> Tree:
    """Δ: `current - previous`, in the working dtype.

    `current` is first rounded as its record will be, so a repeat gives zero.
    """
    stored = cast_like(current, previous)
    return jax.tree.map(jnp.subtract, widen(stored), widen(previous))


def record(
    current: Point, previous: Point, tokens: Point, updates: Tree
) -> tuple[Point, Tree]:
    """The new record, and `updates` unchanged, ordered so that XLA copies nothing.

    The record is `current` in the dtypes of `previous`, which are the params'.
    `previous` is read, then overwritten, and only then are the params updated.
    See `core.in_place`.

    Args:
      current: This step's point, or its sketch.
      previous: The last record.
      tokens: For each leaf of `previous`, any non-negative result of reading it.
        Its value is not used.
      updates: What the step returns.
    """
    steps = jax.tree.leaves(updates)

    def stored(new: Tree, old: Tree, token: Tree) -> Tree:
        leaves = zip(steps, *map(jax.tree.leaves, (new, old, token)), strict=True)
        # A sketch is a new array already, and an order would compute it twice.
        copies = (
            in_place.overwrite(old, new, token) if new.shape == step.shape else new
            for step, new, old, token in leaves
        )
        return with_leaves(old, copies)

    point = Point._make(map(stored, current, previous, tokens))
    leaves = zip(
        steps, *map(jax.tree.leaves, (point.params, tokens.params)), strict=True
    )
    ordered = (
        in_place.after_copy(step, copy, token) if copy.shape == step.shape else step
        for step, copy, token in leaves
    )
    return point, with_leaves(updates, ordered)

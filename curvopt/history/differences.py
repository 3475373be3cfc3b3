"""Inner products of Δθ, Δg and g, each in one pass over the history."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from curvopt.history import buffers, norms
from curvopt.history.precision import Tree, widen

# Up to this size, copying leaves into one vector costs less than a kernel for each.
_MOST_POOLED = 2048

Pairs = Callable[..., Sequence[tuple[jax.Array, jax.Array]]]


class InnerProduct(NamedTuple):
    """A real inner product.

    Attributes:
      value: Over the whole tree and all devices, or else a vector of one a leaf.
      read: For each leaf, a partial sum that has read it, for `buffers.overwrite`.
    """

    value: jax.Array
    read: Tree


def inner_products(
    pairs: Pairs,
    current: tuple[Tree, Tree],
    previous: tuple[Tree, Tree],
    axes: norms.LeafAxes,
    per_leaf: bool = False,
) -> list[InnerProduct]:
    """Takes two or more inner products.

    Args:
      pairs: Picks the factors of each product, given Δθ, Δg and g.
      current: The params and the gradients.
      previous: Their history.
      axes: What splits each leaf.
      per_leaf: Whether to keep the leaves' products apart.
    """
    structure = jax.tree.structure(current[0])
    rows = list(zip(*map(jax.tree.leaves, (*current, *previous)), strict=True))
    names = norms.splitting_axes([row[0] for row in rows], axes)
    groups: dict[object, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        alone = (
            per_leaf or row[0].size > _MOST_POOLED or norms.on_several_devices(row[0])
        )
        groups[index if alone else (names[index], *(x.dtype for x in row))].append(
            index
        )

    sums = [
        _sums(pairs, *_joined([rows[i] for i in group])) for group in groups.values()
    ]
    group_axes = [names[group[0]] for group in groups.values()]
    group_of = {
        i: position for position, group in enumerate(groups.values()) for i in group
    }
    add_up = norms.totals if per_leaf and rows else norms.total
    products = []
    for which in range(len(pairs(None, None, None))):
        parts = [each[which] for each in sums]
        read = jax.tree.unflatten(
            structure, [parts[group_of[i]] for i in range(len(rows))]
        )
        products.append(InnerProduct(add_up(parts, group_axes), read))
    return products


def _joined(rows: Sequence[tuple[jax.Array, ...]]) -> tuple[jax.Array, ...]:
    if len(rows) == 1:
        return rows[0]
    columns = zip(*rows, strict=True)
    return tuple(jnp.concatenate([x.ravel() for x in column]) for column in columns)


@partial(jax.jit, static_argnums=0)
def _sums(
    pairs: Pairs,
    params: jax.Array,
    grads: jax.Array,
    prev_params: jax.Array,
    prev_grads: jax.Array,
) -> tuple[jax.Array, ...]:
    step, turn = buffers.change((params, grads), (prev_params, prev_grads))
    # Not vdot, which flattens, and so cannot run on explicitly sharded leaves.
    terms = tuple((a.conj() * b).real for a, b in pairs(step, turn, widen(grads)))
    if prev_grads.dtype.itemsize >= 4 or prev_grads.ndim == 0:
        return _whole(terms)
    return jax.lax.platform_dependent(terms, cpu=_by_rows, default=_whole)


def _whole(terms: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(map(jnp.sum, terms))


def _by_rows(terms: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    # XLA's CPU backend fuses a cast into a reduction only if it has several results.
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    return _whole(jax.lax.reduce(terms, zeros, optax.tree.add, (terms[0].ndim - 1,)))

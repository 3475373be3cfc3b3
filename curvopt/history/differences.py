"""Inner products of Δθ, Δg and g, all in one pass over the history."""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from curvopt.core import norms
from curvopt.core.dtypes import widen
from curvopt.core.sharding import on_several_devices
from curvopt.core.trees import group_indices, ungroup
from curvopt.history.record import Point, change

Factor = Literal["Δθ", "Δg", "g"]
Pairs = tuple[tuple[Factor, Factor], ...]

# Entries. Up to this size, joining leaves costs a CPU less than a kernel for each.
_LARGEST_JOINED = 2048


def inner_products(
    pairs: Pairs,
    current: Point,
    previous: Point,
    axes: norms.LeafAxes,
    per_leaf: bool = False,
) -> tuple[list[jax.Array], Point]:
    """The real inner product of each pair, over the whole tree and all devices.

    Args:
      pairs: The two factors of each product, such as ("Δθ", "Δg").
      current: The params and the gradients.
      previous: The last step's.
      axes: What splits each leaf.
      per_leaf: Whether each product is instead a vector, with an entry for each leaf.

    Returns:
      The products, and the tokens by which `record` orders its writes.
    """
    leaves = list(zip(*map(jax.tree.leaves, (*current, *previous)), strict=True))
    splits = norms.splitting_axes(jax.tree.leaves(current.params), axes)

    def kind(i: int) -> object:
        param = leaves[i][0]
        alone = per_leaf or param.size > _LARGEST_JOINED or on_several_devices(param)
        return i if alone else (splits[i], *(array.dtype for array in leaves[i]))

    groups = group_indices(map(kind, range(len(leaves))))
    sums = [_sums(pairs, *_joined([leaves[i] for i in group])) for group in groups]
    add_up = norms.leaf_totals if per_leaf and leaves else norms.total
    group_splits = [splits[group[0]] for group in groups]
    products = [add_up([s[i] for s in sums], group_splits) for i in range(len(pairs))]

    def tokens(factor: Factor) -> list[jax.Array]:
        found = (_token(factor, pairs, partial_sums) for partial_sums in sums)
        return ungroup(
            groups, ([x] * len(g) for x, g in zip(found, groups, strict=True))
        )

    return products, Point(tokens("Δθ"), tokens("Δg"))


def _token(factor: Factor, pairs: Pairs, sums: Sequence[jax.Array]) -> jax.Array:
    """A non-negative number that depends on every sum in which `factor` stands."""
    sizes = (
        part if left == right else jnp.abs(part)
        for (left, right), part in zip(pairs, sums, strict=True)
        if factor in (left, right)
    )
    return functools.reduce(jnp.add, sizes)


def _joined(leaves: Sequence[tuple[jax.Array, ...]]) -> tuple[jax.Array, ...]:
    if len(leaves) == 1:
        return leaves[0]
    columns = zip(*leaves, strict=True)
    return tuple(jnp.concatenate([x.ravel() for x in column]) for column in columns)


@functools.partial(jax.jit, static_argnums=0)
def _sums(
    pairs: Pairs,
    params: jax.Array,
    grads: jax.Array,
    prev_params: jax.Array,
    prev_grads: jax.Array,
) -> tuple[jax.Array, ...]:
    factors = {
        "Δθ": change(params, prev_params),
        "Δg": change(grads, prev_grads),
        "g": widen(grads),
    }
    # Not vdot, which flattens, and so cannot run on explicitly sharded leaves.
    terms = tuple((factors[a].conj() * factors[b]).real for a, b in pairs)
    if prev_grads.dtype.itemsize >= 4 or prev_grads.ndim == 0:
        return _sum_each(terms)
    return jax.lax.platform_dependent(terms, cpu=_sum_by_rows, default=_sum_each)


def _sum_each(terms: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(map(jnp.sum, terms))


def _sum_by_rows(terms: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    # XLA's CPU backend fuses a cast into a reduction only if it has several results.
    zeros = tuple(np.zeros((), term.dtype) for term in terms)
    return _sum_each(jax.lax.reduce(terms, zeros, optax.tree.add, (terms[0].ndim - 1,)))

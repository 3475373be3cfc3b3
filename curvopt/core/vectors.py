"""A tree of params as one real vector, for rules written in inner products."""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.core import norms, sharding
from curvopt.core.branching import unfused
from curvopt.core.dtypes import scalar_dtype
from curvopt.core.trees import Tree

# The pieces of one vector, or of several stacked along a first axis.
Vector = list[jax.Array]
# A small leaf's own kernels cost more than copying it does. Each leaf that stands alone
# adds to the time to compile, so among many only the large ones do.
_SMALL, _LARGE, _MOST_ALONE = 2**10, 2**17, 6
# From this many joined leaves on, their kernels are most of the time to compile.
_MANY_LEAVES = 16


class Space:
    """The real coordinates of trees shaped like `params`, in their widest dtype.

    Args:
      params: Gives the shapes, dtypes and devices.
      axes: The mapped axes that split its leaves.
      whole: Whether a vector is one replicated array. Otherwise only the small
        leaves on a single device are joined.
      plain: Whether to do without what speeds compilation but slows derivatives.
    """

    def __init__(
        self,
        params: Tree,
        axes: norms.LeafAxes,
        whole: bool = False,
        plain: bool = False,
    ) -> None:
        leaves = jax.tree.leaves(params)
        splits = norms.splitting_axes(leaves, axes)
        self.dtype = scalar_dtype(leaves)
        self.split = any(splits)
        self.size = norms.coordinates(leaves, splits)
        self._shapes = [x.shape + (2,) * jnp.iscomplexobj(x) for x in leaves]
        self._complex = list(map(jnp.iscomplexobj, leaves))
        self._spread = self.split or any(map(sharding.on_several_devices, leaves))
        few = sum(leaf.size >= _SMALL for leaf in leaves) <= _MOST_ALONE
        least_alone = 0 if self._spread else _SMALL if few else _LARGE
        self._joined = [whole or leaf.size < least_alone for leaf in leaves]
        alone = [names for names, j in zip(splits, self._joined, strict=True) if not j]
        self._many = sum(self._joined) >= _MANY_LEAVES and not plain
        self._axes = alone + [()] * any(self._joined)

    def pack(self, tree: Tree) -> Vector:
        """The vector of a tree, whose leaves may have an extra first axis."""
        alone, joined = [], []
        for i, leaf in enumerate(jax.tree.leaves(tree)):
            if self._complex[i]:
                leaf = jnp.stack([leaf.real, leaf.imag], -1)
            leaf, shape = leaf.astype(self.dtype), self._shapes[i]
            flat = (*leaf.shape[: leaf.ndim - len(shape)], math.prod(shape))
            if self._joined[i]:
                joined.append(sharding.replicated(leaf).reshape(flat))
            else:
                alone.append(leaf)
        if joined:
            join = self._compiled_apart(_join)
            alone.append(sharding.replicated(join(joined)))
        return alone

    def unpack(self, vector: Vector, like: Tree) -> Tree:
        """The tree of a vector, with the dtypes and shardings of `like`."""
        models, structure = jax.tree.flatten(like)
        sizes = list(map(math.prod, itertools.compress(self._shapes, self._joined)))
        part = self._compiled_apart(
            functools.partial(_part, sizes=sizes, many=self._many)
        )
        alone = iter(vector)
        joined = iter(part(sharding.replicated(vector[-1])) if sizes else ())
        leaves = []
        for i, model in enumerate(models):
            leaf = next(joined if self._joined[i] else alone)
            leaf = leaf.reshape(model.shape + (2,) * self._complex[i])
            if self._complex[i]:
                leaf = jax.lax.complex(leaf[..., 0], leaf[..., 1])
            if self._spread and self._joined[i]:
                leaf = sharding.sharded_like(sharding.replicated(leaf), model)
            leaves.append(leaf.astype(model.dtype))
        return jax.tree.unflatten(structure, leaves)

    def _compiled_apart(self, function: Callable) -> Callable:
        """XLA would otherwise copy the neighbouring work into each leaf's kernel."""
        apart = self._many and not self._spread
        return functools.partial(unfused, function) if apart else function

    def sum(self, term: Callable[..., jax.Array], *vectors: Vector) -> jax.Array:
        """Adds an element-wise function of the vectors over all coordinates."""
        sums = [jnp.sum(term(*pieces)) for pieces in zip(*vectors, strict=True)]
        return norms.total(sums, self._axes)

    def any(self, holds: Callable[..., jax.Array], *vectors: Vector) -> jax.Array:
        """Whether an element-wise condition holds for some coordinate."""
        return self.sum(lambda *x: holds(*x).astype(self.dtype), *vectors) > 0

    def dot(self, left: Vector, right: Vector) -> jax.Array:
        """The inner product."""
        return self.sum(jnp.multiply, left, right)

    def dots(self, stack: Vector, vector: Vector) -> jax.Array:
        """The inner product of each stacked vector with `vector`."""
        sums = [contract(a, b, b.ndim) for a, b in zip(stack, vector, strict=True)]
        return norms.total(sums, self._axes)


def as_reals(tree: Tree) -> tuple[jax.Array, Callable[[jax.Array], Tree]]:
    """One real vector to differentiate by, and the way back."""
    space = Space(tree, None, whole=True, plain=True)
    return space.pack(tree)[0], lambda x: space.unpack([x], like=tree)


def combination(weights: jax.Array, stack: Vector) -> Vector:
    """The weighted sum of stacked vectors."""
    return [contract(weights, piece, 1) for piece in stack]


def contract(left: jax.Array, right: jax.Array, axes: int) -> jax.Array:
    """`jnp.tensordot`, in full precision."""
    return jnp.tensordot(left, right, axes, precision=jax.lax.Precision.HIGHEST)


def _join(pieces: list[jax.Array]) -> jax.Array:
    return jax.lax.concatenate(pieces, pieces[0].ndim - 1)


def _part(whole: jax.Array, sizes: list[int], many: bool) -> list[jax.Array]:
    if not many:
        return list(jax.lax.split(whole, sizes, whole.ndim - 1))
    # With its start as an operand, one kernel serves all the leaves of a size.
    places = np.cumsum([0, *sizes[:-1]], dtype=np.uint32)
    return [
        jax.lax.dynamic_slice_in_dim(whole, start, size, whole.ndim - 1)
        for start, size in zip(
            jax.lax.optimization_barrier(list(places)), sizes, strict=True
        )
    ]

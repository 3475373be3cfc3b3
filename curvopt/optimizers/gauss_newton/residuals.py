"""The residuals as a function of one real vector, a chunk of points at a time."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from curvopt.core import sharding, tracing
from curvopt.core.dtypes import Rounding
from curvopt.core.trees import Tree
from curvopt.core.vectors import as_reals
from curvopt.optimizers.gauss_newton import differences, losses
from curvopt.optimizers.gauss_newton.objective import Objective, real_vector

# A chunk's Jacobian has about this many entries, to stay in a CPU's cache.
_ENTRIES, _LEAST_ROWS = 2**17, 512
# An accelerator needs this many times more to be kept busy.
_ACCELERATOR_FACTOR = 64
# Up to this many params, forward mode is as quick as one reverse pass for each point.
_ALWAYS_FORWARD = 16
_DIRECTIONS_AT_ONCE = 32


class Chunk(NamedTuple):
    """Some of the points of one kind.

    Attributes:
      kind: Theirs.
      points: Arrays of (shards, points, ...), so that each device keeps its own.
      fresh: Which points of a shard no earlier chunk held, or None for all.
    """

    kind: "_Kind"
    points: Tree
    fresh: jax.Array | None

    def residuals(self, x: jax.Array) -> jax.Array:
        """Of shape (shards, rows)."""
        return self._mapped(self.kind.function, x)

    def linearized(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The Jacobian, of shape (shards, rows, params), and the residuals."""
        # Fused with whatever stores it, the Jacobian is made many times more slowly.
        jacobian, r = jax.lax.optimization_barrier(
            self._mapped(self.kind.linearized, x)
        )
        if x.size <= differences.MOST_PARAMS:
            jacobian = differences.mended(jacobian, r, self.residuals, x)
        return jacobian, r

    @property
    def length(self) -> int:
        """The points of each shard."""
        return next((x.shape[1] for x in jax.tree.leaves(self.points)), 1)

    def part(self, start: jax.Array, length: int) -> "Chunk":
        """So many of each shard's points."""
        cut = functools.partial(
            jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=length
        )
        points = jax.tree.map(functools.partial(cut, axis=1), self.points)
        return Chunk(self.kind, points, jax.tree.map(cut, self.fresh))

    def _mapped(self, function: Callable, x: jax.Array) -> Any:
        def rows(found: jax.Array) -> jax.Array:
            if self.fresh is not None:
                found = jnp.where(
                    self.fresh.reshape(-1, *[1] * (found.ndim - 2)), found, 0
                )
            return jax.lax.collapse(found, 1, 3)

        if self.points is None:
            return jax.tree.map(lambda found: found[None], function(x, None))
        over_points = jax.vmap(jax.vmap(functools.partial(function, x)))
        return jax.tree.map(rows, over_points(self.points))


class _Kind:
    """One function, and its points."""

    def __init__(self, function: Callable, data: Tree, x: jax.Array) -> None:
        self.function, self.data, columns = (
            jax.jit(function),
            data,
            jax.tree.leaves(data),
        )
        point = jax.tree.map(lambda c: jax.ShapeDtypeStruct(c.shape[1:], c.dtype), data)
        jaxpr = jax.make_jaxpr(self.function)(x, point)
        [self.width], self.count = (
            jaxpr.out_avals[0].shape,
            len(columns[0]) if columns else 1,
        )
        names = tracing.primitives(jaxpr)
        reverse_only = any("custom_vjp" in name for name in names)
        self._forward = not reverse_only and (
            x.size <= max(self.width, _ALWAYS_FORWARD) or "while" in names
        )
        devices = max((sharding.mesh_size(column) for column in columns), default=1)
        self.shards = math.gcd(self.count, devices)
        rows = max(_ENTRIES // x.size, _LEAST_ROWS)
        rows *= 1 if jax.default_backend() == "cpu" else _ACCELERATOR_FACTOR
        self._length = self.count // self.shards
        self.chunks = math.ceil(self._length / max(rows // max(self.width, 1), 1))

    def linearized(self, x: jax.Array, point: Tree) -> tuple[jax.Array, jax.Array]:
        """One point's Jacobian and residuals."""

        def function(x: jax.Array) -> jax.Array:
            return self.function(x, point)

        def on_basis(product: Callable, size: int) -> jax.Array:
            def column(i: jax.Array) -> jax.Array:
                return product(jax.nn.one_hot(i, size, dtype=x.dtype))

            if size <= _DIRECTIONS_AT_ONCE:
                return jax.vmap(product)(jnp.eye(size, dtype=x.dtype))
            return jax.lax.map(column, jnp.arange(size), batch_size=_DIRECTIONS_AT_ONCE)

        if self._forward:
            # XLA would otherwise work out each sine and exponential for every column.
            residuals, push = jax.lax.optimization_barrier(jax.linearize(function, x))
            return on_basis(push, x.size).T, residuals
        residuals, pull = jax.vjp(function, x)
        return on_basis(lambda w: pull(w)[0], self.width), residuals

    def scan(self, visit: Callable, carry: Tree) -> tuple[Tree, Tree]:
        """As `jax.lax.scan`, over the chunks."""
        size, shape = math.ceil(self._length / self.chunks), (self.shards, self._length)
        points = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), self.data)
        whole = Chunk(self, points, None)

        def visit_one(carry: Tree, index: Any) -> tuple[Tree, Tree]:
            # The last chunk overlaps the one before, so that nothing need be padded.
            start = jnp.minimum(index * size, self._length - size)

            overlaps = self._length % size
            fresh = start + jnp.arange(size) >= index * size if overlaps else None
            return visit(carry, whole.part(start, size)._replace(fresh=fresh))

        if self.chunks > 1:
            return jax.lax.scan(
                jax.checkpoint(visit_one), carry, jnp.arange(self.chunks)
            )
        carry, found = visit_one(carry, 0)
        return carry, jax.tree.map(lambda x: x[None], found)


class Residuals:
    """An objective's residuals, as functions of the real coordinates of the params.

    Attributes:
      x: The coordinates of the params that it was made with.
      size: How many real residuals there are.
      chunks: In how many chunks they are worked out.
      rounding: Of the coarsest dtype among the params and residuals.
    """

    def __init__(
        self,
        objective: Objective,
        params: Tree,
        reweight: losses.Reweighting = losses.to_same_loss,
    ) -> None:
        self.x, restore = as_reals(params)
        met = [jax.tree.map(jax.typeof, params)]

        def weighted(row: jax.Array) -> jax.Array:
            met.append(jax.typeof(row))
            return reweight(row, objective.loss, objective.loss_scale)

        def of_point(function: Callable, x: jax.Array, point: Tree) -> jax.Array:
            own = () if point is None else (point,)
            output = function(restore(x), *own, *objective.args)
            return real_vector(output, weighted, x.dtype)

        kinds = (
            _Kind(functools.partial(of_point, function), data, self.x)
            for function, data in zip(objective.functions, objective.data, strict=True)
        )
        self.kinds = [kind for kind in kinds if kind.count * kind.width]
        if not self.kinds:
            raise ValueError("There are no residuals to fit. Is the data empty?")
        self.size = sum(kind.count * kind.width for kind in self.kinds)
        self.chunks = sum(kind.chunks for kind in self.kinds)
        self.rounding = Rounding.of(met)

    def moved_to(self, x: jax.Array) -> "Residuals":
        """The same functions, about other params."""
        moved = copy.copy(self)
        moved.x = x
        return moved

    def fold(self, visit: Callable[[Tree, Chunk], Tree], carry: Tree) -> Tree:
        """Passes `carry` through a visit to each chunk."""
        for kind in self.kinds:
            carry, _ = kind.scan(lambda c, chunk: (visit(c, chunk), None), carry)
        return carry

    def rows(self, visit: Callable[[Chunk], Tree]) -> Tree:
        """Joins what a visit to each chunk gives, of shape (shards, rows, ...)."""

        def joined(*kinds: jax.Array) -> jax.Array:
            rows = (jax.lax.collapse(x.swapaxes(0, 1), 0, 3) for x in kinds)
            return jnp.concatenate(list(rows))

        found = (
            k.scan(lambda _, chunk: (None, visit(chunk)), None) for k in self.kinds
        )
        return jax.tree.map(joined, *(rows for _, rows in found))

    def at(self, x: jax.Array) -> jax.Array:
        """All of them, with a zero for each row that a chunk repeats."""
        return self.rows(lambda chunk: chunk.residuals(x))

    def norm(self, x: jax.Array) -> jax.Array:
        """‖r(x)‖, in bounded memory."""
        return norm(self.rows(lambda chunk: norm(chunk.residuals(x))[:, None]))

    def cost(self, x: jax.Array) -> jax.Array:
        """½‖r(x)‖², which is smooth at zero."""
        sums = self.rows(lambda chunk: jnp.sum(chunk.residuals(x) ** 2, 1)[:, None])
        return sums.sum() / 2


def norm(rows: jax.Array) -> jax.Array:
    """Along the last axis. The squares could leave the range of the entries."""
    if rows.shape[-1] == 1:
        return jnp.abs(rows[..., 0])
    info = jnp.finfo(rows.dtype)
    unit = jnp.clip(jnp.abs(rows).max(-1), info.tiny, 1 / info.tiny)
    return unit * jnp.sqrt(jnp.sum((rows / unit[..., None]) ** 2, -1))

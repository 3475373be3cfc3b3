"""The state, kept per leaf, and its update, made once for all leaves of a shape."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.history import buffers, norms, placement
from curvopt.history.precision import Tree, widen, working_dtype
from curvopt.optimizers import checks
from curvopt.optimizers.kronecker import rule
from curvopt.optimizers.kronecker.layout import Layout, Side


class ScaleByKroneckerState(NamedTuple):
    """State of `scale_by_kronecker`.

    A leaf's factors and bases are (matrices, blocks, width, width). A side that is
    left diagonal has a scalar in their place.

    Attributes:
      count: Steps taken.
      mu: The moving average of the gradients, in the bases.
      nu: The moving average of their squares there.
      row_factors: The curvature factors of each leaf's rows, in their own bases.
      column_factors: The same for the columns.
      row_bases: The rows' bases, as columns of orthogonal matrices.
      column_bases: The same for the columns.
      failed_refreshes: Eigendecompositions that failed, and so kept the last basis.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    row_factors: optax.Updates
    column_factors: optax.Updates
    row_bases: optax.Updates
    column_bases: optax.Updates
    failed_refreshes: jax.Array


def init(params: Tree, layouts: Sequence[Layout]) -> ScaleByKroneckerState:
    """The state before the first step, when each basis is the identity."""
    leaves, structure = jax.tree.flatten(params)
    _check_whole(leaves)

    def squares(side: str, diagonal: float) -> Tree:
        arrays = []
        for leaf, layout in zip(leaves, layouts, strict=True):
            dtype = jnp.finfo(working_dtype(leaf)).dtype
            shape = _factor_shape(layout, getattr(layout, side))
            one = diagonal * jnp.eye(shape[-1], dtype=dtype) if shape else 0
            arrays.append(jnp.full(shape, one, dtype))
        return jax.tree.unflatten(structure, arrays)

    return ScaleByKroneckerState(
        jnp.zeros((), jnp.int32),
        buffers.full_like(widen(params)),
        buffers.full_like(widen(params)),
        squares("rows", 0),
        squares("columns", 0),
        squares("rows", 1),
        squares("columns", 1),
        jnp.zeros((), jnp.int32),
    )


@functools.partial(jax.jit, static_argnames="layouts")
def update(
    grads: Tree,
    state: ScaleByKroneckerState,
    hyperparameters: tuple,
    refresh_every: int,
    layouts: tuple[Layout, ...],
) -> tuple[Tree, ScaleByKroneckerState]:
    """The preconditioned gradients, and the next state."""
    checks.check_same_tree(grads, state.mu, "the state")
    _check_whole(jax.tree.leaves(grads))
    _check_factors(state, layouts)
    step = functools.partial(_update, layouts=layouts)
    return placement.compiler_sharded(step, like=(grads, state))(
        grads, state, hyperparameters, refresh_every
    )


def _update(
    grads: Tree,
    state: ScaleByKroneckerState,
    hyperparameters: tuple,
    refresh_every: int,
    layouts: tuple[Layout, ...],
) -> tuple[Tree, ScaleByKroneckerState]:
    count = optax.safe_increment(state.count)
    # The first gradients change the factors most, so early refreshes come sooner.
    early = (count < refresh_every) & (count & (count - 1) == 0)
    # A count that has saturated must not stop them.
    due = early | (count % refresh_every == 0) | (count == state.count)

    # For each leaf: its gradient, and its part of the state's six trees.
    leaves = list(zip(*map(jax.tree.leaves, (grads, *state[1:7])), strict=True))
    members = defaultdict(list)
    for i, (layout, (g, mu, *_)) in enumerate(zip(layouts, leaves, strict=True)):
        members[layout, g.dtype, mu.dtype].append(i)
    groups = [
        _Group(layout, list(zip(*(leaves[i] for i in indices), strict=True)))
        for (layout, *_), indices in members.items()
    ]
    steps = [rule.step(*group.joined(), count, hyperparameters) for group in groups]

    def refresh(stacks: list[rule.Matrices], failures: jax.Array) -> tuple:
        done = [
            rule.refreshed(s, g.layout[1:]) for s, g in zip(stacks, groups, strict=True)
        ]
        more = failures + sum(failed for _, failed in done)
        return [stack for stack, _ in done], jnp.maximum(failures, more)

    # With a cond for each group, CPU devices could wait on each other for ever.
    stacks, failures = jax.lax.cond(
        due, refresh, lambda *same: same, [s for _, s in steps], state.failed_refreshes
    )
    results: dict[int, tuple] = {}
    for indices, group, (updates, _), stack in zip(
        members.values(), groups, steps, stacks, strict=True
    ):
        results.update(zip(indices, group.parted(updates, stack), strict=True))
    structure = jax.tree.structure(grads)
    updates, *fields = (
        jax.tree.unflatten(structure, [results[i][field] for i in range(len(leaves))])
        for field in range(7)
    )
    return updates, ScaleByKroneckerState._make([count, *fields, failures])


class _Group(NamedTuple):
    """Leaves of one layout: their gradients, and then each field of their state."""

    layout: Layout
    fields: list[tuple[jax.Array, ...]]

    def joined(self) -> tuple[jax.Array, rule.Matrices]:
        """The gradients and the state, as stacks of matrices."""
        dtype = jnp.finfo(self.fields[1][0].dtype).dtype
        g, mu, nu = (
            jnp.concatenate(list(map(self.layout.view, field)), dtype=dtype)
            for field in self.fields[:3]
        )
        a, b, c, d = (
            jnp.concatenate(f) if f[0].ndim else None for f in self.fields[3:]
        )
        return g, rule.Matrices(mu, nu, (a, b), (c, d))

    def parted(self, updates: jax.Array, state: rule.Matrices) -> list[tuple]:
        """Each leaf's update and state."""

        def like_leaves(stack: jax.Array, olds: tuple) -> list[jax.Array]:
            parts = list(map(self.layout.restore, jnp.split(stack, len(olds)), olds))
            if norms.on_several_devices(olds[0]):
                return list(map(placement.sharded_as, parts, olds))
            return parts

        def like_factors(stack: jax.Array | None, olds: tuple) -> Sequence[jax.Array]:
            if stack is None:
                return olds
            return list(map(placement.replicated, jnp.split(stack, len(olds))))

        moments = map(like_leaves, (updates, state.mu, state.nu), self.fields[:3])
        squares = map(like_factors, (*state.factors, *state.bases), self.fields[3:])
        return list(zip(*moments, *squares, strict=True))


def _factor_shape(layout: Layout, side: Side) -> tuple[int, ...]:
    return (layout.matrices, side.blocks, side.width, side.width) if side.blocks else ()


def _check_factors(state: ScaleByKroneckerState, layouts: Sequence[Layout]) -> None:
    stored = map(jax.tree.leaves, (state.row_bases, state.column_bases))
    for layout, *bases in zip(layouts, *stored, strict=True):
        if [b.shape for b in bases] != [_factor_shape(layout, s) for s in layout[1:]]:
            raise ValueError(
                "The state was made with another `block_size` or `stacked`. Resume "
                "with the same ones, or start from a fresh `init`."
            )


def _check_whole(leaves: Sequence[jax.Array]) -> None:
    if any(map(norms.varying_axes, leaves)):
        raise ValueError(
            "kronecker cannot take params or gradients that are split by hand "
            "(shard_map), since a factor spans a whole axis. Shard them under jit, or "
            "average the gradients over the devices first."
        )

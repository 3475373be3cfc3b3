"""The state, its `init`, and its `update`, which batches small leaves of one shape.

Pickles name this module, so the state stays here.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core import checks, sharding, stacking
from curvopt.core.dtypes import widen, working_dtype
from curvopt.core.partition_metadata import without_axis_names
from curvopt.core.trees import Tree, ungroup, with_leaves
from curvopt.optimizers.kronecker import blocks, step
from curvopt.optimizers.kronecker.blocks import BlockDiagonals, Layout, Sides
from curvopt.optimizers.kronecker.rule import LeafState
from curvopt.optimizers.matrices import check_not_split

# A leaf's gradient, or its update, and its state.
Leaf = tuple[jax.Array, LeafState]


class ScaleByKroneckerState(NamedTuple):
    """State of `scale_by_kronecker`.

    A leaf's factors and bases are (matrices, blocks, width, width). A side without
    a factor has a scalar in their place.

    Attributes:
      count: Steps taken.
      mu: The moving average of the gradients, in the bases.
      nu: The moving average of their squares there. In a leaf with factors, it is
        negated in the places of entries that have never had a gradient.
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
    """The state before the first step: zero factors, and identities for bases."""
    check_not_split("kronecker", params)
    dtypes = [jnp.finfo(working_dtype(leaf)).dtype for leaf in jax.tree.leaves(params)]
    rows = [layout.factor_shapes.rows for layout in layouts]
    columns = [layout.factor_shapes.columns for layout in layouts]

    def diagonal(value: float, shapes: list[tuple[int, ...]]) -> Tree:
        arrays = (
            jnp.full(
                shape, value * jnp.eye(shape[-1], dtype=dtype) if shape else 0, dtype
            )
            for shape, dtype in zip(shapes, dtypes, strict=True)
        )
        return without_axis_names(with_leaves(params, arrays))

    return ScaleByKroneckerState(
        count=jnp.zeros((), jnp.int32),
        mu=sharding.full_like(widen(params)),
        nu=sharding.full_like(widen(params)),
        row_factors=diagonal(0, rows),
        column_factors=diagonal(0, columns),
        row_bases=diagonal(1, rows),
        column_bases=diagonal(1, columns),
        failed_refreshes=jnp.zeros((), jnp.int32),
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
    check_not_split("kronecker", grads)
    layouts = tuple(_as_stored(state, layouts))
    unchecked = functools.partial(_update, layouts=layouts)
    return sharding.with_auto_axes(unchecked, like=(grads, state))(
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
    leaves = list(zip(jax.tree.leaves(grads), _leaf_states(state), strict=True))
    kinds = [
        (layout, leaf_state.mu.dtype) if layout.factored else None
        for layout, (_, leaf_state) in zip(layouts, leaves, strict=True)
    ]
    groups = stacking.batches(jax.tree.leaves(grads), kinds)
    batches = [_batched([leaves[i] for i in group]) for group in groups]

    results, failures = step.step(
        layouts=[layouts[group[0]].repeated(len(group)) for group in groups],
        grads=[g for g, _ in batches],
        states=[batch_state for _, batch_state in batches],
        count=count,
        due=step.Due.after(state.count, refresh_every),
        failures=state.failed_refreshes,
        hyperparameters=hyperparameters,
    )

    unbatched = functools.partial(_unbatched, count=count)
    leaves = ungroup(groups, map(unbatched, results, map(len, groups)))
    states = [leaf_state for _, leaf_state in leaves]
    return _sharded_like(
        grads, (update for update, _ in leaves)
    ), ScaleByKroneckerState(
        count=count,
        mu=_sharded_like(state.mu, (s.mu for s in states)),
        nu=_sharded_like(state.nu, (s.nu for s in states)),
        row_factors=_replicated(state.row_factors, (s.factors.rows for s in states)),
        column_factors=_replicated(
            state.column_factors, (s.factors.columns for s in states)
        ),
        row_bases=_replicated(state.row_bases, (s.bases.rows for s in states)),
        column_bases=_replicated(state.column_bases, (s.bases.columns for s in states)),
        failed_refreshes=failures,
    )


def _leaf_states(state: ScaleByKroneckerState) -> Iterable[LeafState]:
    def sides(rows: Tree, columns: Tree) -> Iterable[BlockDiagonals]:
        pairs = zip(jax.tree.leaves(rows), jax.tree.leaves(columns), strict=True)
        return (Sides._make(x if x.ndim else None for x in pair) for pair in pairs)

    return map(
        LeafState,
        jax.tree.leaves(state.mu),
        jax.tree.leaves(state.nu),
        sides(state.row_factors, state.column_factors),
        sides(state.row_bases, state.column_bases),
    )


def _sharded_like(old: Tree, leaves: Iterable[jax.Array]) -> Tree:
    return jax.tree.map(sharding.sharded_like, with_leaves(old, leaves), old)


def _replicated(old: Tree, sides: Iterable[jax.Array | None]) -> Tree:
    """A side without a factor keeps its scalar."""
    pairs = zip(jax.tree.leaves(old), sides, strict=True)
    return with_leaves(
        old, (x if new is None else sharding.replicated(new) for x, new in pairs)
    )


def _batched(leaves: Sequence[Leaf]) -> Leaf:
    """Several leaves as one, which has all of their matrices."""
    if len(leaves) == 1:
        return leaves[0]
    g, state = stacking.stack(leaves)
    return g, _map_sides(lambda x: jax.lax.collapse(x, 0, 2), state)


def _unbatched(leaf: Leaf, members: int, count: jax.Array) -> list[Leaf]:
    """Undoes `_batched`."""
    if members == 1:
        return [leaf]
    update, state = leaf
    state = _map_sides(lambda x: x.reshape(members, -1, *x.shape[1:]), state)
    return stacking.unstack((update, state), members, count)


def _map_sides(function: Callable, state: LeafState) -> LeafState:
    factors, bases = jax.tree.map(function, (state.factors, state.bases))
    return state._replace(factors=factors, bases=bases)


def _as_stored(
    state: ScaleByKroneckerState, layouts: Sequence[Layout]
) -> Iterable[Layout]:
    """The layouts, checked against the state."""
    stored = map(jax.tree.leaves, (state.row_bases, state.column_bases))
    for layout, rows, columns in zip(layouts, *stored, strict=True):
        # Up to 0.2.0, a leaf with two long sides was stored with no factors.
        if (
            min(layout.shape.rows, layout.shape.columns) > blocks.LONGEST_FACTORED
            and not rows.ndim + columns.ndim
        ):
            layout = layout.without_factors()
        if (rows.shape, columns.shape) != layout.factor_shapes:
            raise ValueError(
                "The state was made with another `block_size` or `stacked`. Resume "
                "with the same ones, or start from a fresh `init`."
            )
        yield layout

"""The state, its `init`, and its `update`, which batches the work of like leaves.

Pickles name this module, so the state stays here.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core import checks, in_place, sharding, stacking
from curvopt.core.dtypes import cast_all, widen
from curvopt.core.partition_metadata import rename_axes, without_axis_names
from curvopt.core.trees import Tree, group_indices, ungroup, with_leaves
from curvopt.optimizers.low_rank import rule, subspaces
from curvopt.optimizers.low_rank.subspaces import Subspaces
from curvopt.optimizers.matrices import MatrixShape, check_not_split


class ScaleByLowRankState(NamedTuple):
    """State of `scale_by_low_rank`.

    A leaf that is no matrix has scalars in `bases` and `variances`.

    Attributes:
      count: Steps taken.
      mu: The moving average of the gradients.
      nu: Moving averages of squares. A vector has one for each entry. Matrices have
        (matrices, rows + columns + 1): for each row, each column, and the gradient.
      bases: (matrices, rows + columns, k): the rows' steep directions above the
        columns'.
      variances: (matrices, 2, k + 1): for each side, along those and then elsewhere.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    bases: optax.Updates
    variances: optax.Updates


class _Leaf(NamedTuple):
    """A leaf's gradient, or its update, and its state."""

    value: jax.Array
    mu: jax.Array
    nu: jax.Array
    steep: Subspaces


def init(params: Tree, shapes: Sequence[MatrixShape], rank: int) -> ScaleByLowRankState:
    """The state before the first step."""
    check_not_split("low_rank", params)
    wide = widen(params)

    def blank(leaf: jax.Array, shape: MatrixShape) -> tuple[jax.Array, ...]:
        dtype = jnp.finfo(leaf.dtype).dtype
        if shape.rows == 1:
            return sharding.full_like(leaf), jnp.zeros((), dtype), jnp.zeros((), dtype)
        nu = jnp.zeros((shape.matrices, shape.rows + shape.columns + 1), dtype)
        return nu, *subspaces.init(shape, rank, dtype)

    blanks = list(map(blank, jax.tree.leaves(wide), shapes))
    nu, bases, variances = (with_leaves(wide, (b[i] for b in blanks)) for i in range(3))
    return ScaleByLowRankState(
        count=jnp.zeros((), jnp.int32),
        mu=sharding.full_like(wide),
        nu=rename_axes(lambda names, basis: () if basis.ndim else names, nu, bases),
        bases=without_axis_names(bases),
        variances=without_axis_names(variances),
    )


@functools.partial(jax.jit, static_argnames=("shapes", "rank"))
def update(
    grads: Tree,
    state: ScaleByLowRankState,
    hyperparameters: tuple,
    shapes: tuple[MatrixShape, ...],
    rank: int,
) -> tuple[Tree, ScaleByLowRankState]:
    """The preconditioned gradients, and the next state."""
    checks.check_same_tree(grads, state.mu, "the state")
    check_not_split("low_rank", grads)
    _check_bases(state, shapes, rank)
    unchecked = functools.partial(_update, shapes=shapes)
    return sharding.with_auto_axes(unchecked, like=(grads, state))(
        grads, state, hyperparameters
    )


def _update(
    grads: Tree,
    state: ScaleByLowRankState,
    hyperparameters: tuple,
    shapes: tuple[MatrixShape, ...],
) -> tuple[Tree, ScaleByLowRankState]:
    count, trees = optax.safe_increment(state.count), (grads, *state[1:])
    leaves = [
        _Leaf(g, mu, nu, Subspaces(*steep))
        for g, mu, nu, *steep in zip(*map(jax.tree.leaves, trees), strict=True)
    ]

    @functools.cache
    def coefficients(dtype: jnp.dtype) -> rule.Coefficients:
        return rule.Coefficients.at(*cast_all((count, *hyperparameters), dtype))

    groups = group_indices(
        (shape, leaf.value.shape, leaf.value.dtype, leaf.mu.dtype)
        for shape, leaf in zip(shapes, leaves, strict=True)
    )
    queue, results = in_place.Queue(), []
    for group in groups:
        shape, members = shapes[group[0]], [leaves[i] for i in group]
        c = coefficients(members[0].steep.bases.dtype)
        if shape.rows == 1:
            results.append([_vector(c, leaf) for leaf in members])
        else:
            results.append(_matrices(shape, c, members, count, queue))

    flat = [jax.tree.leaves(leaf) for leaf in ungroup(groups, results)]
    updates, *fields = (
        with_leaves(tree, (leaf[i] for leaf in flat)) for i, tree in enumerate(trees)
    )
    return updates, ScaleByLowRankState(count, *fields)


def _vector(c: rule.Coefficients, leaf: _Leaf) -> _Leaf:
    update, mu, nu = rule.vector_update(c, leaf.value, leaf.mu, leaf.nu)
    return _Leaf(update, mu, nu, leaf.steep)


def _matrices(
    shape: MatrixShape,
    c: rule.Coefficients,
    leaves: list[_Leaf],
    count: jax.Array,
    queue: in_place.Queue,
) -> list[_Leaf]:
    """Leaves of one kind. Small ones are updated as one, and all are tracked as one."""
    update = functools.partial(rule.matrix_update, shape, c)
    track = functools.partial(subspaces.tracked, shape, count)

    def whole(*leaf: jax.Array) -> tuple:
        *results, sample = update(*leaf)
        return *results, track(leaf[-1], sample)

    if stacking.pays(len(leaves), leaves[0].value):
        found = stacking.mapped(whole, leaves, count)
    else:
        steps = []
        for leaf in leaves:
            steps.append(update(*leaf._replace(nu=queue.wait(leaf.nu, leaf.value))))
            queue.done(steps[-1][2:], leaf.value)
        pairs = [
            (leaf.steep, step[-1]) for leaf, step in zip(leaves, steps, strict=True)
        ]
        tracked = stacking.mapped(track, pairs, count)
        found = [(*step[:-1], new) for step, new in zip(steps, tracked, strict=True)]
    return [
        _Leaf(
            sharding.sharded_like(value, old.value),
            sharding.sharded_like(mu, old.mu),
            *jax.tree.map(sharding.replicated, thin),
        )
        for old, (value, mu, *thin) in zip(leaves, found, strict=True)
    ]


def _check_bases(
    state: ScaleByLowRankState, shapes: Sequence[MatrixShape], rank: int
) -> None:
    for shape, bases in zip(shapes, jax.tree.leaves(state.bases), strict=True):
        k = subspaces.directions(shape, rank)
        expected = shape.matrices, shape.rows + shape.columns, k
        if bases.shape != (expected if shape.rows > 1 else ()):
            raise ValueError(
                "The state was made with another `rank` or `stacked`. Resume with the "
                "same ones, or start from a fresh `init`."
            )

"""The state, its `init`, and its `update`, which batches the work of like leaves.

Pickles name this module, so the state stays here.
"""

import functools
from collections.abc import Callable, Sequence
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
    """A leaf's gradient, or its update, and its state in the order of the fields."""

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

    pairs = list(zip(shapes, leaves, strict=True))
    kinds = [(shape, x.mu.dtype) if shape.rows > 1 else None for shape, x in pairs]
    groups = stacking.batches([leaf.value for leaf in leaves], kinds)
    found: dict[int, _Leaf] = {}
    queue, stepped, steps = in_place.Queue(), [], []
    for group in groups:
        g, mu, nu, steep = _batched([leaves[i] for i in group])
        shape, c = shapes[group[0]], coefficients(steep.bases.dtype)
        if shape.rows == 1:
            found[group[0]] = _Leaf._make((*rule.vector_update(c, g, mu, nu), steep))
            continue
        shape = shape._replace(matrices=len(nu))
        step = rule.matrix_update(shape, c, g, mu, queue.wait(nu, g), steep)
        queue.done((step.nu, step.sample.grams), g)
        stepped.append(group)
        steps.append(step)

    for group, step, steep in zip(stepped, steps, _tracked(count, steps), strict=True):
        batch = _Leaf(step.update, step.mu, step.nu, steep)
        for i, leaf in zip(group, _unbatched(batch, len(group), count), strict=True):
            found[i] = _placed(leaf, leaves[i])

    flat = [jax.tree.leaves(found[i]) for i in range(len(leaves))]
    updates, *fields = (
        with_leaves(tree, (leaf[i] for leaf in flat)) for i, tree in enumerate(trees)
    )
    return updates, ScaleByLowRankState(count, *fields)


def _tracked(count: jax.Array, steps: list[rule.Step]) -> list[Subspaces]:
    """Each step's new subspaces. The k × k work of them all is one batch."""
    samples, results = [step.sample for step in steps], []
    groups = group_indices((x.grams.shape[1:], x.grams.dtype) for x in samples)
    for group in groups:
        parts = [samples[i] for i in group]
        batch = jax.tree.map(lambda *x: jax.lax.concatenate(x, 0), *parts)
        sizes = [len(part.grams) for part in parts]
        found = (jax.lax.split(x, sizes) for x in subspaces.tracked(count, batch))
        results.append(
            [
                Subspaces(subspaces.mixed(steps[i].spans, mix), variances)
                for i, variances, mix in zip(group, *found, strict=True)
            ]
        )
    return ungroup(groups, results)


def _batched(leaves: list[_Leaf]) -> _Leaf:
    """Several leaves as one, which has all of their matrices."""
    if len(leaves) == 1:
        return leaves[0]
    return _map_thin(lambda x: jax.lax.collapse(x, 0, 2), stacking.stack(leaves))


def _unbatched(leaf: _Leaf, members: int, count: jax.Array) -> list[_Leaf]:
    """Undoes `_batched`."""
    if members == 1:
        return [leaf]
    stack = _map_thin(lambda x: x.reshape(members, -1, *x.shape[1:]), leaf)
    return stacking.unstack(stack, members, count)


def _placed(new: _Leaf, old: _Leaf) -> _Leaf:
    """Sharded as it was."""
    return _map_thin(sharding.replicated, new)._replace(
        value=sharding.sharded_like(new.value, old.value),
        mu=sharding.sharded_like(new.mu, old.mu),
    )


def _map_thin(function: Callable, leaf: _Leaf) -> _Leaf:
    return _Leaf(leaf.value, leaf.mu, *jax.tree.map(function, (leaf.nu, leaf.steep)))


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

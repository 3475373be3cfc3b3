"""One step for all leaves: a refresh if it is due, Adam, and the factors' update."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.core import branching
from curvopt.core.dtypes import cast_all
from curvopt.core.trees import with_leaves
from curvopt.optimizers.kronecker import eigenbases, rule
from curvopt.optimizers.kronecker.blocks import BlockDiagonals, Layout
from curvopt.optimizers.kronecker.rule import LeafState


class Due(NamedTuple):
    """Whether a step begins with a refresh, and ends by updating the factors."""

    refresh: jax.Array
    factor_update: jax.Array

    @classmethod
    def after(cls, steps_taken: jax.Array, refresh_every: int) -> "Due":
        """At 20: refreshes after 1, 2, 4, 8, 16, 20, 40, … steps.

        The factors then see the first 20 gradients, and the last 5 of each later 20.
        """
        # The first gradients change the factors most, so early refreshes come sooner.
        early = steps_taken < refresh_every
        power_of_two = steps_taken & (steps_taken - 1) == 0
        phase = steps_taken % refresh_every
        refresh = (steps_taken > 0) & ((phase == 0) | (early & power_of_two))
        # The gradients just before a refresh are the ones that it gains most from.
        last_few = (
            refresh_every - 1 - phase
        ) * rule.STEPS_PER_FACTOR_UPDATE < refresh_every
        # A counter that has saturated would never reach another refresh.
        saturated = steps_taken == jnp.iinfo(steps_taken.dtype).max
        return cls(refresh | saturated, early | last_few | saturated)


def step(
    layouts: Sequence[Layout],
    grads: Sequence[jax.Array],
    states: Sequence[LeafState],
    count: jax.Array,
    due: Due,
    failures: jax.Array,
    hyperparameters: tuple,
) -> tuple[list[tuple[jax.Array, LeafState]], jax.Array]:
    """Each leaf's update and next state, and the total of failed decompositions."""

    @functools.cache
    def coefficients(dtype: np.dtype) -> rule.Coefficients:
        real = jnp.finfo(dtype).dtype
        return rule.Coefficients.at(*cast_all((count, *hyperparameters), real))

    # Only leaves with factors pass through the conds, by their index. One cond serves
    # them all, since with one for each, CPU devices could wait on each other for ever.
    factored = {i: state for i, state in enumerate(states) if layouts[i].factored}

    # The refresh comes first so that XLA can write the state in place.
    refresh = functools.partial(_refreshed, layouts)
    factored, failures = branching.changed_if(
        due.refresh, lambda old: refresh(*old), (factored, failures)
    )

    results = [
        rule.adam_in_bases(
            layout, g, factored.get(i, state), coefficients(state.mu.dtype)
        )
        for i, (layout, g, state) in enumerate(zip(layouts, grads, states, strict=True))
    ]

    def updated(i: int, factors: BlockDiagonals) -> BlockDiagonals:
        _, state, rotated_grads = results[i]
        c = coefficients(state.nu.dtype)
        return rule.updated_factors(layouts[i], factors, rotated_grads, state.nu, c)

    factors = branching.changed_if(
        due.factor_update,
        lambda old: {i: updated(i, sides) for i, sides in old.items()},
        {i: state.factors for i, state in factored.items()},
    )
    return [
        (update, state._replace(factors=factors.get(i, state.factors)))
        for i, (update, state, _) in enumerate(results)
    ], failures


def _refreshed(
    layouts: Sequence[Layout], states: dict[int, LeafState], failures: jax.Array
) -> tuple[dict[int, LeafState], jax.Array]:
    old_factors = {i: state.factors for i, state in states.items()}
    sides, failed = eigenbases.refreshed(
        [side for i in states for side in layouts[i].sides if side.number],
        jax.tree.leaves(old_factors),
        jax.tree.leaves([state.bases for state in states.values()]),
    )
    factors = with_leaves(old_factors, (side.factor for side in sides))
    bases = with_leaves(old_factors, (side.basis for side in sides))
    rotations = with_leaves(old_factors, (side.rotation for side in sides))
    states = {
        i: rule.rotated_moments(layouts[i], state, rotations[i])._replace(
            factors=factors[i], bases=bases[i]
        )
        for i, state in states.items()
    }
    # The maximum keeps the count from overflowing.
    return states, jnp.maximum(failures, failures + failed)

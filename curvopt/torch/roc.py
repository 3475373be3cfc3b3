"""ROC, whose radius spans all tensors. One pass measures them, and a second steps.

A single call would need a copy of all the params for its updates.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch.optim.optimizer import ParamsT

from curvopt.core import assembly
from curvopt.core.dtypes import cast_like, widen
from curvopt.core.trees import Tree
from curvopt.optimizers.roc import builders, by_norms, rule
from curvopt.optimizers.roc.builders import Granularity, History
from curvopt.torch import blocks, rules, tensors
from curvopt.torch.blocks import Block, Layout, Pending
from curvopt.torch.methods import PerTensor
from curvopt.torch.optimizer import Group

_LIMITS = "s_min", "s_max", "eps"
_STEPPING = "lr", "momentum", "nesterov", "weight_decay"


class ROC(PerTensor):
    """`curvopt.roc`, whose arguments these are.

    Its norms span the params of all groups that have a gradient, so the groups must
    agree on `s_min`, `s_max`, `eps`, `granularity` and `history`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        momentum: float = 0.9,
        s_min: float = 0.1,
        s_max: float = 10.0,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        nesterov: bool = False,
        granularity: Granularity = "global",
        history: History = "exact",
    ) -> None:
        own = {"s_min": s_min, "s_max": s_max, "eps": eps, "nesterov": nesterov}
        own |= {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(
            params, builders.roc, granularity=granularity, history=history, **own
        )

    @property
    def _oriented(self) -> bool:  # type: ignore[override]
        return self._shared("history") == "sketch"

    def _shared(self, name: str) -> Any:
        if len(values := {group[name] for group in self.param_groups}) > 1:
            raise ValueError(
                f"ROC has one radius for all param groups, so they need one `{name}`; "
                f"got {sorted(values)}."
            )
        return values.pop()

    def _grouped(
        self, params: list[torch.Tensor], layouts: list[Layout]
    ) -> list[Block]:
        if self._shared("granularity") != "global":
            return super()._grouped(params, layouts)
        records = blocks.stacks(params, layouts, "history.", _Record)
        return records + blocks.stacks(params, layouts, "momentum.")

    def _started_steps(self) -> Iterator[Pending]:
        if self._shared("granularity") != "global":
            yield from super()._started_steps()
            return
        halves = [self._halves(group) for group in self.param_groups]
        measuring = rules.Rule(_measuring, (("history", self._shared("history")),), ())
        records = [record for first, _ in halves for record in first]
        changes = [x.updates[0] for x in self._stepped(records, measuring, np.zeros(0))]
        if not changes:
            return
        # Reading them on the host also joins the sums of several devices.
        sums = sum(
            np.reshape(x, (-1, 2)).sum(0, float) for x in jax.device_get(changes)
        )
        with tensors.settings_for(list(self._all_params())):
            scale = float(_scale(sums, *map(float, map(self._shared, _LIMITS))))
        for group, (_, second) in zip(self.param_groups, halves, strict=True):
            options = {name: group[name] for name in _STEPPING}
            stepping, numbers = rules.rule_and_numbers(_stepping, options)
            stepping = stepping._replace(traced=(*stepping.traced, "scale"))
            yield from self._stepped(second, stepping, np.array([*numbers, scale]))

    def _halves(self, group: Group) -> tuple[list[Block], list[Block]]:
        both = self._blocks(group)
        return both[: len(both) // 2], both[len(both) // 2 :]


class _Record(blocks.Stack):
    """Its results are no updates, but sums."""

    is_update = False


class _RecordState(NamedTuple):
    """A tensor's part of `ScaleByRocState`."""

    count: jax.Array  # type: ignore[assignment]
    prev_params: jax.Array
    prev_grads: jax.Array


def _measuring(history: History) -> optax.GradientTransformation:
    """Gives ‖Δθ‖² and ‖Δg‖² in place of an update, or zeros on the first step."""
    sketched = history == "sketch"

    def init(param: jax.Array) -> _RecordState:
        return _RecordState(
            *by_norms.init(param, sketched=sketched, axis_name=None)[:3]
        )

    def update(grad: jax.Array, state: _RecordState, param: jax.Array) -> tuple:
        changes, record = by_norms.measure(
            widen(grad), state, widen(param), None, False, sketched
        )
        recorded, _ = record(grad)
        sums = jnp.where(state.count > 0, jnp.stack(changes), 0)
        new = _RecordState(optax.safe_increment(state.count), *recorded)
        return sums, cast_like(new, state)

    return optax.GradientTransformation(init, update)


@jax.jit
def _scale(sums: jax.Array, s_min: Any, s_max: Any, eps: Any) -> jax.Array:
    return rule.step_scale(rule.radius(sums[0], sums[1], eps), s_min, s_max)


def _stepping(scale: jax.Array, **options: Any) -> optax.GradientTransformation:
    def scaled(grads: Tree, params: Tree) -> Tree:
        return by_norms.scaled_gradients(grads, scale)

    return assembly.chain(optax.stateless(scaled), *builders.with_momentum(**options))

"""Tensors that take a step in one compiled call, and their state while JAX holds it."""

import abc
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from curvopt.core.trees import Tree, group_indices
from curvopt.torch import storage, tensors
from curvopt.torch.rules import Rule
from curvopt.torch.storage import States

# Like tensors are stacked up to this many entries, since a call costs more than a copy.
_MOST_STACKED = 2**19


class Layout(NamedTuple):
    """How a rule sees a tensor.

    Attributes:
      axes: Their order.
      options: Pairs of keyword and value that tell the builder the rest.
    """

    axes: tuple[int, ...]
    options: tuple = ()

    def there(self, x: jax.Array) -> jax.Array:
        """As the rule sees it."""
        return x.transpose(self.axes)

    def back(self, x: jax.Array) -> jax.Array:
        """As PyTorch does."""
        return x.transpose(np.argsort(self.axes).tolist())


class Pending(NamedTuple):
    """The updates of a block, which JAX may still be working out.

    Attributes:
      params: All of the block's.
      active: Which of them take their update.
      updates: An array for each param, or one for the stack of them all.
    """

    params: list[torch.Tensor]
    active: np.ndarray
    updates: list[jax.Array]

    def pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each active param, with a view of its update."""
        views = list(map(tensors.to_torch, self.updates))
        each = views if len(views) == len(self.params) else views[0].unbind()
        return itertools.compress(zip(self.params, each, strict=True), self.active)


class Block(abc.ABC):
    """Params on one device.

    Args:
      params: Of one group.
      layouts: One for each.
      prefix: Of the names under which its state is stored.
    """

    def __init__(
        self, params: list[torch.Tensor], layouts: list[Layout], prefix: str = ""
    ) -> None:
        self.params, self._layouts, self._prefix = params, tuple(layouts), prefix
        self.state: Tree = None
        self._started = np.zeros(len(params), bool)

    @abc.abstractmethod
    def step(self, rule: Rule, numbers: Any, states: States) -> Pending | None:
        """Starts a step of the params that have a gradient, if any has."""

    @abc.abstractmethod
    def _owned(self) -> Iterator[tuple[torch.Tensor, str, torch.Tensor]]:
        """Each view of the state that is to be stored, with its param and name."""

    def release(self, states: States) -> None:
        """Hands the state to PyTorch."""
        if self.state is not None:
            with tensors.settings_for(self.params):
                for param, name, view in self._owned():
                    states[param][self._prefix + name] = view.clone()
            tensors.finish_reading([self.params[0].device])
            self.state = None

    def _saved(self, states: States) -> list[dict[str, torch.Tensor]]:
        """What PyTorch holds for each param."""
        return [
            {
                name.removeprefix(self._prefix): value
                for name, value in states.get(param, {}).items()
                if name.startswith(self._prefix)
            }
            for param in self.params
        ]

    def _take(self, state: Tree, states: States, saved: list[dict]) -> None:
        """Only now does PyTorch let go, so that a refusal loses nothing."""
        self.state, self._started = state, np.array(list(map(bool, saved)))
        for param, names in zip(self.params, saved, strict=True):
            if names:  # A new dict, since a `state_dict` may still hold the old one.
                kept = states[param].keys() - {self._prefix + name for name in names}
                states[param] = {name: states[param][name] for name in kept}

    def _gradients(self) -> tuple[list[torch.Tensor], np.ndarray]:
        """With the param itself in place of a missing one, and which are there."""
        grads = [param.grad for param in self.params]
        active = np.array([grad is not None for grad in grads])
        pairs = zip(self.params, grads, strict=True)
        return [p if g is None else tensors.dense(g) for p, g in pairs], active


class Stack(Block):
    """Like params, each with a state of its own."""

    # If not, the rule gives something else, which is zero for a param with no gradient.
    is_update = True

    def step(self, rule: Rule, numbers: Any, states: States) -> Pending | None:
        grads, active = self._gradients()
        if not active.any():
            return None
        many = len(self.params) > 1
        arrays = [
            tensors.to_jax(torch.stack(each) if many else each[0])
            for each in (grads, self.params)
        ]
        form = rule, self._layouts[0], many
        with tensors.settings_for(self.params[:1]):
            if self.state is None:
                self._load(_init_each(arrays[1], numbers, *form), states)
            mask = None if active.all() else active
            update, self.state = _step_each(
                self.state, *arrays, numbers, mask, *form, self.is_update
            )
        self._started |= active
        return Pending(self.params, active, [update])

    def _load(self, fresh: Tree, states: States) -> None:
        saved, device = self._saved(states), self.params[0].device

        def fill(path: tuple, leaf: torch.Tensor) -> torch.Tensor:
            if len(saved) == 1:
                return storage.stored(saved[0], storage.name_of(path), leaf)
            pairs = zip(saved, leaf, strict=True)
            return torch.stack(
                [storage.stored(s, storage.name_of(path), x) for s, x in pairs]
            )

        placed = jax.device_put(fresh, tensors.device_of(device))
        self._take(
            storage.refilled(placed, device, fill) if any(saved) else placed,
            states,
            saved,
        )

    def _owned(self) -> Iterator[tuple[torch.Tensor, str, torch.Tensor]]:
        for path, view in storage.as_tensors(self.state):
            members = view if len(self.params) > 1 else [view]
            for i in np.flatnonzero(self._started):
                yield self.params[i], storage.name_of(path), members[i]


def stacks(
    params: Sequence[torch.Tensor],
    layouts: Sequence[Layout],
    prefix: str = "",
    kind: type[Stack] = Stack,
) -> list[Block]:
    """Blocks for a rule that takes each tensor alone."""
    kinds = (
        (p.shape, p.dtype, p.device, x) for p, x in zip(params, layouts, strict=True)
    )
    return [
        kind([params[i] for i in members], [layouts[group[0]]], prefix)
        for group in group_indices(kinds)
        for members in itertools.batched(
            group,
            max(_MOST_STACKED // max(params[group[0]].numel(), 1), 1),
            strict=False,
        )
    ]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _init_each(
    params: Any, numbers: Any, rule: Rule, layout: Layout, many: bool
) -> Tree:
    def init(param: jax.Array) -> Tree:
        return rule.build(numbers, **dict(layout.options)).init(layout.there(param))

    return jax.vmap(init)(params) if many else init(params)


@functools.partial(jax.jit, static_argnums=(5, 6, 7, 8), donate_argnums=0)
def _step_each(
    state: Tree,
    grads: Any,
    params: Any,
    numbers: Any,
    active: Any,
    rule: Rule,
    layout: Layout,
    many: bool,
    is_update: bool,
) -> tuple[jax.Array, Tree]:
    tx = rule.build(numbers, **dict(layout.options))

    def step(state: Tree, grad: jax.Array, param: jax.Array, active: Any) -> tuple:
        update, new = tx.update(layout.there(grad), state, layout.there(param))
        if active is not None:
            update, new = optax.tree.where(
                active, (update, new), (jnp.zeros_like(update), state)
            )
        return layout.back(update) if is_update else update, new

    return (jax.vmap(step) if many else step)(state, grads, params, active)

"""A whole param group under one Optax state, for rules that may relate its tensors."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from curvopt.core.dtypes import cast_like, widen
from curvopt.core.trees import Tree
from curvopt.torch import storage, tensors
from curvopt.torch.blocks import Block, Layout, Pending
from curvopt.torch.rules import Rule
from curvopt.torch.storage import States

_SHARED = "shared."
# With a param's position, its key in the tree that Optax sees.
_KEY = "tensor "


class Joint(Block):
    """What belongs to no one param, such as a count, is stored with the first."""

    def step(self, rule: Rule, numbers: Any, states: States) -> Pending | None:
        grads, active = self._gradients()
        if not active.any():
            return None
        if len(devices := {param.device for param in self.params}) > 1:
            raise ValueError(
                f"A param group spans {sorted(map(str, devices))}, and has one state. "
                "Give each device a group of its own."
            )
        arrays = [list(map(tensors.to_jax, each)) for each in (grads, self.params)]
        with tensors.settings_for(self.params):
            if self.state is None:
                self._load(_init(arrays[1], numbers, rule, self._layouts), states)
            mask = None if active.all() else active
            updates, self.state = _step(
                self.state, *arrays, numbers, mask, rule, self._layouts
            )
        self._started |= active
        return Pending(self.params, active, updates)

    def _load(self, fresh: Tree, states: States) -> None:
        saved, device = self._saved(states), self.params[0].device
        shared = {
            k: v for each in saved for k, v in each.items() if k.startswith(_SHARED)
        }

        def fill(path: tuple, leaf: torch.Tensor) -> torch.Tensor:
            place, name = _owner(path)
            return storage.stored(shared if place is None else saved[place], name, leaf)

        placed = jax.device_put(fresh, tensors.device_of(device))
        self._take(storage.refilled(placed, device, fill), states, saved)

    def _owned(self) -> Iterator[tuple[torch.Tensor, str, torch.Tensor]]:
        first = np.argmax(self._started)
        for path, view in storage.as_tensors(self.state):
            place, name = _owner(path)
            if place is None or self._started[place]:
                yield self.params[first if place is None else place], name, view


def _owner(path: tuple) -> tuple[int | None, str]:
    """The position of the param that a leaf of the state is for, and its name."""
    places = [key for key in path if str(getattr(key, "key", "")).startswith(_KEY)]
    name = storage.name_of(tuple(key for key in path if key not in places))
    if not places:
        return None, _SHARED + name
    return int(places[0].key.removeprefix(_KEY)), name


def _tree(arrays: list, layouts: tuple[Layout, ...]) -> Tree:
    """In float32 or wider, since Optax keeps its state in the params' dtype."""
    pairs = enumerate(zip(arrays, layouts, strict=True))
    return widen({f"{_KEY}{i:06}": layout.there(x) for i, (x, layout) in pairs})


@functools.partial(jax.jit, static_argnums=(2, 3))
def _init(params: list, numbers: Any, rule: Rule, layouts: tuple[Layout, ...]) -> Tree:
    return rule.build(numbers).init(_tree(params, layouts))


@functools.partial(jax.jit, static_argnums=(5, 6), donate_argnums=0)
def _step(
    state: Tree,
    grads: list,
    params: list,
    numbers: Any,
    active: Any,
    rule: Rule,
    layouts: tuple[Layout, ...],
) -> tuple[list[jax.Array], Tree]:
    def kept(path: tuple, new: jax.Array, old: jax.Array) -> jax.Array:
        place, _ = _owner(path)
        return new if place is None else jnp.where(active[place], new, old)

    if active is not None:
        grads = [jnp.where(on, g, 0) for on, g in zip(active, grads, strict=True)]
    updates, new = rule.build(numbers).update(
        _tree(grads, layouts), state, _tree(params, layouts)
    )
    new = new if active is None else jax.tree.map_with_path(kept, new, state)
    each = [x.back(u) for x, u in zip(layouts, jax.tree.leaves(updates), strict=True)]
    return cast_like(each, params), new

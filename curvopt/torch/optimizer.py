"""The bridge: any Optax builder, stepping PyTorch's params."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import optax
import torch
from torch.optim.optimizer import ParamsT

from curvopt.torch import layouts, rules, tensors
from curvopt.torch.base import Bridged
from curvopt.torch.blocks import Block, Layout, Pending
from curvopt.torch.joint import Joint

Group = dict[str, Any]
# Updates are added, and so freed, once this many bytes of them are under way.
_MOST_PENDING = 2**25


class Optimizer(Bridged):
    """Any Optax optimizer, as a `torch.optim.Optimizer`.

    Each param group has one Optax state, over a dict of its tensors in Flax's layout.

    Args:
      params: As for any PyTorch optimizer.
      builder: Such as `optax.adamw`. Its transformation must need no keywords in
        `update`.
      options: The builder's. `lr` stands for `learning_rate`, and `betas` for `b1` and
        `b2`. Those, `momentum` and `weight_decay` change with no new compilation.

    Examples:
      >>> import curvopt.torch, optax, torch
      >>> x = torch.ones(2, requires_grad=True)
      >>> optimizer = curvopt.torch.Optimizer([x], optax.sgd, lr=0.25)
      >>> x.sum().backward()
      >>> optimizer.step()
      >>> x.tolist()
      [0.75, 0.75]
    """

    # Whether the rule tells a weight's inputs from its outputs.
    _oriented = True

    def __init__(
        self,
        params: ParamsT,
        builder: Callable[..., optax.GradientTransformation],
        **options: Any,
    ) -> None:
        if not callable(builder):
            raise TypeError(
                "`builder` must be a function such as optax.adamw, not yet called."
            )
        accepted = set(inspect.signature(builder).parameters)
        if "betas" in options and "betas" in accepted:
            builder = functools.partial(builder, betas=options.pop("betas"))
        elif np.ndim(options.get("betas", 0)) == 1:
            options["betas"] = tuple(map(float, options["betas"]))
        self._accepted = accepted - {"params", "betas", "learning_rate"}
        # A `state_dict` holds only plain values, so the builder keeps the others.
        bound = {k: options.pop(k) for k in list(options) if not _is_plain(options[k])}
        if "lr" in bound:
            bound["learning_rate"] = bound.pop("lr")
        self._builder = functools.partial(builder, **bound) if bound else builder
        self._inputs_first: dict[torch.Tensor, bool] = {}
        super().__init__(params, _in_torch_spellings(self._builder, options))

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps each param that has a gradient. It returns what `closure` does."""
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = set(map(id, self.param_groups))
        self._release(lambda key: key[0] not in groups)
        with torch.no_grad():
            pending: list[Pending] = []
            under_way = 0
            for started in self._started_steps():
                pending.append(started)
                under_way += sum(update.nbytes for update in started.updates)
                if under_way >= _MOST_PENDING:
                    _add(pending)
                    under_way = 0
            _add(pending)
        return loss

    def _started_steps(self) -> Iterator[Pending]:
        for group in self.param_groups:
            rule, numbers = rules.rule_and_numbers(self._builder, self._options(group))
            yield from self._stepped(self._blocks(group), rule, np.array(numbers))

    def _stepped(
        self, blocks: Iterable[Block], rule: rules.Rule, numbers: Any
    ) -> Iterator[Pending]:
        return filter(
            None, (block.step(rule, numbers, self._states) for block in blocks)
        )

    def _blocks(self, group: Group) -> list[Block]:
        """Made again whenever the params that train, or their types, have changed."""
        listed = dict.fromkeys(group["params"])
        params = list(filter(_trains, listed))
        key = id(group), *((id(p), p.shape, p.dtype, p.device) for p in params)
        if key not in self._held:
            self._release(lambda old: old[0] == id(group))
            for param in params:
                tensors.check(param)
            # One that has since been frozen may store what its whole group shares.
            params = [p for p in listed if _trains(p) or self._states.get(p)]
            self._held[key] = self._grouped(params, self._layouts(params, group))
        return self._held[key]

    def _grouped(
        self, params: list[torch.Tensor], layouts: list[Layout]
    ) -> list[Block]:
        return [Joint(params, layouts)]

    def _layouts(self, params: list[torch.Tensor], group: Group) -> list[Layout]:
        if not self._oriented:
            return [Layout(tuple(range(param.ndim))) for param in params]
        known, stacked = self._inputs_first, group.get("stacked") or 0
        if new := [param for param in params if param not in known]:
            known.update(zip(new, layouts.inputs_first(new), strict=True))
        said = group.get("inputs_first")
        return [
            Layout(
                layouts.flax_axes(p.ndim, known[p] if said is None else said, stacked)
            )
            for p in params
        ]

    def _options(self, group: Group) -> dict[str, Any]:
        """With those of the builder's that only this group sets."""
        own = {name: group[name] for name in sorted(self._accepted & group.keys())}
        return super()._options(group) | own

    def _check(self, options: dict[str, Any]) -> None:
        if options.get("lr", 0) < 0:
            raise ValueError(f"`lr` must not be negative; got {options['lr']}.")
        self._builder(**rules.keywords(options))

    def __getstate__(self) -> dict[str, Any]:
        own = "_builder", "_accepted", "_inputs_first"
        return super().__getstate__() | {name: getattr(self, name) for name in own}


def _trains(param: torch.Tensor) -> bool:
    return param.requires_grad or param.grad is not None


def _add(pending: list[Pending]) -> None:
    """Applies the updates, and empties the list."""
    for started in pending:
        tensors.add(*map(list, zip(*started.pairs(), strict=True)))
    tensors.finish_reading(started.params[0].device for started in pending)
    for started in pending:
        for update in started.updates:
            update.delete()  # JAX would keep the last ones until its next call.
    pending.clear()


def _is_plain(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(isinstance(x, (int, float)) for x in value)
    return value is None or isinstance(
        value, (int, float, str, np.number, torch.Tensor)
    )


def _in_torch_spellings(builder: Callable, options: dict[str, Any]) -> dict[str, Any]:
    """With the builder's defaults for what schedulers look for."""
    parameters = inspect.signature(builder).parameters
    defaults = {
        name: parameters[name].default
        for name in ("learning_rate", "momentum", "b1", "b2")
        if name in parameters and isinstance(parameters[name].default, (int, float))
    }
    merged = defaults | rules.keywords(options)
    if "learning_rate" in merged:
        merged["lr"] = merged.pop("learning_rate")
    if "b1" in merged and "b2" in merged:
        merged["betas"] = merged.pop("b1"), merged.pop("b2")
    plain = {k: v.item() if isinstance(v, np.number) else v for k, v in merged.items()}
    return {k: tuple(v) if isinstance(v, list) else v for k, v in plain.items()}

"""What makes a class a `torch.optim.Optimizer` whose state JAX holds between steps."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from curvopt.torch.storage import States


@dataclasses.dataclass
class _Uncast:
    """Hides a param's state from PyTorch, which would cast it to the param's dtype."""

    tensors: dict[str, Any]


class Bridged(torch.optim.Optimizer):
    """Reading `state` hands it back to PyTorch, and the next step takes it again.

    So whatever saves, moves, edits or clears an optimizer's state works as usual.
    """

    def __init__(self, params: ParamsT, options: dict[str, Any]) -> None:
        self._option_names = tuple(options)
        self._reset()
        super().__init__(params, options)

    def _reset(self) -> None:
        # Wrappers such as Lightning's forward reads but not writes, so these are only
        # ever changed in place.
        self._states: States = defaultdict(dict)
        self._held: dict[Any, list] = {}

    @property
    def state(self) -> States:
        """Each param's tensors, by name."""
        self._release()
        return self._states

    @state.setter
    def state(self, states: States) -> None:
        states = states.copy()
        self._held.clear()
        self._states.clear()
        for param, saved in states.items():
            self._states[param] = dict(getattr(saved, "tensors", saved))

    def _release(self, which: Callable[[Any], bool] = lambda key: True) -> None:
        for key in list(filter(which, self._held)):
            for block in self._held.pop(key):
                block.release(self._states)

    def _options(self, group: dict[str, Any]) -> dict[str, Any]:
        """Without what schedulers and trainers have added to a group."""
        return {name: group[name] for name in self._option_names}

    def _check(self, options: dict[str, Any]) -> None:
        """Refuses bad values."""

    def _all_params(self) -> Iterator[torch.Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As PyTorch's. A bad option is refused before anything changes."""
        if isinstance(param_group, dict):
            self._check(self._options(self.defaults | param_group))
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As PyTorch's, but each tensor keeps its dtype."""

        def protect(_: Any, loaded: dict[str, Any]) -> dict[str, Any]:
            for group in loaded["param_groups"]:
                if missing := [
                    name for name in self._option_names if name not in group
                ]:
                    raise ValueError(
                        f"The state_dict has no {missing[0]!r}, so it is not from "
                        f"{type(self).__name__}. Start with a fresh optimizer."
                    )
            return loaded | {
                "state": {k: _Uncast(v) for k, v in loaded["state"].items()}
            }

        with self.register_load_state_dict_pre_hook(protect):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_option_names": self._option_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not hasattr(self, "_held"):
            self._reset()
        self.state = state["state"]
        super().__setstate__({k: v for k, v in state.items() if k != "state"})

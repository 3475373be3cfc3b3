"""`quasi_newton` in a closure loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from curvopt.core import checks
from curvopt.core.trees import Tree, group_indices
from curvopt.diagnostics import diagnostics
from curvopt.optimizers.quasi_newton.builder import Model, quasi_newton
from curvopt.torch import storage, tensors
from curvopt.torch.base import Bridged
from curvopt.torch.storage import States

# A loss within this many roundings of the stored one is taken for the same function's.
_ROUNDINGS = 16


class QuasiNewton(Bridged):
    """`curvopt.quasi_newton`, in place of `torch.optim.LBFGS`.

    Each `step(closure)` leaves the best point so far in the params, and returns the
    loss at its start. The closure must be deterministic within a step.

    Args:
      params: On one device. All groups share one model, and the first one's options.
      lr: It has no effect, since the line search sizes each step.
      max_iter: A step makes up to 1.25 times as many evaluations, as LBFGS's does.
      max_eval: That limit itself, if given. It is at least 2.
      tolerance_grad: The gradient's norm at which it stops. By default, rounding.
      tolerance_change: It has no effect.
      history_size: `memory` of `quasi_newton`.
      line_search_fn: It has no effect, since there is always a line search.
      model: As for `quasi_newton`.

    Examples:
      >>> import curvopt.torch, torch
      >>> x = torch.zeros(2, requires_grad=True)
      >>> optimizer = curvopt.torch.QuasiNewton([x])
      >>> def closure():
      ...     optimizer.zero_grad()
      ...     loss = (x - 3).square().sum()
      ...     loss.backward()
      ...     return loss
      >>> _ = optimizer.step(closure)
      >>> x.round().tolist()
      [3.0, 3.0]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 0.0,
        tolerance_change: float = 0.0,
        history_size: int | None = None,
        line_search_fn: str | None = None,
        *,
        model: Model = "auto",
    ) -> None:
        checks.check_count("max_iter", max_iter, least=1, hint="")
        budget = max(max_iter * 5 // 4, 2) if max_eval is None else max_eval
        options = {"lr": lr, "max_eval": budget, "tolerance_grad": tolerance_grad}
        super().__init__(
            params, options | {"history_size": history_size, "model": model}
        )

    def _check(self, options: dict[str, Any]) -> None:
        checks.check_count("max_eval", options["max_eval"], least=2, hint="")
        checks.check_non_negative(tolerance_grad=options["tolerance_grad"])
        quasi_newton(model=options["model"], memory=options["history_size"])

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Makes up to `max_eval` evaluations."""
        if closure is None:
            raise TypeError(
                "QuasiNewton needs `step(closure)`, with a closure that clears the "
                "gradients, calls `backward`, and returns the loss."
            )
        options, search = self.param_groups[0], self._search()
        with torch.enable_grad():
            first = closure()
        if first is None:
            raise TypeError("The closure must return the loss.")
        with torch.no_grad():
            going = search.resume(options, first, self._states)
            try:
                for _ in range(options["max_eval"] - 1):
                    if not going:
                        break
                    search.load("trial_params")
                    with torch.enable_grad():
                        loss = closure()
                    going = search.update(loss)
            finally:
                search.load("best_params")
        return first

    def _search(self) -> "_Search":
        """A new one, if the params that train have changed."""
        everything = list(dict.fromkeys(self._all_params()))
        members = [i for i, param in enumerate(everything) if param.requires_grad]
        key = tuple((i, (p := everything[i]).shape, p.dtype, p.device) for i in members)
        if key not in self._held:
            self._release()
            self._held[key] = [_Search(everything, members)]
        return self._held[key][0]


class _Search:
    """The params as a flat vector for each dtype. The first one stores the state."""

    def __init__(self, everything: list[torch.Tensor], members: list[int]) -> None:
        self._owner, self._members = everything[0], torch.tensor(members)
        self._params = params = [everything[i] for i in members]
        for param in params:
            tensors.check(param)
        if len({param.device for param in params}) != 1:
            raise ValueError("QuasiNewton needs params that train, all on one device.")
        groups = group_indices(param.dtype for param in params)
        self._groups = [[params[i] for i in group] for group in groups]
        self._state: Tree = None

    def resume(self, options: dict[str, Any], loss: Any, states: States) -> bool:
        """Takes the evaluation at a step's start, and says whether to go on."""
        self._settings = options["model"], options["history_size"]
        self._tolerance, self._bounds = float(options["tolerance_grad"]), None
        if any(param.grad is None for param in self._params):
            self._bounds = self._pinning(-torch.inf), self._pinning(torch.inf)
        with tensors.settings_for(self._params):
            if self._state is None:
                self._state = self._restored(states)
            same, stopped = _unchanged(
                self._state, self._flat(lambda p: p), _number(loss)
            )
        # Then the trial that the last step had planned still stands.
        if same and not stopped and self._bounds is None:
            return True
        return self.update(loss, changed=not same)

    def update(self, loss: Any, changed: bool = False) -> bool:
        """Judges an evaluation at the params, and says whether to go on."""
        grads = self._flat(
            lambda p: torch.zeros_like(p) if p.grad is None else tensors.dense(p.grad)
        )
        call = _number(loss), changed, self._tolerance, self._bounds
        with tensors.settings_for(self._params):
            self._state, stopped = _update(
                self._state, grads, self._flat(lambda p: p), call, self._settings
            )
        return not stopped

    def load(self, field: str) -> None:
        """Writes one of the state's points into the params."""
        for group, flat in zip(self._groups, getattr(self._state, field), strict=True):
            pieces = tensors.to_torch(flat).split([param.numel() for param in group])
            views = [
                x.view(param.shape) for x, param in zip(pieces, group, strict=True)
            ]
            torch._foreach_copy_(group, views)
            tensors.finish_reading([group[0].device])

    def release(self, states: States) -> None:
        """Hands the state to PyTorch."""
        if self._state is not None:
            views = storage.as_tensors(self._state)
            named = {storage.name_of(path): view.clone() for path, view in views}
            states[self._owner] = named | {"members": self._members}
            tensors.finish_reading([self._params[0].device])

    def _restored(self, states: States) -> Tree:
        saved, device = states.get(self._owner, {}), self._params[0].device
        if saved and not torch.equal(saved["members"].cpu(), self._members):
            saved = {}
        model, memory = self._settings
        fresh = quasi_newton(model=model, memory=memory).init(self._flat(lambda p: p))
        state = storage.refilled(
            jax.device_put(fresh, tensors.device_of(device)),
            device,
            lambda path, leaf: storage.stored(saved, storage.name_of(path), leaf),
        )
        states.pop(self._owner, None)
        return state

    def _flat(self, part: Callable[[torch.Tensor], torch.Tensor]) -> list:
        flats = (
            torch.cat([part(p).reshape(-1) for p in group]) for group in self._groups
        )
        return list(map(tensors.to_jax, flats))

    def _pinning(self, side: float) -> list:
        """Bounds that hold the real params with no gradient where they are."""

        def bound(param: torch.Tensor) -> torch.Tensor:
            held = param.grad is None and not param.is_complex()
            return param if held else torch.full_like(param.real, side)

        return self._flat(bound)


def _number(loss: Any) -> np.floating:
    """In its own precision, which the line search allows for."""
    tensor = torch.as_tensor(
        loss, dtype=None if torch.is_tensor(loss) else torch.float64
    )
    return tensors.to_jax(tensor.detach().cpu().reshape(()))


@jax.jit
def _unchanged(
    state: Tree, params: list, loss: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Whether the params and the loss are as it left them, and if it had stopped."""
    search = state.step_search
    error = _ROUNDINGS * jnp.finfo(loss.dtype).eps * jnp.abs(loss)
    same = jnp.stack(list(map(jnp.array_equal, params, state.best_params))).all()
    same &= search.has_value & (jnp.abs(loss - search.best_value) <= error)
    return same, diagnostics(state)["quasi_newton/stopped"]


@functools.partial(jax.jit, static_argnums=4, donate_argnums=0)
def _update(
    state: Tree, grads: list, params: list, call: tuple, settings: tuple
) -> tuple[Tree, jax.Array]:
    (loss, changed, tolerance, bounds), (model, memory) = call, settings
    tx = quasi_newton(bounds=bounds, tolerance=tolerance, model=model, memory=memory)
    _, state = tx.update(grads, state, params, value=loss, objective_changed=changed)
    return state, diagnostics(state)["quasi_newton/stopped"]

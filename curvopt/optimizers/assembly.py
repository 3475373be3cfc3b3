"""Turns bare update rules and Optax's pieces into safe transformations."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import optax

from curvopt.history.buffers import full_like
from curvopt.history.precision import Tree, cast_like, widen
from curvopt.optimizers import checks


def transformation(
    init: Callable[[Tree], Any],
    update: Callable[[Tree, Any, Tree], tuple[Tree, Any]],
    *,
    params_needed_by: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Checks a rule's trees, runs it in the working dtypes and restores theirs.

    Args:
      init: Makes the state from the params, in their own dtypes.
      update: The rule. It is given widened gradients and params.
      params_needed_by: If set, `params` is required, and the error says by what.
    """

    def checked_init(params: Tree) -> Any:
        checks.check_inexact("params", params)
        # The jit puts scalars on the params' devices, where `update` leaves them.
        return jax.jit(init)(params)

    def checked_update(
        updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        del extra_args
        checks.check_inexact("grads", updates)
        if params is not None:
            params = _differentiated(params, updates)
            checks.check_same_tree(updates, params, "`params`")
        elif params_needed_by and jax.tree.leaves(updates):
            raise ValueError(
                f"`params` is needed by {params_needed_by}: "
                "call `update(grads, state, params)`."
            )
        result, new_state = update(widen(updates), state, widen(params))
        return cast_like(result, updates), cast_like(new_state, state)

    return optax.GradientTransformationExtraArgs(checked_init, checked_update)


def chain(
    *parts: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """`optax.chain`, but nothing is rounded to half precision between its parts."""
    return transformation(*optax.chain(*parts))


def as_schedule(rate: optax.ScalarOrSchedule) -> optax.Schedule:
    """Makes a constant a schedule, so that both have one state and one dtype rule."""
    return rate if callable(rate) else optax.constant_schedule(rate)


def trace(decay: Any, nesterov: bool) -> optax.GradientTransformation:
    """`optax.trace`, with its buffer in the working dtype and sharded like params."""
    return optax.GradientTransformation(
        lambda params: optax.TraceState(full_like(widen(params))),
        optax.trace(decay, nesterov).update,
    )


def add_decayed_weights(
    weight_decay: optax.ScalarOrSchedule, mask: Any
) -> optax.GradientTransformation:
    """`optax.add_decayed_weights`, but a decay of zero needs no `params`."""
    inner = optax.add_decayed_weights(weight_decay, mask)

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        if params is not None:
            return inner.update(updates, state, params)
        if callable(weight_decay) or checks.concrete("weight_decay", weight_decay) != 0:
            raise ValueError(
                "`params` is needed by weight decay: call `update(grads, state, "
                "params)`. Under optax.inject_hyperparams, a decay of zero needs no "
                "`params` if 'weight_decay' is in `static_args`."
            )
        return updates, state

    return optax.GradientTransformation(inner.init, update)


def _differentiated(params: Tree, grads: Tree) -> Tree:
    """Drops the parts of `params` that have no gradient, as in an Equinox model."""
    # Trees that do not match get a clearer error from the check that follows.
    with contextlib.suppress(ValueError, TypeError):
        return jax.tree.map(
            lambda grad, param: None if grad is None else param,
            grads,
            params,
            is_leaf=lambda node: node is None,
        )
    return params

"""Makes bare update rules and Optax's pieces into safe transformations."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from curvopt.core import checks
from curvopt.core.dtypes import cast_like, widen
from curvopt.core.sharding import full_like
from curvopt.core.trees import Tree


def checked(
    init: Callable[[Tree], Any],
    update: Callable[..., tuple[Tree, Any]],
    *,
    params_needed_by: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Checks the trees that a rule is given.

    Args:
      init: Makes the state from the params, in their own dtypes.
      update: The rule. It is given the caller's keywords too.
      params_needed_by: If set, `params` is required, and the error says by what.
    """

    def checked_init(params: Tree) -> Any:
        checks.check_inexact("params", params)
        # The jit puts scalars on the params' devices, where `update` leaves them.
        return jax.jit(init)(jax.tree.map(_as_array, params))

    def checked_update(
        updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        checks.check_inexact("grads", updates)
        if params is not None:
            params = _differentiated(params, updates)
            checks.check_same_tree(updates, params, "`params`")
        elif params_needed_by and jax.tree.leaves(updates):
            raise ValueError(
                f"`params` is needed by {params_needed_by}: "
                "call `update(grads, state, params)`."
            )
        return update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(checked_init, checked_update)


def transformation(
    init: Callable[[Tree], Any],
    update: Callable[[Tree, Any, Tree], tuple[Tree, Any]],
    *,
    params_needed_by: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`checked`, for a rule that computes in float32 or wider and takes no keywords."""

    def widened(updates: Tree, state: Any, params: Tree, **_: Any) -> tuple[Tree, Any]:
        result, new_state = update(widen(updates), state, widen(params))
        return cast_like(result, updates), cast_like(new_state, state)

    return checked(init, widened, params_needed_by=params_needed_by)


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
        lambda updates, state, params=None: _traced(updates, state, decay, nesterov),
    )


def add_decayed_weights(
    weight_decay: optax.ScalarOrSchedule,
    mask: Any,
    factor: optax.Schedule | None = None,
) -> optax.GradientTransformation:
    """`optax.add_decayed_weights`, but a decay of zero never looks at `params`.

    Args:
      weight_decay: A scalar or a schedule.
      mask: Which leaves decay.
      factor: A schedule that multiplies the decay.
    """
    decay = as_schedule(weight_decay)
    inner = optax.add_decayed_weights(
        (lambda count: factor(count) * decay(count)) if factor else weight_decay, mask
    )
    no_decay = (
        not callable(weight_decay)
        and checks.concrete("weight_decay", weight_decay) == 0
    )

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        if no_decay:
            # The count still runs, in case a resumed run turns the decay on.
            return updates, jax.tree.map(optax.safe_increment, state)
        if params is None:
            raise ValueError(
                "`params` is needed by weight decay: call `update(grads, state, "
                "params)`. Under optax.inject_hyperparams, a decay of zero needs no "
                "`params` if 'weight_decay' is in `static_args`."
            )
        return inner.update(updates, state, params)

    return optax.GradientTransformation(inner.init, update)


# In eager code the jit also keeps the updates and the trace in separate buffers.
@functools.partial(jax.jit, static_argnames="nesterov")
def _traced(updates: Tree, state: Any, decay: Any, nesterov: bool) -> tuple[Tree, Any]:
    return optax.trace(decay, nesterov).update(updates, state)


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
    return leaf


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

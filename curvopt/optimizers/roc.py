"""ROC: momentum SGD, scaled by the radius of curvature."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from curvopt.history import buffers, norms
from curvopt.history.precision import (
    Tree,
    map_coordinates,
    ratio,
    saturate,
    scalar_dtype,
)
from curvopt.optimizers import assembly, checks


class ScaleByRocState(NamedTuple):
    """State of `scale_by_roc`.

    Attributes:
      count: Steps taken.
      prev_params: The params that the last step was given.
      prev_grads: The gradients that the last step was given.
      radius: The last R, before clipping. It is 0 on the first step.
      step_scale: The last S.
      floor_fraction: The share of all steps on which S was `s_min`.
      ceiling_fraction: The share of all steps on which S was `s_max`.
    """

    count: jax.Array  # type: ignore[assignment]
    prev_params: optax.Params
    prev_grads: optax.Updates
    radius: jax.Array
    step_scale: jax.Array
    floor_fraction: jax.Array
    ceiling_fraction: jax.Array


def scale_by_roc(
    s_min: ArrayLike = 0.1,
    s_max: ArrayLike = 10.0,
    eps: ArrayLike = 1e-8,
    *,
    axis_name: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies gradients by the clipped radius of curvature.

    With Δ the change since the last call, and norms over the whole tree::

        R = ‖Δθ‖² / (‖Δg‖² + eps)
        S = clip(R, s_min, s_max)

    The result is S·g, with the gradient's sign. The first step uses `s_min`.
    See `roc` for the arguments.
    """
    checks.check_bounds(s_min, s_max)
    checks.check_non_negative(eps=eps)

    def update(grads: Tree, state: ScaleByRocState, params: Tree) -> Any:
        axes = norms.leaf_axes(axis_name, grads)
        return _update(grads, state, params, s_min, s_max, eps, axes)

    return assembly.transformation(_init, update, params_needed_by="ROC")


def roc(
    learning_rate: optax.ScalarOrSchedule = 0.01,
    momentum: ArrayLike = 0.9,
    s_min: ArrayLike = 0.1,
    s_max: ArrayLike = 10.0,
    eps: ArrayLike = 1e-8,
    *,
    nesterov: bool = False,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    axis_name: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """The radius-of-curvature optimizer.

    With S from `scale_by_roc`::

        v ← μ v + α S g
        θ ← θ − v − α λ θ

    Args:
      learning_rate: α, a scalar or a schedule. It sits inside the momentum.
      momentum: μ, in [0, 1).
      s_min: The least scale, and that of the first step.
      s_max: The greatest scale.
      eps: Added to ‖Δg‖². It may be zero, and then 0/0 gives `s_min`.
      nesterov: Whether to step by μ v + α S g in place of v.
      weight_decay: λ, a scalar or a schedule. It never enters v.
      mask: Which leaves decay: a tree prefix of booleans, or a function of the
        params that returns one. By default all do.
      axis_name: The mapped axes over which *params* are split, under `pmap` or
        `shard_map(check_vma=False)`: a name, a tuple of names, or a tree prefix
        of those with None for whole leaves. Data parallelism needs none.

    Returns:
      A transformation whose `update` needs `params`.

    Examples:
      >>> import curvopt, jax, jax.numpy as jnp, optax
      >>> tx = curvopt.roc()
      >>> params = jnp.array([1.0, -2.0])
      >>> state = tx.init(params)
      >>> for _ in range(200):
      ...     grads = jax.grad(lambda x: jnp.sum(x**2))(params)
      ...     updates, state = tx.update(grads, state, params)
      ...     params = optax.apply_updates(params, updates)
      >>> bool(jnp.all(jnp.abs(params) < 1e-3))
      True
    """
    checks.check_rates(learning_rate=learning_rate, weight_decay=weight_decay)
    checks.check_decays(momentum=momentum)
    checks.check_option("nesterov", nesterov, (False, True))
    rate, decay = map(assembly.as_schedule, (learning_rate, weight_decay))
    return assembly.chain(
        scale_by_roc(s_min, s_max, eps, axis_name=axis_name),
        optax.scale_by_learning_rate(rate),
        assembly.trace(momentum, nesterov),
        optax.add_decayed_weights(lambda count: -rate(count) * decay(count), mask),
    )


def _init(params: Tree) -> ScaleByRocState:
    return ScaleByRocState(
        jnp.zeros((), jnp.int32),
        buffers.full_like(params),
        buffers.full_like(params),
        *(jnp.zeros((), scalar_dtype(params)) for _ in range(4)),
    )


@functools.partial(jax.jit, static_argnames="axes")
def _update(
    grads: Tree,
    state: ScaleByRocState,
    params: Tree,
    s_min: jax.Array,
    s_max: jax.Array,
    eps: jax.Array,
    axes: norms.LeafAxes,
) -> tuple[Tree, ScaleByRocState]:
    checks.check_same_tree(grads, state.prev_grads, "the state")
    s_min, s_max, eps = optax.tree.cast((s_min, s_max, eps), state.radius.dtype)
    step = buffers.change(params, state.prev_params)
    turn = buffers.change(grads, state.prev_grads)
    moved, turned = norms.inner_products(
        (step, step), (turn, turn), stored=state.prev_grads
    )

    radius = ratio(norms.total(moved, axes), norms.total(turned, axes) + eps)
    radius = jnp.where(state.count > 0, radius, 0)
    # Unlike `clip`, this sends a NaN radius to the floor.
    scale = jnp.where(radius > s_min, jnp.minimum(radius, s_max), s_min)
    updates = map_coordinates(
        lambda g: saturate(scale.astype(g.dtype) * g, g, jnp.finfo(g.dtype).max), grads
    )

    count = optax.safe_increment(state.count)
    prev_params = buffers.overwrite(state.prev_params, params, after=moved)
    return buffers.once_recorded(updates, prev_params, after=moved), ScaleByRocState(
        count,
        prev_params,
        buffers.overwrite(state.prev_grads, grads, after=turned),
        radius,
        scale,
        state.floor_fraction + ((scale == s_min) - state.floor_fraction) / count,
        state.ceiling_fraction + ((scale == s_max) - state.ceiling_fraction) / count,
    )

"""ROC's public builders."""

from typing import Any, Literal, get_args

import optax
from jax.typing import ArrayLike

from curvopt.core import assembly, checks, norms
from curvopt.core.trees import Tree
from curvopt.optimizers.roc import by_element, by_norms

Granularity = Literal["global", "leaf", "element"]
History = Literal["exact", "sketch"]


def scale_by_roc(
    s_min: ArrayLike = 0.1,
    s_max: ArrayLike = 10.0,
    eps: ArrayLike = 1e-8,
    *,
    granularity: Granularity = "global",
    history: History = "exact",
    axis_name: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies gradients by the clipped radius of curvature.

    With Δ the change since the last call, and norms over the whole tree:

        R = ‖Δθ‖² / (‖Δg‖² + eps)
        S = clip(R, s_min, s_max)

    The result is S·g, with the gradient's sign. The first step uses `s_min`.
    See `roc` for the arguments.

    Examples:
      >>> import curvopt, jax.numpy as jnp
      >>> tx, x = curvopt.scale_by_roc(), jnp.array(4.0)
      >>> _, state = tx.update(2 * x, tx.init(x), x)  # a curvature of 2
      >>> print(tx.update(2 * (x - 1), state, x - 1)[0])  # S = 1/4, and g = 6
      1.5
    """
    checks.check_scale_limits(s_min, s_max)
    checks.check_non_negative(eps=eps)
    checks.check_option("granularity", granularity, get_args(Granularity))
    checks.check_option("history", history, get_args(History))
    element, sketched = granularity == "element", history == "sketch"
    if element and sketched:
        raise ValueError(
            'granularity="element" needs every coordinate, which history="sketch" '
            'does not keep. Use history="exact", or granularity="leaf".'
        )
    if element and axis_name is not None:
        raise ValueError(
            'granularity="element" sums nothing across devices: leave `axis_name` out.'
        )

    def update(grads: Tree, state: Any, params: Tree) -> Any:
        arguments = grads, state, params, (s_min, s_max, eps)
        if element:
            return by_element.update(*arguments)
        axes = norms.leaf_axes(axis_name, grads)
        return by_norms.update(
            *arguments, axes=axes, per_leaf=granularity == "leaf", sketched=sketched
        )

    def init(params: Tree) -> Any:
        if element:
            return by_element.init(params)
        return by_norms.init(params, sketched=sketched, axis_name=axis_name)

    return assembly.transformation(init, update, params_needed_by="ROC")


def roc(
    learning_rate: optax.ScalarOrSchedule = 0.01,
    momentum: ArrayLike = 0.9,
    s_min: ArrayLike = 0.1,
    s_max: ArrayLike = 10.0,
    eps: ArrayLike = 1e-8,
    *,
    granularity: Granularity = "global",
    history: History = "exact",
    nesterov: bool = False,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    axis_name: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """The radius-of-curvature optimizer.

    With S from `scale_by_roc`:

        v ← μ v + α S g
        θ ← θ − v − α λ θ

    Args:
      learning_rate: α, a scalar or a schedule. It sits inside the momentum.
      momentum: μ, in [0, 1).
      s_min: The least scale, and that of the first step.
      s_max: The greatest scale.
      eps: Added to ‖Δg‖². It may be zero, and then 0/0 gives `s_min`.
      granularity: "global" is the published method. "leaf" takes its R over each
        array. "element" takes, for each coordinate, the root of R with Δθ² and Δg²
        smoothed over about ten steps, which is the secant step 1/curvature. So its
        `s_min` and `s_max` limit 1/curvature, where the others' limit its square.
      history: "exact" keeps the previous params and gradients. "sketch" keeps about
        1/32 of each large leaf's size, and estimates the norms from that.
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
    return assembly.chain(
        scale_by_roc(
            s_min,
            s_max,
            eps,
            granularity=granularity,
            history=history,
            axis_name=axis_name,
        ),
        *with_momentum(learning_rate, momentum, nesterov, weight_decay, mask),
    )


def with_momentum(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike,
    nesterov: bool,
    weight_decay: optax.ScalarOrSchedule,
    mask: Any = None,
) -> list[optax.GradientTransformation]:
    """The parts of `roc` that follow S g."""
    rate = assembly.as_schedule(learning_rate)
    return [
        # From here on the updates are −α S g, so the trace holds −v.
        optax.scale_by_learning_rate(rate),
        assembly.trace(momentum, nesterov),
        assembly.add_decayed_weights(weight_decay, mask, factor=lambda t: -rate(t)),
    ]

"""AngularGrad: Adam, damped by the angle between consecutive gradients."""

import functools
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from curvopt.core import assembly, checks, in_place
from curvopt.core.arithmetic import largest, safe_sqrt, saturate, tanh_up_to_one
from curvopt.core.dtypes import cast_all, map_coordinates, widen
from curvopt.core.sharding import full_like
from curvopt.core.trees import Tree

Variant = Literal["cos", "tan"]

# φ at a right angle, the widest. From there, the first step's angle is always taken.
_INITIAL_PHI = {"cos": 0.5, "tan": 1.0}
# Gradients below this power of the largest float have a finite (1 + g_prev g)².
_ANGLE_CAP_POWER = 0.24


class ScaleByAngularGradState(NamedTuple):
    """State of `scale_by_angulargrad`.

    Attributes:
      count: Steps taken.
      mu: The moving average of the gradients, m.
      nu: The moving average of their squares, v.
      prev_grads: The gradients that the last step was given.
      angular_coefficient: φ at the least angle so far. φ is monotone in the
        angle, so this stands in for A_min.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: optax.Updates
    nu: optax.Updates
    prev_grads: optax.Updates
    angular_coefficient: optax.Updates


def scale_by_angulargrad(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    variant: Variant = "cos",
) -> optax.GradientTransformationExtraArgs:
    """Rescales gradients as AngularGrad does, keeping their sign.

    Element-wise, with t counting from 1:

        m ← b1 m + (1 − b1) g
        v ← b2 v + (1 − b2) g²
        tan A = |(g_prev − g) / (1 + g_prev g)|
        A_min ← min(A_min, A)
        φ = tanh(cos A_min)/2 + 1/2      or the same with tan A_min

    The result is √(1 − b2ᵗ)/(1 − b1ᵗ) · φ m / (√v + eps).
    See `angulargrad` for the arguments.

    Examples:
      >>> import curvopt, jax.numpy as jnp
      >>> tx, g = curvopt.scale_by_angulargrad(), jnp.array(1.0)
      >>> print(f"{tx.update(g, tx.init(g))[0]:.3f}")  # φ at an angle of 45°
      0.804
    """
    checks.check_decays(b1=b1, b2=b2)
    checks.check_non_negative(eps=eps)
    checks.check_option("variant", variant, get_args(Variant))

    def init(params: Tree) -> ScaleByAngularGradState:
        initial_phi = functools.partial(full_like, value=_INITIAL_PHI[variant])
        return ScaleByAngularGradState(
            count=jnp.zeros((), jnp.int32),
            mu=full_like(widen(params)),
            nu=full_like(widen(params)),
            prev_grads=full_like(params),
            angular_coefficient=map_coordinates(initial_phi, params),
        )

    def update(grads: Tree, state: ScaleByAngularGradState, params: Tree) -> Any:
        return _update(grads, state, (b1, b2, eps), variant)

    return assembly.transformation(init, update)


def angulargrad(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    variant: Variant = "cos",
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """The AngularGrad optimizer: θ ← θ − γ (`scale_by_angulargrad` + λ θ).

    Args:
      learning_rate: γ, a scalar or a schedule.
      b1: The decay of the gradients' average, in [0, 1).
      b2: The decay of their squares' average, in [0, 1).
      eps: Added to √v before bias correction, unlike `optax.adam`'s.
      variant: "cos" lengthens steps at small angles, and "tan" shortens them.
      weight_decay: λ, a scalar or a schedule, decoupled as in `optax.adamw`.
      mask: Which leaves decay: a tree prefix of booleans, or a function of the
        params that returns one. By default all do.

    Returns:
      A transformation whose `update` needs `params` only for weight decay.

    Examples:
      >>> import curvopt, jax.numpy as jnp
      >>> tx = curvopt.angulargrad(0.1, variant="tan")
      >>> updates, _ = tx.update(jnp.array(1.0), tx.init(jnp.array(0.0)))
      >>> print(f"{updates:.4f}")  # −0.1 (tanh(1)/2 + 1/2)
      -0.0881

    References:
      Roy, Paoletti, Haut, Dubey, Kar, Plaza and Chaudhuri, 2021,
      https://arxiv.org/abs/2105.10190
    """
    checks.check_rates(learning_rate=learning_rate, weight_decay=weight_decay)
    return assembly.chain(
        scale_by_angulargrad(b1, b2, eps, variant=variant),
        assembly.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(assembly.as_schedule(learning_rate)),
    )


def _rule(
    g: jax.Array,
    g_prev: jax.Array,
    m: jax.Array,
    v: jax.Array,
    phi: jax.Array,
    *,
    scalars: tuple,
    variant: Variant,
) -> tuple[jax.Array, ...]:
    """The paper's step for each coordinate: the update, and the next m, v and φ."""
    b1, b2, eps, t = cast_all(scalars, g.dtype)
    # The caps keep v finite. They change no update, since m/√v has no scale.
    m = b1 * m + (1 - b1) * saturate(g, largest(g) ** 0.5 / 2, source=g)
    v = b2 * v + (1 - b2) * jnp.minimum(g**2, largest(g) / 4)
    opposite, adjacent = _sides_of_angle(g_prev, g)
    # The least angle so far has the least tangent, and the greatest cosine.
    if variant == "tan":
        tan = opposite / jnp.maximum(adjacent, jnp.finfo(g.dtype).eps)
        phi = jnp.minimum(phi, jnp.tanh(tan) / 2 + 0.5)
    else:
        cos = adjacent * jax.lax.rsqrt(opposite**2 + adjacent**2)
        phi = jnp.maximum(phi, tanh_up_to_one(cos) / 2 + 0.5)
    bias_correction = jnp.sqrt(1 - b2**t) / (1 - b1**t)
    return bias_correction * phi * m / (safe_sqrt(v) + eps), m, v, phi


def _sides_of_angle(g_prev: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The two terms of tan A = |g_prev − g| / |1 + g_prev g|."""
    cap = largest(g) ** _ANGLE_CAP_POWER
    g_prev, g = jnp.clip(g_prev, -cap, cap), jnp.clip(g, -cap, cap)
    return jnp.abs(g_prev - g), jnp.abs(1 + g_prev * g)


@functools.partial(jax.jit, static_argnames="variant")
def _update(
    grads: Tree,
    state: ScaleByAngularGradState,
    hyperparameters: tuple,
    variant: Variant,
) -> tuple[Tree, ScaleByAngularGradState]:
    checks.check_same_tree(grads, state.prev_grads, "the state")
    count = optax.safe_increment(state.count)
    updates, mu, nu, phi = map_coordinates(
        functools.partial(_rule, scalars=(*hyperparameters, count), variant=variant),
        grads,
        state.prev_grads,
        state.mu,
        state.nu,
        state.angular_coefficient,
        results=4,
    )
    prev_grads = jax.tree.map(in_place.overwrite, state.prev_grads, grads, phi)
    return updates, ScaleByAngularGradState(count, mu, nu, prev_grads, phi)

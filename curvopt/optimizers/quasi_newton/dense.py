"""The dense model: a whole inverse Hessian, by self-scaled Broyden updates.

To write a large matrix costs several times as much as to read it. So updates wait in
the ring of the limited model, which is idle by then, and are added a ringful at a time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from curvopt.core import sharding
from curvopt.core.arithmetic import safe_sqrt
from curvopt.core.branching import when
from curvopt.core.vectors import Space, contract
from curvopt.optimizers.quasi_newton import limited
from curvopt.optimizers.quasi_newton.limited import LimitedModelState

# A matrix of up to this side takes each update at once.
_SMALL = 128


class _Waiting(NamedTuple):
    """The updates that wait: H = scale × matrix + Σ weight × vector vectorᵀ.

    The model's `pairs` counts them on from the ring's length. Its two rings hold their
    vectors, the first two rows of `inverse_triangle` their weights, and the first of
    `pair_curvatures` the scale. While none waits, those fields mean nothing.
    """

    scale: jax.Array
    weights: jax.Array
    vectors: tuple[jax.Array, jax.Array]

    @classmethod
    def of(cls, model: LimitedModelState) -> "_Waiting":
        count = model.pairs - len(model.pair_curvatures)
        used = jnp.arange(len(model.pair_curvatures)) < count
        return cls(
            jnp.where(count > 0, model.pair_curvatures[0], 1),
            jnp.where(used, model.inverse_triangle[:2], 0),
            (model.param_changes[0], model.grad_changes[0]),
        )


def is_warm(model: LimitedModelState) -> jax.Array:
    """Whether the limited model has filled its ring, and handed over."""
    return model.pairs >= len(model.pair_curvatures)


def from_pairs(model: LimitedModelState, space: Space) -> jax.Array:
    """The matrix that a limited-memory model stands for."""
    identity = jnp.eye(space.size, dtype=space.dtype)
    matrix = jax.vmap(lambda row: limited.times(model, space, [row])[0])(identity)
    return sharding.replicated(matrix / 2 + matrix.T / 2)


def times(matrix: jax.Array, model: LimitedModelState, vector: jax.Array) -> jax.Array:
    """The inverse Hessian times a vector."""
    product = contract(matrix, vector, 1)
    if len(matrix) <= _SMALL:
        return product
    waiting = _Waiting.of(model)
    product *= waiting.scale
    for weights, ring in zip(waiting.weights, waiting.vectors, strict=True):
        product += contract(weights * contract(ring, vector, 1), ring, 1)
    return product


class Update(NamedTuple):
    """H ← H / τ + Σ sign × vector vectorᵀ, over two vectors, so H stays symmetric."""

    tau: jax.Array
    signs: jax.Array
    vectors: tuple[jax.Array, jax.Array]


def broyden(
    pair: limited.Pair, hy: jax.Array, expected: jax.Array, wanted: jax.Array
) -> Update:
    """Al-Baali's update, in the form of Urbán, Stefanou and Pons (2025).

    Args:
      pair: What to learn.
      hy: H y.
      expected: sᵀH⁻¹s, the curvature that H predicted. If it is 0, for unknown, the
        update is BFGS.
      wanted: If false, the update changes nothing.
    """
    (s,), (y,), sy = optax.tree.where(wanted, tuple(pair), ([0], [0], 1))
    hy = jnp.where(wanted, hy, 0)
    yhy = jnp.where(wanted, jnp.sum(y * hy), 1)
    b = jnp.where(wanted & (expected > 0), expected, sy) / sy
    tau, phi = _scaling_and_family(b, yhy / sy, len(s))
    tau = jnp.where(wanted, tau, 1)
    # The three rank-one terms, as two squares.
    weight = 1 / sy + phi * (yhy / sy) / (sy * tau)
    shift = phi / (sy * tau) / weight
    rest = (phi - 1) / (yhy * tau) - shift * (shift * weight)
    u, v = safe_sqrt(jnp.abs(weight)) * (s - shift * hy), safe_sqrt(jnp.abs(rest)) * hy
    return Update(tau, jnp.sign(jnp.stack([weight, rest])), (u, v))


def learn(
    matrix: jax.Array,
    model: LimitedModelState,
    space: Space,
    update: Update,
    wanted: jax.Array,
    was_warm: jax.Array,
) -> tuple[jax.Array, LimitedModelState]:
    """Takes the update if it is wanted, and takes over from a ring that has filled."""
    if len(matrix) <= _SMALL:
        squares = (sign * v[:, None] * v for sign, v in zip(*update[1:], strict=True))
        matrix = sharding.replicated(matrix / update.tau + sum(squares))
    else:
        matrix, model = _deferred(matrix, model, update, wanted)
    handed_over = is_warm(model) & ~was_warm
    return when(handed_over, lambda: from_pairs(model, space), lambda: matrix), model


def _deferred(
    matrix: jax.Array, model: LimitedModelState, update: Update, wanted: jax.Array
) -> tuple[jax.Array, LimitedModelState]:
    memory, old = len(model.pair_curvatures), _Waiting.of(model)
    place = (model.pairs - memory) % memory
    rings = [
        ring.at[place].set(jnp.where(wanted, new, ring[place]))
        for ring, new in zip(old.vectors, update.vectors, strict=True)
    ]
    scale = old.scale / update.tau
    weights = (old.weights / update.tau).at[:, place].set(update.signs)

    def added() -> jax.Array:
        vectors = jnp.concatenate(rings)
        squares = contract(vectors.T * weights.ravel(), vectors, 1)
        return sharding.replicated(scale * matrix + squares)

    full = wanted & (place == memory - 1)
    triangle, curvatures = model.inverse_triangle, model.pair_curvatures
    return when(full, added, lambda: matrix), model._replace(
        pairs=jnp.where(full, memory, model.pairs + wanted),
        param_changes=rings[:1],
        grad_changes=rings[1:],
        pair_curvatures=jnp.where(wanted, curvatures.at[0].set(scale), curvatures),
        inverse_triangle=jnp.where(wanted, triangle.at[:2].set(weights), triangle),
    )


def _scaling_and_family(
    b: jax.Array, h: jax.Array, size: int
) -> tuple[jax.Array, jax.Array]:
    """τ, which divides H, and φ, which is 1 for BFGS and 0 for DFP."""
    a = jnp.maximum(b * h - 1, jnp.finfo(b.dtype).eps ** 0.5)
    # h (1 − √(a/(1 + a))), in a form that does not cancel when a is large.
    rho = jnp.minimum(1, h / (1 + a) / (1 + jnp.sqrt(a / (1 + a))))
    theta = jnp.maximum((rho - 1) / a, jnp.minimum(1 / rho, (1 - b) / b))
    sigma = jnp.maximum(1 + a * theta, rho)
    spread = sigma ** (1 / (1 - max(size, 2)))
    # The published rule never shrinks H, and in a winding valley it then overshoots
    # on every step. So H shrinks gently once it is over twice too large.
    size_ratio = jnp.where(b < 1, jnp.maximum(1, 0.5 / b) ** 0.25, 1 / b)
    tau = jnp.where(
        theta <= 0,
        jnp.minimum(size_ratio * spread, sigma),
        size_ratio * spread / jnp.maximum(1, theta * spread),
    )
    return tau, (1 - theta) / sigma

"""The update rule, on a stack of matrices of one shape."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.history.placement import replicated
from curvopt.history.precision import cast_all, root, saturate
from curvopt.optimizers.kronecker.layout import Side

# One array for the rows and one for the columns, each (matrices, blocks, width,
# width), or None for a side that is left diagonal.
Sides = Sequence[jax.Array | None]

_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)
# Eigenvalues that differ by less than this share of their mean count as tied.
_TIE = 1e-4


class Matrices(NamedTuple):
    """The state of a stack. The moments and the factors are held in the bases."""

    mu: jax.Array
    nu: jax.Array
    factors: Sides
    bases: Sides


def step(
    grads: jax.Array,
    state: Matrices,
    count: jax.Array,
    hyperparameters: tuple,
) -> tuple[jax.Array, Matrices]:
    """Nesterov Adam in the bases, and this gradient's share of the factors."""
    b1, b2, eps = cast_all(hyperparameters, grads.dtype)
    info, t = jnp.finfo(grads.dtype), count.astype(grads.dtype)
    # The cap keeps sums of squares finite. Adam's ratio has no scale.
    g = _rotated(saturate(grads, grads, float(info.max) ** 0.39), state.bases)
    mu = b1 * state.mu + (1 - b1) * g
    nu = b2 * state.nu + (1 - b2) * g**2
    ahead = b1 / (1 - b1 ** (t + 1)) * mu + (1 - b1) / (1 - b1**t) * g
    correction = 1 / (1 - b2**t)

    factors, floor = list(state.factors), eps
    for side, factor in enumerate(state.factors):
        if factor is not None:
            # As in KL-Shampoo, the other side's scales are divided out first.
            scales = jax.lax.stop_gradient(
                correction * nu.mean(1 + side, keepdims=True)
            )
            typical = scales.mean((1, 2), keepdims=True)
            white = jax.lax.stop_gradient(g) / root(scales + _TIE * typical)
            factors[side] = b2 * factor + (1 - b2) * _gram(white, side, factor.shape)
            # A rotation leaves rounding where the gradient is zero. It must not grow.
            floor = eps + 100 * info.eps * root(typical)

    direction = ahead / (root(correction * nu) + floor)
    updates = _rotated(direction, state.bases, back=True)
    return updates, Matrices(mu, nu, tuple(factors), state.bases)


def refreshed(state: Matrices, sides: tuple[Side, Side]) -> tuple[Matrices, jax.Array]:
    """Turns everything into the factors' eigenbases. Also counts the failures."""
    turns: list[jax.Array | None] = [None, None]
    factors, bases = list(state.factors), list(state.bases)
    failures = jnp.zeros((), jnp.int32)
    for i, (factor, basis) in enumerate(zip(state.factors, state.bases, strict=True)):
        if factor is None or basis is None:
            continue
        turn = _eigenvectors(replicated(jax.lax.stop_gradient(factor)), sides[i])
        sound = jnp.isfinite(turn).all((2, 3), keepdims=True)
        turns[i] = turn = jnp.where(
            sound, turn, jnp.eye(sides[i].width, dtype=turn.dtype)
        )
        failures += jnp.sum(~sound, dtype=jnp.int32)
        factors[i] = _product(turn.mT, _product(factor, turn))
        basis = _product(basis, turn)
        # One Newton–Schulz step stops rounding from building up over the turns.
        bases[i] = 1.5 * basis - 0.5 * _product(basis, _product(basis.mT, basis))
    # The variances of uncorrelated coordinates mix by the squares of the weights.
    squares = jax.tree.map(jnp.square, turns)
    mu, nu = _rotated(state.mu, turns), _rotated(state.nu, squares)
    return Matrices(mu, nu, tuple(factors), tuple(bases)), failures


def _eigenvectors(factor: jax.Array, side: Side) -> jax.Array:
    """As columns, from the largest eigenvalue down, with the padding left last."""
    mean = jnp.trace(factor, axis1=2, axis2=3)[..., None, None] / side.width
    # Ties go to the basis in use, which makes the result of low rank repeatable.
    place = jnp.arange(side.blocks * side.width).reshape(side.blocks, 1, side.width)
    nudge = jnp.where(
        place < side.length, _TIE * (1 - place % side.width / side.width), -1
    )
    nudge = (nudge * jnp.eye(side.width)).astype(factor.dtype)
    blocks = (factor / jnp.where(mean > 0, mean, 1) + nudge).reshape(
        -1, *nudge.shape[1:]
    )
    # On a CPU, a batch waits for threads that other devices' collectives may hold.
    vectors = jax.lax.platform_dependent(
        blocks,
        cpu=lambda x: jax.lax.map(lambda block: jnp.linalg.eigh(block)[1], x),
        default=lambda x: jnp.linalg.eigh(x)[1],
    )
    vectors = vectors.reshape(factor.shape)[..., ::-1]
    # Signs are made repeatable too, by giving each vector a positive weighted sum.
    weights = jnp.sqrt(jnp.arange(1, side.width + 1, dtype=factor.dtype))[:, None]
    return jnp.where(
        jnp.sum(weights * vectors, 2, keepdims=True) < 0, -vectors, vectors
    )


def _rotated(stack: jax.Array, bases: Sides, back: bool = False) -> jax.Array:
    """Q_rowsᵀ X Q_columns for each matrix X, or the way back."""
    matrices, rows, columns = shape = stack.shape
    order = "ij" if back else "ji"
    if bases[0] is not None:
        blocks = stack.reshape(*bases[0].shape[:3], columns)
        stack = _einsum(f"mb{order},mbjc->mbic", bases[0], blocks).reshape(shape)
    if bases[1] is not None:
        blocks = stack.reshape(matrices, rows, *bases[1].shape[1:3])
        stack = _einsum(f"mrbj,mb{order}->mrbi", blocks, bases[1]).reshape(shape)
    return stack


def _gram(stack: jax.Array, side: int, shape: tuple[int, ...]) -> jax.Array:
    """The diagonal blocks of X Xᵀ for the rows, or of Xᵀ X for the columns."""
    matrices, rows, columns = stack.shape
    if side == 0:
        blocks = stack.reshape(*shape[:3], columns)
        return _einsum("mbic,mbjc->mbij", blocks, blocks)
    blocks = stack.reshape(matrices, rows, *shape[1:3])
    return _einsum("mrbi,mrbj->mbij", blocks, blocks)


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return _einsum("mbij,mbjk->mbik", left, right)

"""`kronecker` and `scale_by_kronecker`."""

from typing import Any

import optax
from jax.typing import ArrayLike

from curvopt.core import assembly, checks
from curvopt.core.trees import Tree
from curvopt.optimizers.kronecker import blocks, stacks
from curvopt.optimizers.kronecker.stacks import ScaleByKroneckerState
from curvopt.optimizers.matrices import matrix_shapes


def scale_by_kronecker(
    *,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    block_size: int = 128,
    refresh_every: int = 20,
    stacked: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Preconditions gradients as `kronecker` does, and does not negate them.

    For each matrix, with P and Q the bases of its rows and of its columns:

        G ← Pᵀ g Q
        m ← b1 m + (1 − b1) G
        v ← b2 v + (1 − b2) G²

    The result is P (m̂ / (√v̂ + eps)) Qᵀ, with the hats of Nesterov Adam. Two factors
    are updated in the last quarter of each `refresh_every` steps:

        L ← b2⁴ L + (1 − b2⁴) G diag(column means of v̂)⁻¹ Gᵀ
        R ← b2⁴ R + (1 − b2⁴) Gᵀ diag(row means of v̂)⁻¹ G

    Their eigenvectors U and W then rotate the bases, P ← P U and Q ← Q W, and with them
    m, v, L and R. See `kronecker` for the arguments.

    Examples:
      >>> import curvopt, jax.numpy as jnp, optax
      >>> tx = optax.chain(curvopt.scale_by_kronecker(b1=0.0), optax.scale(-0.5))
      >>> g = jnp.array([[10.0, -0.1], [2.0, 1.0]])
      >>> print(tx.update(g, tx.init(g))[0].round(1))  # the first step is Adam's
      [[-0.5  0.5]
       [-0.5 -0.5]]
    """
    checks.check_decays(b1=b1, b2=b2)
    checks.check_non_negative(eps=eps)
    checks.check_count("block_size", block_size, least=2)
    checks.check_count("refresh_every", refresh_every, least=1)

    def layouts(tree: Tree) -> tuple[blocks.Layout, ...]:
        return tuple(blocks.layout(s, block_size) for s in matrix_shapes(tree, stacked))

    def init(params: Tree) -> ScaleByKroneckerState:
        return stacks.init(params, layouts(params))

    def update(grads: Tree, state: ScaleByKroneckerState, params: Tree) -> Any:
        return stacks.update(grads, state, (b1, b2, eps), refresh_every, layouts(grads))

    return assembly.transformation(init, update)


def kronecker(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    block_size: int = 128,
    refresh_every: int = 20,
    stacked: Any = None,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """SOAP: Adam in the eigenbasis of each layer's curvature, for mini-batches.

    It differs from the published method in its Nesterov momentum, in factors that are
    whitened and see only some of the gradients, and in rotating v at each refresh.

    A leaf of two or more axes is one matrix, by the squarest cut of its axes, so
    declare scanned layers in `stacked`. Other leaves get Nesterov Adam.

    Args:
      learning_rate: A scalar or a schedule. Start from AdamW's.
      b1: The decay of the gradients' average, in [0, 1).
      b2: The decay of their squares' average, in [0, 1). It sets the factors' too.
      eps: Added to √v̂. A matrix adds 100 roundings of its typical gradient too.
      block_size: The widest factor. A longer axis is cut into blocks, and one of
        more than 8,192 has no factor. Wider ones cost more, and need fewer steps.
      refresh_every: The steps between eigendecompositions.
      stacked: How many leading axes hold separate layers, as under `nn.scan`: a
        number, a tree prefix of numbers, or a function of the params that returns
        one. By default none do.
      weight_decay: A scalar or a schedule, decoupled as in `optax.adamw`.
      mask: Which leaves decay: a tree prefix of booleans, or a function of the
        params that returns one. By default all do.

    Returns:
      A transformation whose `update` needs `params` only for weight decay.

    Examples:
      >>> import curvopt, jax.numpy as jnp
      >>> state = curvopt.kronecker(0.01).init({"kernel": jnp.ones((3, 3, 32, 64))})
      >>> state[0].row_bases["kernel"].shape  # 288 inputs, in 3 blocks
      (1, 3, 96, 96)

    References:
      Vyas et al., 2024, SOAP, https://arxiv.org/abs/2409.11321
    """
    checks.check_rates(learning_rate=learning_rate, weight_decay=weight_decay)
    return assembly.chain(
        scale_by_kronecker(
            b1=b1,
            b2=b2,
            eps=eps,
            block_size=block_size,
            refresh_every=refresh_every,
            stacked=stacked,
        ),
        assembly.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(assembly.as_schedule(learning_rate)),
    )

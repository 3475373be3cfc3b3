"""`low_rank` and `scale_by_low_rank`."""

from typing import Any

import optax
from jax.typing import ArrayLike

from curvopt.core import assembly, checks
from curvopt.core.trees import Tree
from curvopt.optimizers.low_rank import state as states
from curvopt.optimizers.low_rank.state import ScaleByLowRankState
from curvopt.optimizers.matrices import MatrixShape, matrix_shapes, transposed_where


def scale_by_low_rank(
    *,
    rank: int = 16,
    b1: ArrayLike = 0.93,
    b2: ArrayLike = 0.93,
    eps: ArrayLike = 1e-8,
    stacked: Any = None,
    transposed: Any = False,
) -> optax.GradientTransformationExtraArgs:
    """Preconditions gradients as `low_rank` does, and does not negate them.

    For each matrix, with N its momentum:

        W = L N R
        update = scale W / (√v + eps)

    L and R damp the `rank` directions of each side along which N varies most, to the
    level of the rest. v is a running mean of W², held as one factor for the rows and
    one for the columns. `scale` depends on the shape alone. See `low_rank` for the
    arguments.

    Examples:
      >>> import curvopt, jax.numpy as jnp
      >>> tx = curvopt.scale_by_low_rank()
      >>> g = jnp.array([[300.0, -300.0], [0.01, 0.01]])
      >>> updates, state = tx.update(g, tx.init(g))
      >>> print((updates / updates.max()).round(2))  # each row in its own units
      [[ 1. -1.]
       [ 1.  1.]]
    """
    checks.check_decays(b1=b1, b2=b2)
    checks.check_non_negative(eps=eps)
    checks.check_count("rank", rank, least=1)

    def shapes(tree: Tree) -> tuple[MatrixShape, ...]:
        return tuple(transposed_where(matrix_shapes(tree, stacked), tree, transposed))

    def init(params: Tree) -> ScaleByLowRankState:
        return states.init(params, shapes(params), int(rank))

    def update(grads: Tree, state: ScaleByLowRankState, params: Tree) -> Any:
        return states.update(grads, state, (b1, b2, eps), shapes(grads), int(rank))

    return assembly.transformation(init, update)


def low_rank(
    learning_rate: optax.ScalarOrSchedule,
    *,
    rank: int = 16,
    b1: ArrayLike = 0.93,
    b2: ArrayLike = 0.93,
    eps: ArrayLike = 1e-8,
    stacked: Any = None,
    transposed: Any = False,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Momentum, damped along each layer's steepest directions, in place of AdamW.

    It tracks a few directions on each side of a matrix, where SOAP keeps them all. Its
    state is about half of Adam's.

    A leaf of two or more axes is one matrix, by the squarest cut of its axes, so
    declare scanned layers in `stacked`. Other leaves get Adam, with the same momentum.

    Args:
      learning_rate: A scalar or a schedule. To train from scratch, warm up to 0.015
        and decay to zero, at any width.
      rank: The directions tracked on each side.
      b1: The decay of the gradients' average, in [0, 1).
      b2: The decay of the averages of squares, in [0, 1).
      eps: Added to √v.
      stacked: How many leading axes hold separate layers, as under `nn.scan`: a
        number, a tree prefix of numbers, or a function of the params that returns
        one. By default none do.
      transposed: Which leaves are (outputs, inputs), as in PyTorch and Equinox, and
        should train as their transposes would: a boolean, a tree prefix of them, or
        a function of the params that returns one.
      weight_decay: A scalar or a schedule, decoupled as in `optax.adamw`. To keep a
        recipe's decay at this higher rate, keep the product of the two.
      mask: Which leaves decay: a tree prefix of booleans, or a function of the
        params that returns one. By default all do.

    Returns:
      A transformation whose `update` needs `params` only for weight decay.

    Examples:
      >>> import curvopt, jax.numpy as jnp
      >>> state = curvopt.low_rank(0.015).init({"kernel": jnp.ones((3, 3, 32, 64))})
      >>> state[0].bases["kernel"].shape  # 288 inputs and 64 outputs
      (1, 352, 16)
    """
    checks.check_rates(learning_rate=learning_rate, weight_decay=weight_decay)
    return assembly.chain(
        scale_by_low_rank(
            rank=rank, b1=b1, b2=b2, eps=eps, stacked=stacked, transposed=transposed
        ),
        assembly.add_decayed_weights(weight_decay, mask),
        optax.scale_by_learning_rate(assembly.as_schedule(learning_rate)),
    )

"""The stored state of `gauss_newton`."""

import enum
from typing import NamedTuple

import jax
import optax


class Phase(enum.IntEnum):
    """What the last update did. These numbers are part of the stored format."""

    START = 0
    STEPPED = 1
    WAITED = 2  # It had no evaluations to spend.
    BACKED_OFF = 3  # From a Jacobian that is not finite.
    CONFIRMING = 4  # No step gained, but old scales may have held a param back.
    # All the rest have stopped.
    WITHIN_TOLERANCE = 5
    CONVERGED = 6
    STALLED = 7
    NON_FINITE_START = 8


class GaussNewtonState(NamedTuple):
    """State of `gauss_newton`.

    Attributes:
      count: Calls to `update`. Each takes one Jacobian.
      phase: A `Phase`.
      previous_params: The last ones at which the Jacobian was finite.
      scales: For each param, about the norm of its column of the Jacobian.
      damping: λ, in those scales.
      residual_norm: ‖r‖ after the last update. The loss is half its square.
      grad_norm: The projected gradient's norm before it.
      cosine: The largest between the residuals and a column, before it.
      hidden_gain: The share of the loss that the last step should have gained, if
        rounding hid that. Otherwise it is 2.
      evaluations: All trial points.
      rejections: All dampings whose step was tried and rejected.
    """

    count: jax.Array  # type: ignore[assignment]
    phase: jax.Array
    previous_params: optax.Params
    scales: optax.Params
    damping: jax.Array
    residual_norm: jax.Array
    grad_norm: jax.Array
    cosine: jax.Array
    hidden_gain: jax.Array
    evaluations: jax.Array
    rejections: jax.Array

"""What the search asks of the residuals' linear model, whatever its linear algebra."""

import abc
from typing import Any

import jax
import jax.numpy as jnp

from curvopt.core.trees import Tree
from curvopt.optimizers.gauss_newton.residuals import Residuals


class Model(abc.ABC):
    """r(x + δ) ≈ r + J δ, with r and J in units of ‖r‖.

    A model keeps vectors of residuals in a reduced form of its own, such as Qᵀr. The
    params' `mobility` M is diagonal: the inverse of their scales, or 0 for one that is
    held. A damped step is then δ = M t, for the t that minimises ‖r + J M t‖² + λ‖t‖².

    Attributes:
      norm: ‖r‖, in the user's units.
      columns: The norm of each column of J.
      gradient: Jᵀr.
      reduced: r, in the model's form.
      out_of_depth: Whether the loss falls along a valley too narrow for the dtype.
      least_damping: The λ below which rounding would decide the step.
      corrections: How many corrections of a step cost less than a new model.
      good: The share of the predicted gain at which a step needs none.
      evens_scales: Whether the params are so many that they are likely a network's.
    """

    norm: jax.Array
    columns: jax.Array
    gradient: jax.Array
    reduced: jax.Array
    out_of_depth: jax.Array | bool = False
    corrections, good, evens_scales = 8, 0.95, True

    def __init__(self, residuals: Residuals, pinned: jax.Array) -> None:
        self.residuals, self.x, self._pinned = residuals, residuals.x, pinned
        self.least_damping = float(jnp.finfo(self.x.dtype).eps)

    @property
    def unit(self) -> jax.Array:
        """‖r‖, or 1 at a perfect fit."""
        return jnp.where(self.norm > 0, self.norm, 1)

    def prepare(self, mobility: jax.Array) -> None:  # noqa: B027
        """Does what work it can for the mobility that most factors will have."""

    @abc.abstractmethod
    def factor(self, mobility: jax.Array, damping: jax.Array) -> Tree:
        """What `solve` needs."""

    @abc.abstractmethod
    def solve(self, factor: Tree, reduced: jax.Array) -> jax.Array:
        """The damped step δ that cancels these residuals, or NaN if it cannot tell."""

    @abc.abstractmethod
    def image(self, step: jax.Array) -> jax.Array:
        """J δ, in the model's form."""

    def gain(self, step: jax.Array) -> jax.Array:
        """The predicted fall in ‖r‖², which is now 1."""
        image = self.image(step)
        return -image @ (2 * self.reduced + image)

    def evaluate(self, x: jax.Array) -> tuple[jax.Array, Any]:
        """‖r(x)‖ in the user's units, and what `reduce` can reuse."""
        return self.residuals.norm(x), None

    @abc.abstractmethod
    def reduce(self, x: jax.Array, kept: Any) -> jax.Array:
        """r(x), in the model's form."""

    def _unpinned(self, jacobian: jax.Array) -> jax.Array:
        """A fixed param's derivative is of no use, and may be infinite."""
        return jnp.where(self._pinned, 0, jacobian)

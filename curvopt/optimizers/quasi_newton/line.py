"""The loss along a trial's step: is the trial lower, and where should the next be?"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.optimizers.quasi_newton.evaluation import Evaluation

# The share of the promised fall that a trial must deliver: Armijo's condition.
_DECREASE = 1e-4
_LARGEST_RATIO = 1e15


class StepPolicy(NamedTuple):
    """How boldly the search moves.

    Attributes:
      first: The share of the reach that a step takes while the model is empty.
      growth: The most by which one step may outgrow the last.
      steep: A step that keeps more than this share of its slope is extended.
    """

    first: float
    growth: float
    steep: float


WITH_VALUE = StepPolicy(first=1.0, growth=100.0, steep=0.999)
# Slopes alone cannot see a step across a ridge.
WITHOUT_VALUE = StepPolicy(first=0.01, growth=4.0, steep=0.9)


class Line(NamedTuple):
    """The loss in units where the best point has place 0, height 0 and slope −1.

    Attributes:
      readable: Whether the step went downhill, and the rest could be worked out.
      height: At the trial, whose place is 1.
      slope: There.
    """

    readable: jax.Array
    height: jax.Array
    slope: jax.Array

    @classmethod
    def through(cls, seen: Evaluation, rise: jax.Array, noise: jax.Array) -> "Line":
        """From the slopes, and a rise in the loss that may be off by `noise`."""
        downhill = seen.slope_before < 0
        fall = jnp.where(downhill, -seen.slope_before, 1)
        slope, least, most = (
            jnp.clip(x, -_LARGEST_RATIO * fall, _LARGEST_RATIO * fall) / fall
            for x in (seen.slope_after, rise - noise, rise + noise)
        )
        # Slopes give the height on a quadratic. Values correct it, as far as they can.
        height = jnp.clip((slope - 1) / 2, least, most)
        return cls(seen.finite & downhill & ~jnp.isnan(height), height, slope)

    @property
    def lower(self) -> jax.Array:
        """Whether the trial is low enough to accept."""
        return self.readable & (self.height <= -_DECREASE)

    @property
    def broken(self) -> jax.Array:
        """Whether the loss fell far more than the slopes at both ends can explain."""
        return self.height < 100 * jnp.minimum(self.slope, -1)

    def nearer(self, again: jax.Array) -> jax.Array:
        """After a rejection: the minimum of −t + c tᵏ through the trial, for k ≥ 2."""
        c = jnp.maximum(self.height + 1, 0.5)
        k = jnp.maximum((self.slope + 1) / c, 2)
        place = jnp.clip((c * k) ** (-1 / (k - 1)), 0.01, jnp.where(again, 0.2, 0.7))
        return jnp.where(self.readable, place, 0.1)

    def further(self, growth: float, reach: jax.Array) -> jax.Array:
        """After a short step: how many more such bring a quadratic's slope to zero."""
        convex = self.slope > -1
        needed = -self.slope / jnp.where(convex, 1 + self.slope, 1)
        return jnp.where(
            convex, jnp.clip(needed, 1, jnp.maximum(growth, reach)), growth
        )

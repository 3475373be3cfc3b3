"""Step length: backtracking along a line, and a trust region for new directions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from curvopt.optimizers.quasi_newton.evaluation import Evaluation

# The most by which the fall that one step promises may outgrow the last one's.
GROWTH = 100.0
# The same, straight after a rejection: to regain all at once would fail again.
REGROWTH = 10.0
# A step that keeps more than this share of its slope has shown no curvature.
_STEEP = 0.999
_LARGEST_RATIO = 1e15


class Line(NamedTuple):
    """The loss in units where the best point has place 0, height 0 and slope −1.

    Attributes:
      readable: Whether the step went downhill, and the rest could be worked out.
      fall: The unit of height: the fall that the slope at the best point promised.
      height: At the trial, whose place is 1.
      slope: There.
    """

    readable: jax.Array
    fall: jax.Array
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
        # Slopes give the height on a quadratic, as in Hager and Zhang's approximate
        # Wolfe conditions. Values correct it, as far as they can.
        height = jnp.clip((slope - 1) / 2, least, most)
        readable = seen.finite & downhill & ~jnp.isnan(height)
        fall = jnp.minimum(fall, jnp.finfo(fall.dtype).max)
        return cls(readable, jnp.where(downhill, fall, 0), height, slope)

    @property
    def steep(self) -> jax.Array:
        """Whether the step was too short to show curvature, or the loss is concave."""
        return self.slope < -_STEEP

    @property
    def broken(self) -> jax.Array:
        """Whether the loss fell far more than the slopes at both ends can explain."""
        return self.height < 100 * jnp.minimum(self.slope, -1)


def backtrack(line: Line, rejections: jax.Array, met_bound: jax.Array) -> jax.Array:
    """The share of a rejected step to try next: the minimum of −t + c tᵏ, for k ≥ 2.

    Each rejection in a row allows a deeper cut, since the step may be off by many
    orders of magnitude.
    """
    c = jnp.maximum(line.height + 1, 0.5)
    k = jnp.maximum((line.slope + 1) / c, 2)
    haste = 0.2 ** jnp.clip(rejections - 2, 0, 4).astype(c.dtype)
    most = jnp.where(rejections > 1, 0.2 * haste, 0.7)
    place = jnp.clip((c * k) ** (-1 / (k - 1)), 0.01 * haste, most)
    # A loss is often infinite just on its bound, as a logarithm is at zero.
    blind = jnp.where(met_bound & (rejections == 1), 0.9, 0.1 * haste)
    return jnp.where(line.readable, place, blind)


def trust_region(
    old: jax.Array, line: Line, lower: jax.Array, rejected: jax.Array, share: jax.Array
) -> jax.Array:
    """The most fall that a new direction may promise, after this evaluation.

    A fall, unlike a length, does not depend on the params' units.
    """
    grown = jnp.maximum(GROWTH * line.fall, old / 2)
    new = jnp.where(rejected & (line.fall > 0), share * line.fall, old)
    return jnp.minimum(jnp.where(lower, grown, new), jnp.finfo(old.dtype).max)


class Limits(NamedTuple):
    """The least and the most fall that a new step may promise, in the models' unit."""

    least: jax.Array
    most: jax.Array

    def length(self, fall: jax.Array) -> jax.Array:
        """The multiple of a step that promises this fall which lies within them."""
        kept = (fall >= self.least) & (fall <= self.most) | ~(fall > 0)
        wanted = jnp.where(fall > self.most, self.most, self.least)
        return jnp.where(kept, 1, wanted / jnp.where(kept, 1, fall))


def limits(
    line: Line,
    too_short: jax.Array,
    room: jax.Array,
    unit: jax.Array,
    rejections: jax.Array,
) -> Limits:
    """From the trust region. A step that was too short is followed by a longer one."""
    most = (
        jnp.minimum(room, jnp.finfo(room.dtype).max * jnp.minimum(unit, 1) / 2) / unit
    )
    least = jnp.minimum(
        jnp.where(rejections > 0, REGROWTH, GROWTH) * (line.fall / unit), most
    )
    return Limits(jnp.where(too_short, least, 0), most)

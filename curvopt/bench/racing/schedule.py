"""The one learning-rate schedule: a linear warm-up, then a linear decay to zero."""

import jax
import jax.numpy as jnp

_WARMUP = 0.05  # The share of a run.


def multiplier(count: jax.Array, steps: jax.Array) -> jax.Array:
    """The share of the peak rate after `count` steps, in a run of `steps`."""
    # Read at mid-step: a first rate of zero is 0/0 to optimizers such as Prodigy.
    progress = (count + 0.5) / steps
    return jnp.minimum(progress / _WARMUP, (1 - progress) / (1 - _WARMUP)).clip(0)


def code(rate: float, steps: int) -> str:
    """The same schedule in Optax's functions, to paste."""
    warmup = _WARMUP * steps
    peak_at = f"{warmup - 0.5:.12g}"
    up = f"optax.linear_schedule({rate / 2 / warmup:.7g}, {rate}, {peak_at})"
    down = f"optax.linear_schedule({rate}, 0, {steps - warmup:.12g})"
    return f"optax.join_schedules([{up}, {down}], [{peak_at}])"

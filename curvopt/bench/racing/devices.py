"""Arrays laid over all devices, for timing sharded calls."""

import contextlib
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def at_least_two() -> int:
    """The count of devices, after asking a CPU to act as two."""
    # It is too late, and needless, where the caller has set JAX's devices up.
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", 2)
    return jax.device_count()


def replicated(array: Any) -> jax.Array:
    """Whole, on each device."""
    return _placed(array, PartitionSpec())


def split(array: Any) -> jax.Array:
    """Along its last axis, if the devices divide that."""
    if array.shape[-1] % jax.device_count():
        return replicated(array)
    return _placed(array, PartitionSpec(*[None] * (array.ndim - 1), "devices"))


def _placed(array: Any, spec: PartitionSpec) -> jax.Array:
    return jax.device_put(array, NamedSharding(Mesh(jax.devices(), ("devices",)), spec))

"""Tensors as JAX arrays and back, over DLPack, with no copy and on their own device."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

_WIDE = torch.float64, torch.complex128


def check(param: torch.Tensor) -> None:
    """Refuses a parameter that the bridge cannot step."""
    sharded = "placements", "local_shards", "_is_flat_param", "_fsdp_flattened"
    if any(hasattr(param, name) for name in sharded):
        raise TypeError(
            "curvopt.torch cannot take sharded tensors (FSDP, DTensor), since its "
            "rules see each tensor whole. Use DistributedDataParallel."
        )
    if not (param.is_floating_point() or param.is_complex()) or param.is_sparse:
        raise TypeError(
            "Only dense, floating-point params can be optimized; got one of "
            f"{param.dtype} and {param.layout}."
        )
    device_of(param.device)


@functools.cache
def device_of(device: torch.device) -> jax.Device:
    """JAX's name for the same hardware."""
    way_out = "Move the model to the CPU"
    if device.type == "cpu":
        return jax.local_devices(backend="cpu")[0]
    if device.type == "cuda":
        way_out += ', or install the build of JAX for your GPU, such as "jax[cuda13]"'
        try:
            found = jax.local_devices(backend="gpu")
        except RuntimeError:
            found = []
        for candidate in found:
            if candidate.local_hardware_id == device.index:
                return candidate
    raise RuntimeError(f"JAX cannot reach the device {device}. {way_out}.")


@contextlib.contextmanager
def settings_for(params: Sequence[torch.Tensor]) -> Iterator[None]:
    """Their device, and 64-bit mode if they need it, for this thread and block only."""
    wide = any(param.dtype in _WIDE for param in params)
    with jax.enable_x64(wide), jax.default_device(device_of(params[0].device)):
        yield


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A sparse gradient is zero elsewhere."""
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def to_jax(tensor: torch.Tensor) -> Any:
    """A view that jit can take. On a GPU, JAX waits for the current stream."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if tensor.is_cuda:
        with torch.cuda.device(tensor.device):
            return jax.dlpack.from_dlpack(tensor)
    if tensor.dtype == torch.bfloat16:
        return np.from_dlpack(tensor.view(torch.int16)).view(jax.numpy.bfloat16)
    # jit takes NumPy's view many times sooner than JAX makes its own.
    return np.from_dlpack(tensor)


def to_torch(array: jax.Array) -> torch.Tensor:
    """A view. On a GPU, the current stream waits for JAX."""
    return torch.from_dlpack(array)


def add(params: list[torch.Tensor], updates: list[torch.Tensor]) -> None:
    """In place."""
    first = params[0]
    if len(params) > 1 or not first.is_cpu or first.element_size() < 4:
        torch._foreach_add_(params, updates)
        return
    # PyTorch's threads would spin on, and take the cores from JAX's next update.
    view = first.detach().numpy()
    view += updates[0].numpy()
    torch.autograd.graph.increment_version(first)


def finish_reading(devices: Iterable[torch.device]) -> None:
    """Call before views of JAX's arrays are dropped, since it reuses the memory."""
    for device in set(devices):
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()

import jax
import pytest
import torch


@pytest.fixture(autouse=True)
def device():
    """Tensors are made on the GPU if JAX has one."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with torch.device("cuda" if jax.default_backend() == "gpu" else "cpu") as device:
        yield device

"""Optax states as named tensors: the stored format of `state_dict`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import torch

from curvopt.core.trees import Tree, with_leaves
from curvopt.torch import tensors

# Each param's tensors, by name. It makes an empty entry for a param that has none.
States = defaultdict[torch.Tensor, dict[str, Any]]


def name_of(path: tuple) -> str:
    """A leaf's place in a state, such as "0.mu"."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def as_tensors(state: Tree) -> list[tuple[tuple, torch.Tensor]]:
    """Each leaf's path, and a view of it."""
    return [
        (path, tensors.to_torch(jax.random.key_data(x) if _is_key(x) else x))
        for path, x in jax.tree.leaves_with_path(state)
    ]


def refilled(
    state: Tree,
    device: torch.device,
    fill: Callable[[tuple, torch.Tensor], torch.Tensor],
) -> Tree:
    """A state whose leaves are copies of `fill(path, leaf)`."""
    leaves, filled = jax.tree.leaves(state), []
    for leaf, (path, old) in zip(leaves, as_tensors(state), strict=True):
        view = tensors.to_jax(fill(path, old))
        # A view of PyTorch's memory could be neither donated nor kept.
        new = jnp.array(view, copy=True, device=tensors.device_of(device))
        new = jax.block_until_ready(new)
        if _is_key(leaf):
            new = jax.random.wrap_key_data(new, impl=jax.random.key_impl(leaf))
        filled.append(new)
    return with_leaves(state, filled)


def stored(saved: Mapping[str, Any], name: str, like: torch.Tensor) -> torch.Tensor:
    """The tensor of this name, or `like` if nothing at all was saved."""
    if not saved:
        return like
    found = saved.get(name)
    if not isinstance(found, torch.Tensor) or found.shape != like.shape:
        held = tuple(found.shape) if isinstance(found, torch.Tensor) else "none"
        raise ValueError(
            f"The optimizer's state needs {name!r} of shape {tuple(like.shape)}, and "
            f"holds {held}. It was made for another model, or with other options."
        )
    return found.to(like)


def _is_key(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)

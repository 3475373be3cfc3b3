"""The order of a weight's axes in Flax, so that a layer trains as its twin there."""

import gc
from collections.abc import Sequence

import torch
from torch import nn

_TRANSPOSED_CONVOLUTIONS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


def inputs_first(params: Sequence[torch.Tensor]) -> list[bool]:
    """Which are (in, out, ...), as an embedding's table is, and not (out, in, ...).

    A tensor does not know its module, so the live modules are searched.
    """

    def has_such_weight(kind: type) -> bool:
        if not issubclass(kind, nn.Module):
            return False
        # Hugging Face's GPT-2 has dense layers of this name.
        kinds = nn.Embedding, nn.EmbeddingBag, *_TRANSPOSED_CONVOLUTIONS
        return issubclass(kind, kinds) or kind.__name__ == "Conv1D"

    if all(param.ndim < 2 for param in params):
        return [False] * len(params)
    objects = gc.get_objects()
    kinds = set(filter(has_such_weight, set(map(type, objects))))
    modules = (x for x in objects if type(x) in kinds)
    found = {id(p) for module in modules for p in module.parameters(recurse=False)}
    return [id(param) in found for param in params]


def flax_axes(ndim: int, inputs_first: bool, stacked: int) -> tuple[int, ...]:
    """The permutation to (stack..., window..., in, out)."""
    axes = tuple(range(ndim))
    stack, sides, window = axes[:stacked], axes[stacked:][:2], axes[stacked + 2 :]
    return stack + window + (sides if inputs_first else sides[::-1])

"""Parameter shapes of well-known models, for timing a step without the model."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, Literal

Shapes = Iterator[tuple[int, ...]]


def _dense(*widths: int) -> Shapes:
    for inputs, outputs in pairwise(widths):
        yield from ((inputs, outputs), (outputs,))


def _resnet50() -> Shapes:
    def normed_convolution(side: int, inputs: int, outputs: int) -> Shapes:
        yield from ((side, side, inputs, outputs), (outputs,), (outputs,))

    channels = 64
    yield from normed_convolution(7, 3, channels)
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        yield from normed_convolution(1, channels, 4 * width)
        for _ in range(blocks):
            yield from normed_convolution(1, channels, width)
            yield from normed_convolution(3, width, width)
            yield from normed_convolution(1, width, 4 * width)
            channels = 4 * width
    yield from _dense(channels, 1000)


def _gpt2() -> Shapes:
    width = 768
    norm = (width,), (width,)
    yield from ((50257, width), (1024, width), *norm)
    for _ in range(12):
        yield from (*norm, *_dense(width, 3 * width), *_dense(width, width))
        yield from (*norm, *_dense(width, 4 * width, width))


def _unet() -> Shapes:
    """A small one, for segmenting colour images."""
    down, up = (3, 24, 48, 96), ((144, 48), (72, 24))
    for inputs, outputs in *pairwise(down), *up:
        for sources in inputs, outputs:
            yield from ((3, 3, sources, outputs), (outputs,))
    yield from ((1, 1, 24, 5), (5,))


def _llama() -> Shapes:
    """Six layers, with grouped queries and gated MLPs."""
    width, keys, hidden, tokens = 576, 192, 1536, 12_000
    yield from ((tokens, width), (width,))
    for _ in range(6):
        yield from (
            (width,),
            (width, width),
            (width, keys),
            (width, keys),
            (width, width),
        )
        yield from ((width,), (width, hidden), (width, hidden), (hidden, width))


def _tiny(leaves: int) -> Shapes:
    for layer in range(leaves // 2):
        yield from _dense(8, 4 + 2 * (layer % 5))


TREES: dict[str, Callable[[], Shapes]] = {
    "mlp": partial(_dense, 784, 128, 64, 10),
    "resnet50": _resnet50,
    "gpt2": _gpt2,
    "unet": _unet,
    "llama": _llama,
    "leaves-250": partial(_tiny, 250),
    "leaves-1000": partial(_tiny, 1000),
}
Name: Any = Literal[*TREES]

"""Networks on real data."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits, load_sample_images

from curvopt.bench.errors import BenchError
from curvopt.bench.problems import datasets
from curvopt.bench.problems.networks import (
    Autoencoder,
    Cnn,
    Mlp,
    Recurrent,
    Transformer,
    VisionTransformer,
)
from curvopt.bench.racing.problem import Metrics, Problem

Size = Literal["small", "large"]
# Inputs, targets, and the rows at which the validation and test sets begin.
Examples = tuple[np.ndarray, np.ndarray, tuple[int, int]]
HEADS = 4
_LETTERS = 65  # The distinct characters of Tiny Shakespeare.


def images(sources: Sequence[datasets.Source], folders: Sequence[Path]) -> Examples:
    """The last 5,000 of the 60,000 training images are held out for validation."""
    arrays = [datasets.read_idx(source, folders) for source in sources]
    pixels, labels = np.concatenate(arrays[::2]), np.concatenate(arrays[1::2])
    return pixels / np.float32(255), labels.astype(np.int32), (55_000, 60_000)


def _text(context: int, folders: Sequence[Path]) -> Examples:
    """Windows of Tiny Shakespeare, with each next character."""
    text = np.frombuffer(datasets.read(datasets.SHAKESPEARE, folders), np.uint8)
    _, tokens = np.unique(text, return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]
    cuts = len(windows) * 90 // 100, len(windows) * 95 // 100
    return windows[:, :-1], windows[:, 1:], cuts


_mnist = partial(images, datasets.MNIST)
_fashion = partial(images, datasets.FASHION_MNIST)
# The network, its data, the steps and the batch size. Longer runs of the first two
# would measure overfitting. No default was chosen on the last two.
_WORKLOADS: dict[str, dict[Size, tuple[nn.Module, Callable, int, int]]] = {
    "mnist-mlp": {
        "small": (Mlp((128, 64, 10)), _mnist, 800, 128),
        "large": (Mlp((1024, 512, 10)), _mnist, 800, 256),
    },
    "fashion-cnn": {
        "small": (Cnn((16, 32), (64, 10)), _fashion, 1000, 96),
        "large": (Cnn((64, 128, 256), (256, 10)), _fashion, 1000, 256),
    },
    "autoencoder": {
        "small": (Autoencoder((256, 128, 64, 16)), _mnist, 2400, 64),
        "large": (Autoencoder((1000, 500, 250, 30)), _mnist, 10_000, 512),
    },
    "transformer": {
        "small": (Transformer(_LETTERS, 64, 2, 4), partial(_text, 64), 1200, 16),
        "large": (Transformer(_LETTERS, 256, 4, 8), partial(_text, 128), 2000, 64),
    },
    "wide-transformer": {
        "small": (Transformer(_LETTERS, 256, 2, 4), partial(_text, 32), 400, 16),
        "large": (Transformer(_LETTERS, 768, 4, 12), partial(_text, 128), 600, 64),
    },
    "recurrent": {
        "small": (Recurrent(_LETTERS, 96), partial(_text, 24), 1000, 24),
        "large": (Recurrent(_LETTERS, 512), partial(_text, 128), 2000, 64),
    },
    "vision-transformer": {
        "small": (VisionTransformer(48, 2, 4), _fashion, 400, 256),
        "large": (VisionTransformer(256, 6, 8), _fashion, 600, 1024),
    },
}
Name: Any = Literal[*_WORKLOADS]
MAIN = "mnist-mlp", "fashion-cnn", "autoencoder", "transformer"


def load(
    name: str, folders: Sequence[Path], size: Size = "small", steps: int | None = None
) -> Problem:
    """A workload with its data read, for its usual steps unless others are given."""
    model, read, usual, batch_size = _WORKLOADS[name][size]
    return _problem(name, model, read(folders), steps or usual, batch_size)


def transformer(
    width: int, batch_size: int, steps: int, folders: Sequence[Path]
) -> Problem:
    """One block of a transformer on short windows, so that any width is quick."""
    model, examples = Transformer(_LETTERS, width, 1, HEADS), _text(16, folders)
    if batch_size > examples[2][0]:
        raise BenchError(f"A batch of {batch_size} is more than the training set.")
    return _problem(
        f"width-{width}-batch-{batch_size}", model, examples, steps, batch_size
    )


def digits() -> Problem:
    """A small network on scikit-learn's 1,797 images of digits."""
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    examples = pixels[order].astype(np.float32) / 16, labels[order], (1200, 1500)
    return _problem("digits", Mlp((64, 10)), examples, 500, 64)


def patches() -> Problem:
    """An autoencoder of the 8 × 8 patches of scikit-learn's two photographs."""
    photos = np.stack(load_sample_images().images)[:, :424] / np.float32(255)
    cut = photos.reshape(2, 53, 8, 80, 8, 3).swapaxes(2, 3).reshape(-1, 192)
    pixels = np.random.default_rng(0).permutation(cut)
    examples = pixels, np.zeros(len(pixels)), (6880, 7680)
    return _problem("patches", Autoencoder((96, 48, 16)), examples, 250, 256)


def _problem(
    name: str, model: nn.Module, examples: Examples, steps: int, batch_size: int
) -> Problem:
    def metrics(params: Any, batch: Any) -> Metrics:
        inputs, labels = batch
        logits: Any = model.apply(params, inputs)
        if isinstance(model, Autoencoder):
            losses = optax.sigmoid_binary_cross_entropy(logits, inputs)
            return {"loss": losses.sum() / len(inputs)}
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return {
            "loss": losses.mean(),
            "accuracy": jnp.mean(logits.argmax(-1) == labels),
        }

    inputs, targets, cuts = examples
    sets = zip(np.split(inputs, cuts), np.split(targets, cuts), strict=True)
    train, validation, test = jax.device_put(list(sets))
    init = jax.jit(lambda seed: model.init(jax.random.key(seed), inputs[:1]))
    held_out = {"validation": validation, "test": test}
    return Problem(name, init, metrics, steps, train, batch_size, held_out)

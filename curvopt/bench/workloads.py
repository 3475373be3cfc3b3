"""Networks on real data."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

from curvopt.bench import datasets, models
from curvopt.bench.problem import Metrics, Problem, warmup_then_decay

Size = Literal["small", "large"]
# Inputs and targets, for each of "train", "validation" and "test".
Splits = dict[str, tuple[np.ndarray, np.ndarray]]


def digits() -> Problem:
    """A small network on scikit-learn's 1,797 images of digits."""
    pixels, labels = load_digits(return_X_y=True)
    shuffled = np.random.default_rng(0).permutation(len(labels))
    splits = _split(
        pixels[shuffled].astype(np.float32) / 16, labels[shuffled], 1200, 1500
    )
    return _problem("digits", models.Mlp((64, 10)), splits, _classify, 500, 64)


def mnist_mlp(folders: Sequence[Path], size: Size = "small") -> Problem:
    """A 784-128-64-10 network on MNIST. A longer run would measure overfitting."""
    widths, steps, batch = {
        "small": ((128, 64, 10), 800, 128),
        "large": ((1024, 512, 10), 800, 256),
    }[size]
    splits = _images(datasets.MNIST, folders)
    return _problem("mnist-mlp", models.Mlp(widths), splits, _classify, steps, batch)


def fashion_cnn(folders: Sequence[Path], size: Size = "small") -> Problem:
    """A convolutional network on Fashion-MNIST. A longer run would overfit."""
    model, steps, batch = {
        "small": (models.Cnn((16, 32), (64, 10)), 1000, 96),
        "large": (models.Cnn((64, 128, 256), (256, 10)), 1000, 256),
    }[size]
    splits = _images(datasets.FASHION_MNIST, folders)
    return _problem("fashion-cnn", model, splits, _classify, steps, batch)


def autoencoder(folders: Sequence[Path], size: Size = "small") -> Problem:
    """An eight-layer autoencoder on MNIST."""
    widths, steps, batch = {
        "small": ((256, 128, 64, 16), 2400, 64),
        "large": ((1000, 500, 250, 30), 10_000, 512),
    }[size]
    splits = {k: (x, x) for k, (x, _) in _images(datasets.MNIST, folders).items()}
    model = models.Autoencoder(widths)
    return _problem("autoencoder", model, splits, _reconstruct, steps, batch)


def transformer(folders: Sequence[Path], size: Size = "small") -> Problem:
    """A character-level transformer on Tiny Shakespeare."""
    shape, context, steps, batch = {
        "small": ((64, 2, 4), 64, 1200, 16),
        "large": ((256, 4, 8), 128, 2000, 64),
    }[size]
    vocabulary, splits = _characters(folders, context)
    model = models.Transformer(vocabulary, *shape)
    return _problem("transformer", model, splits, _classify, steps, batch)


def recurrent(folders: Sequence[Path], size: Size = "small") -> Problem:
    """A recurrent network on Tiny Shakespeare. No default was chosen on it."""
    width, context, steps, batch = {
        "small": (96, 24, 1000, 24),
        "large": (512, 128, 2000, 64),
    }[size]
    vocabulary, splits = _characters(folders, context)
    model = models.Recurrent(vocabulary, width)
    return _problem("recurrent", model, splits, _classify, steps, batch)


def _characters(folders: Sequence[Path], context: int) -> tuple[int, Splits]:
    """The alphabet's size, and windows of the text with each next character."""
    text = np.frombuffer(datasets.read(datasets.SHAKESPEARE, folders), np.uint8)
    alphabet, tokens = np.unique(text, return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]
    cuts = len(windows) * 90 // 100, len(windows) * 95 // 100
    return len(alphabet), _split(windows[:, :-1], windows[:, 1:], *cuts)


def _images(sources: Mapping[str, datasets.Source], folders: Sequence[Path]) -> Splits:
    """The last 5,000 of the 60,000 training images are held out for validation."""
    arrays = datasets.images(sources, folders)
    pixels, labels = (
        np.concatenate([arrays[f"train_{part}"], arrays[f"test_{part}"]])
        for part in ("images", "labels")
    )
    return _split(pixels / np.float32(255), labels.astype(np.int32), 55_000, 60_000)


def _split(inputs: np.ndarray, targets: np.ndarray, *cuts: int) -> Splits:
    pairs = zip(np.split(inputs, cuts), np.split(targets, cuts), strict=True)
    return dict(zip(("train", "validation", "test"), pairs, strict=True))


def _classify(logits: jax.Array, labels: jax.Array) -> Metrics:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return {"loss": losses.mean(), "accuracy": jnp.mean(logits.argmax(-1) == labels)}


def _reconstruct(logits: jax.Array, pixels: jax.Array) -> Metrics:
    losses = optax.sigmoid_binary_cross_entropy(logits, pixels)
    return {"loss": losses.sum() / len(pixels)}


def _problem(
    name: str,
    model: nn.Module,
    splits: Splits,
    judge: Callable[[Any, jax.Array], Metrics],
    steps: int,
    batch_size: int,
) -> Problem:
    held_out = jax.device_put(splits)
    train = held_out.pop("train")
    example = train[0][:1]
    return Problem(
        name,
        init=jax.jit(lambda seed: model.init(jax.random.key(seed), example)),
        metrics=lambda params, batch: judge(model.apply(params, batch[0]), batch[1]),
        steps=steps,
        train=train,
        batch_size=batch_size,
        held_out=held_out,
        schedule=warmup_then_decay,
    )

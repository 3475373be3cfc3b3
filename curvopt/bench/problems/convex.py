"""Convex fits to real data. Each has one start, so it ignores the seed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets as embedded

from curvopt.bench.problems import datasets, workloads
from curvopt.bench.racing.problem import Metrics, Problem, fit_problem

_LARGE_BUDGET = 200  # Evaluations. A few seconds of each large problem on two cores.
_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def regressions() -> list[Problem]:
    """Linear models on scikit-learn's tables, as measured. Needs 64-bit mode."""
    cancer = embedded.load_breast_cancer(return_X_y=True)
    wine = embedded.load_wine(return_X_y=True)
    digits = embedded.load_digits(return_X_y=True)
    diabetes = embedded.load_diabetes(return_X_y=True, scaled=False)
    return [
        _linear("cancer-logistic", cancer, (), optax.sigmoid_binary_cross_entropy),
        _linear("diabetes-linear", diabetes, (), optax.l2_loss),
        _linear("diabetes-poisson", diabetes, (), lambda z, y: jnp.exp(z) - y * z),
        _linear("wine-softmax", wine, (3,), _cross_entropy),
        _linear("digits-softmax", digits, (10,), _cross_entropy),
    ]


def mnist_softmax(folders: Sequence[Path]) -> Problem:
    """Softmax regression on 55,000 MNIST images."""
    pixels, labels, (count, _) = workloads.images(datasets.MNIST, folders)
    data = pixels[:count].reshape(count, -1), labels[:count]
    return _linear("mnist-softmax", data, (10,), _cross_entropy, _LARGE_BUDGET)


def deblurring(side: int = 1000, dtype: type = np.float32) -> Problem:
    """Restores a blurred, noisy photo, by total variation."""
    shape, photons = (side, side), 1000
    gray = embedded.load_sample_image("china.jpg").mean(-1) / 255
    truth = jax.image.resize(gray, shape, "linear")

    def blurred(image: jax.Array) -> jax.Array:
        for _ in range(2):
            image = (image[:-4] + image[1:-3] + image[2:-2] + image[3:-1] + image[4:]).T
        return image / 25

    counts = np.random.default_rng(0).poisson(photons * np.asarray(blurred(truth)))

    def metrics(image: jax.Array, counts: jax.Array) -> Metrics:
        misfit = (photons * blurred(image) - counts) ** 2 / (2 * counts + 2)
        down, across = image[1:, 1:] - image[:-1, 1:], image[1:, 1:] - image[1:, :-1]
        variation = jnp.sqrt(down**2 + across**2 + 1e-3**2)
        return {"loss": misfit.mean() + 2 * variation.mean()}

    start, data = jnp.full(shape, 0.5, dtype), jnp.asarray(counts, dtype)
    return fit_problem("deblurring", lambda seed: start, metrics, _LARGE_BUDGET, data)


def _linear(
    name: str,
    data: tuple[Any, Any],
    outputs: tuple[int, ...],
    losses: Callable[[jax.Array, jax.Array], jax.Array],
    evaluations: int = 10_000,
) -> Problem:
    """With scikit-learn's default penalty: half the squared weights, on the sum."""
    examples, features = data[0].shape

    def metrics(params: Any, data: Any) -> Metrics:
        weights, bias = params
        penalty = jnp.sum(weights**2) / (2 * examples)
        return {"loss": losses(data[0] @ weights + bias, data[1]).mean() + penalty}

    def init(seed: int) -> Any:
        return jnp.zeros((features, *outputs)), jnp.zeros(outputs)

    return fit_problem(name, init, metrics, evaluations, data)

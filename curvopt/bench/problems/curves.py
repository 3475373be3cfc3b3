"""Curve fits with known answers: NIST's certified ones, and ours in random units."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.numpy import arctan, cos, exp, pi, sin

from curvopt.bench.problems import datasets

Model = Callable[[Any, Any], jax.Array]


class Fits(NamedTuple):
    """Least-squares fits of one model, with a row of each array for each.

    Attributes:
      name: The model's.
      model: Maps params and the inputs to predictions.
      data: The inputs, the observations, and a factor on the loss.
      starts: Where each begins.
      answers: The minimum.
      scales: What each param's error is measured against.
      deviations: The params' standard errors, where they are certified.
    """

    name: str
    model: Model
    data: tuple[np.ndarray, np.ndarray, np.ndarray]
    starts: np.ndarray
    answers: np.ndarray
    scales: np.ndarray
    deviations: np.ndarray | None = None

    def loss(self, params: jax.Array, data: tuple) -> jax.Array:
        """One fit's sum of squares."""
        inputs, observed, factor = data
        return factor * jnp.sum((self.model(params, inputs) - observed) ** 2)

    def residuals(self, params: jax.Array, data: tuple) -> jax.Array:
        """Their squares add up to the loss."""
        inputs, observed, factor = data
        return factor**0.5 * (self.model(params, inputs) - observed)

    def errors(self, found: Any) -> np.ndarray:
        """Each fit's largest relative error in a param."""
        errors = np.abs(np.asarray(found, float) - self.answers) / self.scales
        return np.nan_to_num(errors, nan=np.inf).max(-1)

    def stationary(self, found: Any) -> np.ndarray:
        """Whether a Newton step from each would gain under a thousandth of the loss."""

        def expansion(params: jax.Array, data: tuple) -> tuple:
            value, grads = jax.value_and_grad(self.loss)(params, data)
            return value, grads, jax.hessian(self.loss)(params, data)

        with jax.enable_x64(True):
            parts = jax.jit(jax.vmap(expansion))(np.asarray(found, float), self.data)
        values, grads, hessians = (np.nan_to_num(np.asarray(part)) for part in parts)
        scales = np.sqrt(np.abs(np.diagonal(hessians, 0, 1, 2)))
        scales = np.where(scales > 0, scales, np.sqrt(values)[:, None] / self.scales)
        scaled = hessians / scales[:, None] / scales[..., None]
        curvatures, axes = np.linalg.eigh(np.nan_to_num(scaled))
        slopes = np.einsum("ki,kij->kj", grads / scales, axes)
        gains = np.sum(slopes**2 / np.maximum(np.abs(curvatures), 1e-14), 1) / 2
        return gains < 1e-3 * values


def _rational(b: Any, x: Any) -> jax.Array:
    top, bottom = jnp.split(b, [len(b) // 2 + 1])
    return jnp.polyval(top[::-1], x) / (1 + x * jnp.polyval(bottom[::-1], x))


def _enso(b: Any, x: Any) -> jax.Array:
    waves = (12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])
    return b[0] + sum(
        c * cos(2 * pi * x / t) + s * sin(2 * pi * x / t) for t, c, s in waves
    )


def _peaks(b: Any, x: Any) -> jax.Array:
    peaks = (h * exp(-(((x - c) / w) ** 2)) for h, c, w in (b[2:5], b[5:]))
    return b[0] * exp(-b[1] * x) + sum(peaks)


# The models of NIST's Statistical Reference Datasets for nonlinear regression.
_NIST: dict[str, Model] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1 Gauss2 Gauss3": _peaks,
    "Hahn1 Kirby2 Thurber": _rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: exp(-x[:, None] * b[1::2]) @ b[::2],
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}
NIST = {name: model for names, model in _NIST.items() for name in names.split()}


def nist(name: str, folders: Sequence[Path]) -> Fits:
    """One of NIST's sets, from its two starts."""
    lines = datasets.read(datasets.NIST[name], folders).decode().splitlines()
    rows = (line.split("=")[1] for line in lines if re.match(r"\s*b\d+ =", line))
    *starts, answer, deviations = np.loadtxt(rows).T
    observed, *inputs = np.loadtxt(lines[60:]).T
    data = np.squeeze(inputs), np.log(observed) if name == "Nelson" else observed, 1.0
    x, y, factor, answers = (np.stack([part] * 2) for part in (*data, answer))
    return Fits(
        name,
        NIST[name],
        (x, y, factor),
        np.array(starts),
        answers,
        abs(answers),
        deviations,
    )


def _decay(p: Any, x: Any) -> jax.Array:
    return p[0] * exp(-x / p[1]) + p[2]


def _two_decays(p: Any, x: Any) -> jax.Array:
    return p[0] * exp(-p[1] * x) + p[2] * exp(-p[3] * x)


def _growth(p: Any, x: Any) -> jax.Array:
    return p[0] * jax.nn.sigmoid(p[1] * (x - p[2]))


def _dose(p: Any, x: Any) -> jax.Array:
    return p[0] + p[1] / (1 + (p[2] / x) ** p[3])


def _gaussian(p: Any, x: Any) -> jax.Array:
    return p[0] * exp(-(((x - p[1]) / p[2]) ** 2) / 2) + p[3]


def _ringing(p: Any, x: Any) -> jax.Array:
    return p[0] * exp(-x / p[1]) * cos(p[2] * x + p[3]) + p[4]


# Each has typical params for inputs in (0, 1], their units as powers of the input's and
# the output's, and those that users often start at zero.
_X, _Y, _PER_X, _NONE = (1, 0), (0, 1), (-1, 0), (0, 0)
_GENERATED: dict[str, tuple[Model, list, list, list]] = {
    "decay": (_decay, [1, 0.2, 0.1], [_Y, _X, _Y], [2]),
    "growth": (_growth, [1, 10, 0.5], [_Y, _PER_X, _X], []),
    "peak": (_gaussian, [1, 0.5, 0.15, 0.2], [_Y, _X, _X, _Y], [3]),
    "saturation": (lambda p, x: p[0] * x / (p[1] + x), [1, 0.2], [_Y, _X], [0]),
    "ringing": (_ringing, [1, 0.6, 8, 0.4, 0.2], [_Y, _X, _PER_X, _NONE, _Y], [3, 4]),
    "two-decays": (_two_decays, [1, 20, 0.5, 2], [_Y, _PER_X] * 2, []),
    "dose": (_dose, [0.2, 1, 0.3, 2.5], [_Y, _Y, _X, _NONE], [0]),
    "line": (lambda p, x: p[0] + p[1] * x, [0.5, 1], [_Y, (-1, 1)], [0, 1]),
}
GENERATED = tuple(_GENERATED)


def generated(
    name: str, count: int, seed: int = 0, orders: float = 9, points: int = 50
) -> Fits:
    """Noisy data, with each param's unit within `orders` of magnitude of 1.

    Starts are within 30 % of the answer, or zero. The noise is orthogonal to the
    model's Jacobian, so that the true params are the exact minimum.
    """
    model, typical, powers, zeroable = _GENERATED[name]
    rng, x = np.random.default_rng(seed), np.linspace(0.02, 1, points)
    answers = typical * rng.uniform(0.8, 1.2, (count, len(typical)))
    starts = answers * rng.uniform(0.7, 1.3, answers.shape)
    starts[::2, zeroable] = 0
    with jax.enable_x64(True):
        curves = jax.jit(jax.vmap(lambda p: (model(p, x), jax.jacfwd(model)(p, x))))
        exact, jacobians = map(np.asarray, curves(answers))
    basis, noise = np.linalg.qr(jacobians).Q, rng.normal(0, 0.01, (count, len(x), 1))
    observed = exact + (noise - basis @ (basis.mT @ noise))[..., 0]
    logs = rng.uniform(-1, 1, (count, 2))
    logs /= np.maximum(np.abs(logs @ np.transpose(powers)).max(1, keepdims=True), 1)
    logs *= orders
    units, (across, up) = 10 ** (logs @ np.transpose(powers)), 10**logs.T
    # Half are plain sums of squares, and half are divided by the noise's variance.
    factor = np.where(np.arange(count) % 4 < 2, 1, 1 / (0.01 * up) ** 2)
    data = across[:, None] * x, up[:, None] * observed, factor
    return Fits(name, model, data, units * starts, units * answers, units * answers)

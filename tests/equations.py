"""The published equations, transcribed literally into NumPy, on flat vectors.

Each class is called with θ and g, and returns the change to θ.
"""

import numpy as np


def _schedule(rate):
    return rate if callable(rate) else lambda step: rate


class Roc:
    def __init__(
        self,
        learning_rate=0.01,
        momentum=0.9,
        s_min=0.1,
        s_max=10.0,
        eps=1e-8,
        nesterov=False,
        weight_decay=0.0,
    ):
        self.rate, self.mu, self.decay = (
            _schedule(learning_rate),
            momentum,
            weight_decay,
        )
        self.s_min, self.s_max, self.eps = s_min, s_max, eps
        self.nesterov = nesterov
        self.step, self.v, self.previous = 0, 0.0, None

    def scale(self, d_theta, d_g):
        radius = np.sum(d_theta**2) / (np.sum(d_g**2) + self.eps)
        return np.clip(radius, self.s_min, self.s_max)

    def __call__(self, theta, g):
        alpha = self.rate(self.step)
        if self.previous is None:
            s = self.s_min
        else:
            s = self.scale(theta - self.previous[0], g - self.previous[1])
        self.v = self.mu * self.v + alpha * s * g
        self.step, self.previous = self.step + 1, (theta, g)
        step = self.mu * self.v + alpha * s * g if self.nesterov else self.v
        return -step - alpha * self.decay * theta


class LeafRoc(Roc):
    """`sizes` says how many real coordinates each leaf has."""

    def __init__(self, sizes, **options):
        super().__init__(**options)
        self.sizes = sizes

    def scale(self, d_theta, d_g):
        leaves = (np.split(x, np.cumsum(self.sizes)[:-1]) for x in (d_theta, d_g))
        return np.repeat(list(map(super().scale, *leaves)), self.sizes)


class ElementRoc(Roc):
    moved = turned = 0.0

    def scale(self, d_theta, d_g):
        self.moved = 0.9 * self.moved + 0.1 * d_theta**2
        self.turned = 0.9 * self.turned + 0.1 * d_g**2
        radius = np.sqrt(self.moved / (self.turned + self.eps))
        return np.clip(radius, self.s_min, self.s_max)


class AngularGrad:
    def __init__(
        self, learning_rate, b1=0.9, b2=0.999, eps=1e-8, variant="cos", weight_decay=0.0
    ):
        self.rate, self.decay = _schedule(learning_rate), weight_decay
        self.b1, self.b2, self.eps = b1, b2, eps
        self.xi = {"cos": np.cos, "tan": np.tan}[variant]
        self.t, self.m, self.v, self.g_prev, self.a_min = 0, 0.0, 0.0, 0.0, np.inf

    def __call__(self, theta, g):
        gamma = self.rate(self.t)
        self.t += 1
        self.m = self.b1 * self.m + (1 - self.b1) * g
        self.v = self.b2 * self.v + (1 - self.b2) * g**2
        with np.errstate(divide="ignore"):
            angle = np.arctan(np.abs((self.g_prev - g) / (1 + self.g_prev * g)))
        self.a_min, self.g_prev = np.minimum(self.a_min, angle), g
        phi = np.tanh(np.abs(self.xi(self.a_min))) / 2 + 1 / 2
        correction = np.sqrt(1 - self.b2**self.t) / (1 - self.b1**self.t)
        step = gamma * correction * phi * self.m / (np.sqrt(self.v) + self.eps)
        return -step - gamma * self.decay * theta

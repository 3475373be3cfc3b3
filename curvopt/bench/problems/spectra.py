"""Lorentzian peaks on a level background. No default was chosen on them."""

from typing import Any

import numpy as np

# The peaks, and the points.
SIZES = {"small": (2, 200), "large": (10, 20_000)}


def predicted(params: Any, x: Any) -> Any:
    """For the arrays of NumPy, JAX or PyTorch. `params` is one vector."""
    heights, centres, widths = params[1:].reshape(3, -1)
    return params[0] + (heights / (1 + ((x[..., None] - centres) / widths) ** 2)).sum(
        -1
    )


def drawn(peaks: int, points: int, seed: int = 0) -> tuple[np.ndarray, tuple]:
    """A start near the answer, and the noisy (x, y)."""
    rng = np.random.default_rng(seed)
    heights, widths = rng.uniform(1, 3, peaks), rng.uniform(0.1, 0.3, peaks)
    truth = np.concatenate([[0.5], heights, np.arange(peaks) + 0.5, widths])
    x = np.linspace(0, peaks, points)
    y = predicted(truth, x) + rng.normal(0, 0.05, points)
    errors = np.concatenate([[0.5], 0.3 * heights, 0.3 * widths, 0.3 * widths])
    return truth + errors * rng.uniform(-1, 1, len(truth)), (x, y)

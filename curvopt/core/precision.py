"""The precision of matrix products in a user's loss."""

from collections.abc import Callable
from typing import Any

import jax


def at_full_precision(function: Callable) -> Callable:
    """Asks for full-precision matrix products in it, unless the user chose a precision.

    GPUs and TPUs round their operands by default, which a line search takes for noise.
    """

    def wrapped(*arguments: Any) -> Any:
        chosen = jax.config.jax_default_matmul_precision
        with jax.default_matmul_precision(chosen or "highest"):
            return function(*arguments)

    return wrapped

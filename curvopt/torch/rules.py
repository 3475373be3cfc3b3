"""A param group's options, as an Optax transformation that is compiled once."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import optax

# Schedulers change these, so they are inputs of the compiled step.
_TRACED = "learning_rate", "momentum", "b1", "b2", "weight_decay"


class Rule(NamedTuple):
    """All of a transformation but its traced numbers.

    Attributes:
      builder: Takes Optax's keywords.
      constants: The pairs of keyword and value that it is compiled for.
      traced: The keywords of the numbers.
    """

    builder: Callable[..., optax.GradientTransformation]
    constants: tuple[tuple[str, Any], ...]
    traced: tuple[str, ...]

    def build(self, numbers: Any, **more: Any) -> optax.GradientTransformation:
        """With these numbers, which may be tracers."""
        traced = dict(zip(self.traced, numbers, strict=True))
        return self.builder(**dict(self.constants), **traced, **more)


def keywords(options: Mapping[str, Any]) -> dict[str, Any]:
    """In Optax's spellings."""
    options = dict(options)
    if "lr" in options:
        options["learning_rate"] = options.pop("lr")
    if "betas" in options:
        betas = options.pop("betas")
        if np.shape(betas) != (2,):
            raise ValueError(f"`betas` must be a pair of numbers; got {betas!r}.")
        options["b1"], options["b2"] = betas
    return {
        key: float(value) if key in _TRACED and value is not None else value
        for key, value in options.items()
    }


def rule_and_numbers(
    builder: Callable, options: Mapping[str, Any]
) -> tuple[Rule, list]:
    """From a group's options, in PyTorch's spellings."""
    given = keywords(options)
    traced = tuple(key for key in _TRACED if given.get(key) is not None)
    if given.get("weight_decay") == 0:  # Then the step need not read the params.
        traced = traced[:-1]
    numbers = [given.pop(key) for key in traced]
    return Rule(builder, tuple(given.items()), traced), numbers

"""What a solver returns."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from curvopt.core.trees import Tree

MESSAGES = {
    "converged": "The gradient is zero to within rounding, or within `tolerance`.",
    "stalled": (
        "No step lowers the loss, though the gradient is not zero. Look for a kink "
        "(abs, max, relu), NaNs nearby (keep clear with `bounds`), noise in the loss, "
        "or a wrong custom gradient. In float32, try float64, from the program's "
        "start."
    ),
    "out_of_evaluations": (
        "The budget ran out. Raise `max_evaluations`, call again from `result.params`, "
        "or set a `tolerance`."
    ),
    "non_finite_start": (
        "The loss or its gradient is NaN or infinite at the start. Check the data, and "
        "start further inside the loss's domain."
    ),
    "unbounded": (
        "The loss kept falling until numbers overflowed. Check its sign, or add "
        "`bounds` or a penalty."
    ),
    "invalid_bounds": "The traced `bounds` cross or hold a NaN, so nothing was run.",
}
_NAMES = tuple(MESSAGES)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Status:
    """Why a solver stopped. Compare it with a name, eagerly or under jit and vmap.

    The names are "converged", "stalled", "out_of_evaluations", "non_finite_start",
    "unbounded" and "invalid_bounds".

    Attributes:
      code: The name's place in that list. Under vmap, one for each problem.
    """

    code: Any

    @classmethod
    def named(cls, name: str) -> "Status":
        """The status of this name."""
        if name not in _NAMES:
            raise ValueError(f"A status is one of {_NAMES}; got {name!r}.")
        return cls(_NAMES.index(name))

    def counts(self) -> dict[str, int]:
        """How many problems ended in each way."""
        codes, counts = np.unique(np.asarray(self.code), return_counts=True)
        return {_NAMES[code]: int(n) for code, n in zip(codes, counts, strict=True)}

    def __eq__(self, other: Any) -> Any:
        other = Status.named(other) if isinstance(other, str) else other
        return self.code == other.code if isinstance(other, Status) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else equal ^ True

    def __hash__(self) -> int:
        return hash(repr(self))

    def __getitem__(self, index: Any) -> "Status":
        return Status(self.code[index])

    def __repr__(self) -> str:
        if not _is_concrete(self.code):
            return f"Status({self.code!r})"
        if np.ndim(self.code) == 0:
            return _NAMES[int(self.code)]
        return ", ".join(f"{n:,} {name}" for name, n in self.counts().items())


class Result(NamedTuple):
    """The outcome of a solver. It is a pytree, so jit and vmap can return it.

    Attributes:
      params: The best point found, in the form of the start.
      value: The loss there. For `least_squares`, half the sum of squares.
      status: Why it stopped.
      evaluations: Points at which the loss was evaluated, trial points included.
      grad_norm: The norm of the gradient there, without what bounds hold back.
      aux: The loss's second output there, with `has_aux`.
      covariance: If asked for, that of the params. Its rows are in the order of
        `jax.flatten_util.ravel_pytree(params)`.
      standard_errors: The roots of its diagonal, in the form of the params.
      jacobians: How many `least_squares` took.
    """

    params: Tree
    value: jax.Array
    status: Status
    evaluations: jax.Array
    grad_norm: jax.Array
    aux: Tree = None
    covariance: jax.Array | None = None
    standard_errors: Tree = None
    jacobians: jax.Array | None = None

    @property
    def success(self) -> jax.Array:
        """Whether `params` is a stationary point."""
        return self.status == "converged"

    @property
    def message(self) -> str:
        """Why it stopped, and what to try."""
        return " ".join(f"{name}: {MESSAGES[name]}" for name in self.status.counts())

    def __repr__(self) -> str:
        fields: dict[str, Any] = {}
        if _is_concrete(self.status.code):
            fields = {"success": self.success, "message": self.message}
        fields |= self._asdict()
        with np.printoptions(threshold=20, edgeitems=3):
            lines = [
                f"{name:>15}: {_shown(value)}".replace("\n", "\n" + " " * 17)
                for name, value in fields.items()
                if value is not None
            ]
        return "\n".join(lines)


def _is_concrete(value: Any) -> bool:
    arrays = jax.Array, np.ndarray, np.generic, int
    return isinstance(value, arrays) and not isinstance(value, jax.core.Tracer)


def _shown(tree: Tree, most: int = 12) -> str:
    """A line for each leaf, with its path."""
    if isinstance(tree, Status):
        return repr(tree)
    lines = [
        f"{jax.tree_util.keystr(path)} {leaf!s}".lstrip()
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
    rest = [f"and {len(lines) - most} more leaves"] * (len(lines) > most)
    return "\n".join(lines[:most] + rest)

"""Refusals of bad arguments. Each names the argument and the way out."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.core.partition_metadata import without_axis_names
from curvopt.core.trees import Tree

_STATIC = " Under optax.inject_hyperparams, name it in `static_args`."


def concrete(name: str, value: Any) -> float | None:
    """A hyperparameter as a float, or None if it is traced."""
    numeric = isinstance(value, (int, float, np.generic, np.ndarray, jax.Array))
    if not numeric or np.ndim(value) != 0 or jnp.iscomplexobj(value):
        hint = (
            " To schedule it, use optax.inject_hyperparams." if callable(value) else ""
        )
        raise TypeError(f"`{name}` must be a real scalar; got {value!r}.{hint}")
    return None if isinstance(value, jax.core.Tracer) else float(value)


def check_non_negative(**values: Any) -> None:
    """Requires finite values of at least zero."""
    _check(values, lambda x: 0 <= x < np.inf, "be finite and not negative")


def check_positive(**values: Any) -> None:
    """Requires finite values above zero."""
    _check(values, lambda x: 0 < x < np.inf, "be finite and positive")


def check_rates(**values: Any) -> None:
    """Requires schedules, or finite values of at least zero."""
    check_non_negative(**{k: v for k, v in values.items() if not callable(v)})


def check_decays(**values: Any) -> None:
    """Requires values in [0, 1)."""
    _check(values, lambda x: 0 <= x <= 1, "be in [0, 1)")
    _check(
        values,
        lambda x: x != 1,
        "be in [0, 1)",
        " Half precision rounds a decay near 1 up to 1, so give "
        "optax.inject_hyperparams `hyperparam_dtype=jnp.float32`.",
    )


def check_scale_limits(s_min: Any, s_max: Any) -> None:
    """Requires 0 <= s_min <= s_max."""
    check_non_negative(s_min=s_min)
    floor = concrete("s_min", s_min) or 0.0
    _check({"s_max": s_max}, lambda x: x >= floor, f"be at least `s_min` ({floor})")


def check_option(name: str, value: Any, choices: Collection[Any]) -> None:
    """Requires one of a fixed set of values."""
    if not any(value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"`{name}` must be one of {listed}; got {value!r}.")


def check_count(name: str, value: Any, least: int, hint: str = _STATIC) -> None:
    """Requires a plain integer, since it sets a shape or the program's form."""
    if not isinstance(value, (int, np.integer)) or value < least:
        raise ValueError(
            f"`{name}` must be an integer of at least {least}; got {value!r}.{hint}"
        )


def check_scalar(name: str, value: Any, kind: Any, meaning: str) -> None:
    """Requires one number of a kind, such as `jnp.floating`. It may be traced."""
    dtype = getattr(value, "dtype", type(value))
    if getattr(value, "shape", ()) != () or not jnp.issubdtype(dtype, kind):
        raise TypeError(f"`{name}` must be {meaning}; got {value!r}.")


def first_non_finite(tree: Tree) -> tuple[str, list[int], Any] | None:
    """The path, index and value of the first NaN in a tree, or else infinity."""
    for is_bad in np.isnan, np.isinf:
        for path, leaf in jax.tree.leaves_with_path(tree):
            inexact = jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.inexact)
            if inexact and (bad := is_bad(leaf)).any():
                index = np.argwhere(bad)[0].tolist()
                return jax.tree_util.keystr(path), index, np.asarray(leaf)[*index]
    return None


def is_function(value: Any) -> bool:
    """Whether it is a function, and not a tree that can be called, as a model can."""
    return callable(value) and all(map(callable, jax.tree.leaves(value)))


def check_inexact(name: str, tree: Tree) -> None:
    """Requires real or complex floating-point leaves."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        dtype = getattr(leaf, "dtype", type(leaf))
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"`{name}{jax.tree_util.keystr(path)}` is "
                f"{getattr(dtype, '__name__', dtype)}, but only floating-point "
                "leaves can be optimized. Cast it to a float, or leave it out with "
                "optax.masked or eqx.filter(model, eqx.is_inexact_array)."
            )


def check_same_tree(grads: Tree, other: Tree, other_name: str) -> None:
    """Requires equal structures and shapes, so that nothing broadcasts silently."""
    if _layout(grads) == _layout(other):
        return
    if _layout(without_axis_names(grads)) == _layout(without_axis_names(other)):
        return
    raise ValueError(
        f"The gradients and {other_name} do not match: {_difference(grads, other)}. "
        "Give `init` and `update` the same tree that you differentiate."
    )


def _layout(tree: Tree) -> tuple:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [getattr(leaf, "shape", ()) for leaf in leaves]


def _difference(left: Tree, right: Tree) -> str:
    ours, theirs = (
        {
            jax.tree_util.keystr(path): f"shape {getattr(leaf, 'shape', ())}"
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        for tree in (left, right)
    )
    for path in ours | theirs:
        a, b = ours.get(path, "no array"), theirs.get(path, "no array")
        if a != b:
            return f"{a} against {b} at {path or 'the root'}"
    return f"{jax.tree.structure(left)} against {jax.tree.structure(right)}"


def _check(
    values: dict[str, Any], holds: Callable[[float], bool], rule: str, hint: str = ""
) -> None:
    for name, value in values.items():
        number = concrete(name, value)
        if number is not None and not holds(number):
            raise ValueError(f"`{name}` must {rule}; got {number}.{hint}")

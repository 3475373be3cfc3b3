"""Bounds on params: reading the user's, and keeping points within them."""

from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from curvopt.core.trees import Tree, arrays_per_leaf, with_leaves
from curvopt.core.vectors import Space, Vector

Bounds = tuple[Any, Any]
_FORM = (
    "`bounds` must be (lower, upper), each of them None, a scalar, an array or a "
    "prefix of the params tree. A dict of such pairs serves too, as do SciPy's "
    "forms for one vector."
)


class Box(NamedTuple):
    """The feasible set, as two vectors. With None for both, it is the whole space."""

    lower: Vector | None = None
    upper: Vector | None = None

    @classmethod
    def of(cls, bounds: Bounds | None, space: Space, params: Tree) -> "Box":
        """From what `per_param` gives."""
        sides = (jax.tree.map(broadcast_bound, side, params) for side in bounds or ())
        return cls(*map(space.pack, sides))

    @property
    def bounded(self) -> bool:
        """Whether there are bounds at all."""
        return self.lower is not None

    def project(self, x: Vector) -> Vector:
        """The nearest feasible point."""
        return jax.tree.map(jnp.clip, x, *self) if self.bounded else x

    def distance(self, x: Vector, heading: Vector) -> Vector:
        """How far each coordinate can go in the direction of its heading's sign."""
        if not self.bounded:
            return [jnp.full_like(piece, jnp.inf) for piece in x]
        return jax.tree.map(
            lambda x, v, lower, upper: jnp.where(v < 0, x - lower, upper - x),
            x,
            heading,
            *self,
        )

    def free_gradient(self, x: Vector, g: Vector) -> Vector:
        """The projected gradient: zero where a bound holds `x` against it."""
        if not self.bounded:
            return g
        ahead = self.distance(x, jax.tree.map(jnp.negative, g))
        return jax.tree.map(lambda d, g: jnp.where(d > 0, g, 0), ahead, g)


def check_form(bounds: Any) -> None:
    """Requires None, a pair, a dict of pairs, or one of SciPy's forms."""
    if isinstance(bounds, dict):
        known = all(map(_is_pair, jax.tree.leaves(bounds, is_leaf=_is_pair)))
    else:
        known = _is_pair(bounds) or _is_pairs(bounds) or hasattr(bounds, "lb")
    if bounds is not None and not known:
        raise TypeError(f"{_FORM} Got {bounds!r}.")


def per_param(bounds: Any, params: Tree) -> Bounds | None:
    """Two trees like `params`, of arrays that broadcast to its leaves."""
    check_form(bounds)
    if bounds is None:
        return None
    leaves = jax.tree.leaves_with_path(params)
    if hasattr(bounds, "lb"):
        bounds = np.squeeze(bounds.lb), np.squeeze(bounds.ub)
    elif isinstance(bounds, dict):
        bounds = [jax.tree.map(itemgetter(i), bounds, is_leaf=_is_pair) for i in (0, 1)]
    elif not _is_pair(bounds):
        bounds = _sides_of(bounds, params)
    elif _vector_length(params) == 2:
        _refuse_pairs(bounds)
    sides = [
        arrays_per_leaf(f"bounds[{side}]", bounds[side], params, default)
        for side, default in enumerate((-np.inf, np.inf))
    ]
    pairs = [_checked(*leaf, *pair) for leaf, *pair in zip(leaves, *sides, strict=True)]
    lower, upper = (with_leaves(params, (p[side] for p in pairs)) for side in (0, 1))
    return lower, upper


def broadcast_bound(bound: jax.Array, param: jax.Array) -> jax.Array:
    """A bound for each real coordinate of a leaf, in the leaf's form."""
    full = jnp.broadcast_to(bound, param.shape)
    return jax.lax.complex(full, full) if jnp.iscomplexobj(param) else full


def moved_inside(params: Tree, bounds: Bounds | None) -> Tree:
    """The nearest params within what `per_param` gives."""

    def clip(x: jax.Array, lower: jax.Array, upper: jax.Array) -> jax.Array:
        return x if jnp.iscomplexobj(x) else jnp.clip(x, lower, upper)

    return jax.tree.map(clip, params, *bounds) if bounds else params


def landing_inside(
    update: jax.Array, param: jax.Array, lower: jax.Array, upper: jax.Array
) -> jax.Array:
    """`update`, moved by its last bit if its sum with `param` rounds past a bound."""
    if jnp.iscomplexobj(param):
        return update
    landed = (param + update).astype(param.dtype)
    last_bit = jax.lax.stop_gradient(jnp.abs(update) * jnp.finfo(update.dtype).eps)
    inward = jnp.where(
        landed < lower, last_bit, jnp.where(landed > upper, -last_bit, 0)
    )
    return update + inward


def _is_pair(x: Any) -> bool:
    return isinstance(x, (tuple, list)) and len(x) == 2


def _is_pairs(x: Any) -> bool:
    return isinstance(x, (tuple, list)) and bool(x) and all(map(_is_pair, x))


def _vector_length(params: Tree) -> int | None:
    """Of a 1-D array or a sequence of scalars, which are what SciPy takes."""
    if type(params) in (list, tuple):
        scalars = (getattr(x, "ndim", None) == 0 or np.isscalar(x) for x in params)
        return len(params) if all(scalars) else None
    return len(params) if getattr(params, "ndim", 0) == 1 else None


def _sides_of(pairs: Any, params: Tree) -> Bounds:
    """From SciPy's (lower, upper) for each variable."""
    if (length := _vector_length(params)) != len(pairs):
        what = f"{length} variables" if length else "params that are no vector"
        raise TypeError(f"{_FORM} Got {len(pairs)} pairs, for {what}.")
    lower, upper = zip(*pairs, strict=True)
    return list(lower), list(upper)


def _refuse_pairs(bounds: Bounds) -> None:
    """For two variables, SciPy's form would otherwise be misread without a word."""
    tuples = any(isinstance(side, tuple) for side in bounds)
    if tuples or all(isinstance(part, list) for part in (bounds, *bounds)):
        raise TypeError(
            f"With two variables, `bounds` of {bounds!r} could be a pair for each, "
            "or the two sides. Write ([lower, lower], [upper, upper])."
        )


def _checked(path: tuple, param: Any, lower: Any, upper: Any) -> tuple:
    """A leaf's bounds, in its real dtype. Traced ones are not checked."""
    place, dtype = f"params{keystr(path)}", jnp.finfo(jnp.result_type(param)).dtype
    if not any(isinstance(bound, jax.core.Tracer) for bound in (lower, upper)):
        low, high = np.broadcast_arrays(np.asarray(lower, float), upper)
        for wrong, cause in (
            (np.isnan(low) | np.isnan(high), "hold a NaN; for no bound, use None"),
            (low > high, "cross: the lower one is above the upper one"),
            ((low == np.inf) | (high == -np.inf), "leave no finite value"),
            (
                jnp.iscomplexobj(param) & (np.isfinite(low) | np.isfinite(high)),
                "cannot hold a complex number; split it into two real ones",
            ),
        ):
            if wrong.any():
                index = np.argwhere(wrong)[0].tolist()
                raise ValueError(
                    f"The `bounds` of {place}{index or ''}, {low[*index]} and "
                    f"{high[*index]}, {cause}."
                )
    with np.errstate(over="ignore"):
        return lower.astype(dtype), upper.astype(dtype)

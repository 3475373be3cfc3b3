"""Scalars that show what curvopt's transformations are doing."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from curvopt.core import norms
from curvopt.core.arithmetic import safe_divide
from curvopt.core.dtypes import map_coordinates
from curvopt.core.trees import group_indices
from curvopt.optimizers.angulargrad import ScaleByAngularGradState
from curvopt.optimizers.gauss_newton import state as gauss_newton
from curvopt.optimizers.kronecker.stacks import ScaleByKroneckerState
from curvopt.optimizers.low_rank import subspaces
from curvopt.optimizers.low_rank.state import ScaleByLowRankState
from curvopt.optimizers.quasi_newton.search import Phase
from curvopt.optimizers.quasi_newton.step import QuasiNewtonState
from curvopt.optimizers.roc import rule as roc_rule
from curvopt.optimizers.roc.by_element import ScaleByElementRocState
from curvopt.optimizers.roc.by_norms import ScaleByRocState
from curvopt.optimizers.track_curvature import TrackCurvatureState

Scalars = dict[str, jax.Array]
# From a state and the user's `axis_name`.
Reader = Callable[[Any, Any], Scalars]
_DAMPED = 0.25  # The share of its variance at which a direction's step is halved.
_ROC_QUANTITIES = "radius", "scale", "floor_fraction", "ceiling_fraction"


def diagnostics(opt_state: optax.OptState, *, axis_name: Any = None) -> Scalars:
    """Reports on each curvopt state inside `opt_state`, eagerly or under jit.

    Keys are "method/quantity", such as "roc/radius". Where one method appears
    twice, its name gains its `optax.partition` or `optax.named_chain` label, as in
    "roc.encoder/radius", or else its position, as in "roc.0/radius".

    Args:
      opt_state: The state of any chain or wrapper.
      axis_name: As for `roc`. Only per-coordinate statistics need it.

    Returns:
      Scalar arrays, and nothing for other libraries' optimizers. A state that came
      out of `vmap` or `pmap` gives one value for each problem or device.

    Examples:
      >>> import curvopt, jax.numpy as jnp
      >>> list(curvopt.diagnostics(curvopt.roc().init(jnp.ones(3))))
      ['roc/radius', 'roc/scale', 'roc/floor_fraction', 'roc/ceiling_fraction']
    """
    nodes = jax.tree.leaves_with_path(opt_state, lambda node: type(node) in _READERS)
    found = [(path, node) for path, node in nodes if type(node) in _READERS]
    methods = [_READERS[type(state)][0] for _, state in found]
    report = {}
    for group in group_indices(methods):
        method = methods[group[0]]
        paths, states = zip(*(found[i] for i in group), strict=True)
        for suffix, state in zip(_suffixes(paths), states, strict=True):
            for quantity, value in _read(state, axis_name).items():
                # A copy stays valid after the state is donated to the next step.
                report[f"{method}{suffix}/{quantity}"] = jnp.array(_array(value))
    return report


def _read(state: Any, axis_name: Any) -> Scalars:
    if jnp.ndim(_array(state.count)):
        return jax.vmap(lambda one: _read(one, axis_name))(state)
    _, reader = _READERS[type(state)]
    return reader(state, axis_name)


def _array(field: Any) -> jax.Array:
    """Unwraps a scalar field, which NNX keeps in a Variable."""
    return jax.tree.leaves(field)[0]


def _suffixes(paths: Sequence[tuple]) -> list[str]:
    if len(paths) == 1:
        return [""]
    labels = [
        "".join(f".{key.key}" for key in path if isinstance(key, jax.tree_util.DictKey))
        for path in paths
    ]
    return [
        label if labels.count(label) == 1 else f"{label}.{labels[:i].count(label)}"
        for i, label in enumerate(labels)
    ]


def _over_coordinates(reader: Callable[[Any, norms.LeafAxes], Scalars]) -> Reader:
    """Compiles a reader that sums over the state, for the axes that split it."""
    jitted = jax.jit(reader, static_argnums=1)
    return lambda state, names: jitted(state, norms.leaf_axes(names, state.prev_grads))


def _read_roc(state: ScaleByRocState, axis_name: Any) -> Scalars:
    values = (
        state.radius,
        state.step_scale,
        state.floor_fraction,
        state.ceiling_fraction,
    )
    return dict(zip(_ROC_QUANTITIES, values, strict=True))


@_over_coordinates
def _read_element_roc(state: ScaleByElementRocState, axes: norms.LeafAxes) -> Scalars:
    s_min, s_max, eps = jax.tree.leaves(state.last_settings)

    def quantities(of_params: jax.Array, of_grads: jax.Array) -> tuple[jax.Array, ...]:
        radius = roc_rule.secant_step(of_params, of_grads, eps)
        scale = roc_rule.step_scale(radius, s_min, s_max)
        return optax.tree.cast(
            (radius, scale, scale == s_min, scale == s_max), of_params.dtype
        )

    averages = state.squared_param_change, state.squared_grad_change
    trees = map_coordinates(quantities, *map(jax.tree.leaves, averages), results=4)
    return {
        name: norms.mean(tree, axes)
        for name, tree in zip(_ROC_QUANTITIES, trees, strict=True)
    }


@_over_coordinates
def _read_angulargrad(state: ScaleByAngularGradState, axes: norms.LeafAxes) -> Scalars:
    phi = jax.tree.leaves(state.angular_coefficient)
    mean = norms.mean(phi, axes)
    squares = map_coordinates(lambda x: (x - mean.astype(x.dtype)) ** 2, phi)
    spread = jnp.sqrt(norms.mean(squares, axes))
    return {"coefficient_mean": mean, "coefficient_std": spread}


def _read_curvature(state: TrackCurvatureState, axis_name: Any) -> Scalars:
    return {
        "along_path": state.path_curvature,
        "radius": state.radius,
        "angle": state.grad_angle,
    }


def _read_quasi_newton(state: QuasiNewtonState, axis_name: Any) -> Scalars:
    search = state.step_search
    phase = _array(search.phase)
    return {
        "converged": phase == Phase.CONVERGED,
        "stopped": (phase >= Phase.CONVERGED) | (phase == Phase.NON_FINITE_START),
        "grad_norm": search.best_grad_norm,
        "rejections": search.rejections,
        "surprises": search.surprises,
    }


def _read_gauss_newton(state: gauss_newton.GaussNewtonState, axis_name: Any) -> Scalars:
    phase, phases = _array(state.phase), gauss_newton.Phase
    return {
        "converged": (phase == phases.WITHIN_TOLERANCE) | (phase == phases.CONVERGED),
        "stopped": phase >= phases.WITHIN_TOLERANCE,
        "loss": _array(state.residual_norm) ** 2 / 2,
        "damping": state.damping,
        "evaluations": state.evaluations,
        "rejections": state.rejections,
    }


def _read_kronecker(state: ScaleByKroneckerState, axis_name: Any) -> Scalars:
    factors = jax.tree.leaves((state.row_factors, state.column_factors))
    drift, peak = _factor_statistics([factor for factor in factors if factor.ndim])
    return {
        "basis_drift": drift,
        "anisotropy": peak,
        "failed_refreshes": state.failed_refreshes,
    }


@jax.jit
def _factor_statistics(factors: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    drifts, peaks = [], []
    for factor in factors:
        diagonal = jnp.diagonal(factor, axis1=2, axis2=3)
        whole = jnp.sum(factor**2, (2, 3))
        drifts.append(
            safe_divide(jnp.maximum(whole - jnp.sum(diagonal**2, 2), 0), whole)
        )
        peaks.append(safe_divide(diagonal.max(2), diagonal.mean(2)))
    return norms.mean(drifts, None), norms.mean(peaks, None)


def _read_low_rank(state: ScaleByLowRankState, axis_name: Any) -> Scalars:
    return _damping_statistics([v for v in jax.tree.leaves(state.variances) if v.ndim])


@jax.jit
def _damping_statistics(variances: list[jax.Array]) -> Scalars:
    dampings = list(map(subspaces.damping, variances))
    decades = norms.mean([-jnp.log10(d.min(2)) for d in dampings], None)
    damped = [jnp.sum(d < _DAMPED, 2, d.dtype) for d in dampings]
    return {"anisotropy": 10**decades, "damped_directions": norms.mean(damped, None)}


_READERS: dict[type, tuple[str, Reader]] = {
    gauss_newton.GaussNewtonState: ("gauss_newton", _read_gauss_newton),
    ScaleByKroneckerState: ("kronecker", _read_kronecker),
    ScaleByLowRankState: ("low_rank", _read_low_rank),
    QuasiNewtonState: ("quasi_newton", _read_quasi_newton),
    ScaleByRocState: ("roc", _read_roc),
    ScaleByElementRocState: ("roc", _read_element_roc),
    ScaleByAngularGradState: ("angulargrad", _read_angulargrad),
    TrackCurvatureState: ("curvature", _read_curvature),
}

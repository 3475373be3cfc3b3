"""The covariance of a least-squares fit, from its Jacobian."""

import jax
import jax.numpy as jnp

from curvopt.core.forms import Leaves
from curvopt.optimizers.bounds import Bounds
from curvopt.optimizers.gauss_newton.losses import to_same_curvature
from curvopt.optimizers.gauss_newton.objective import Objective
from curvopt.optimizers.gauss_newton.residuals import Residuals
from curvopt.optimizers.gauss_newton.triangular import Triangular
from curvopt.solvers import derivatives


def covariance(
    objective: Objective, params: Leaves, bounds: Bounds | None, scaled: bool
) -> jax.Array:
    """(JᵀJ)⁻¹ and, if `scaled`, times the loss for each degree of freedom."""
    residuals = Residuals(objective, params)
    x = residuals.x
    pinned = jnp.zeros(x.shape, bool)
    if bounds is not None:
        pinned = jnp.equal(*(derivatives.spread(side, params) for side in bounds))
    fit = model = Triangular(residuals, pinned)
    if objective.loss != "linear":
        model = Triangular(Residuals(objective, params, to_same_curvature), pinned)
    free = derivatives.off_bounds(x, fit.gradient, bounds, params) & ~pinned

    # With columns of length 1, what counts as flat does not depend on the units.
    lengths = jnp.where(model.columns > 0, model.columns, 1)
    matrix = jnp.where(free, model.triangle / lengths, 0)
    held = jnp.diag(~free).astype(x.dtype)
    _, values, rows = jnp.linalg.svd(
        jnp.concatenate([matrix, held]), full_matrices=False
    )
    flat = values <= model.resolution * jnp.maximum(values[0], 1)
    inverses = jnp.where(flat, 0, 1 / jnp.where(flat, 1, values))
    # Rounding leaks each determined direction into the flat ones by about this much.
    leak = jnp.minimum(model.resolution * inverses.max(), 0.1 / x.size**0.5)
    undetermined = jnp.sum(flat[:, None] * rows**2, 0) > leak**2

    freedom = residuals.size - jnp.sum(~pinned)
    spread = 1 / model.unit
    if scaled:
        spread = (
            fit.norm / model.unit / jnp.sqrt(jnp.maximum(freedom, 1).astype(x.dtype))
        )
        undetermined |= freedom <= 0
    root = inverses[:, None] * rows * (spread / lengths)
    return derivatives.as_covariance(root.T @ root, free, undetermined)

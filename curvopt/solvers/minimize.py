"""`minimize`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from curvopt.core import checks, data
from curvopt.core.forms import Leaves
from curvopt.core.trees import Tree
from curvopt.core.vectors import Space
from curvopt.optimizers.bounds import Bounds, broadcast_bound
from curvopt.optimizers.quasi_newton.builder import Model, quasi_newton
from curvopt.optimizers.quasi_newton.search import Phase
from curvopt.solvers import cost, derivatives, driver, loop, problem
from curvopt.solvers.problem import Arrays
from curvopt.solvers.result import Result

# A pure function cannot change, so a stationary point needs no confirmation.
_ENDINGS = {
    Phase.CONFIRMING: "converged",
    Phase.CONVERGED: "converged",
    Phase.STALLED: "stalled",
    Phase.UNBOUNDED: "unbounded",
    Phase.NON_FINITE_START: "non_finite_start",
}


def minimize(
    fun: Callable[..., Any],
    params: Tree,
    *,
    args: tuple = (),
    bounds: Bounds | None = None,
    fixed: Tree = None,
    has_aux: bool = False,
    tolerance: ArrayLike | None = None,
    max_evaluations: int | None = None,
    covariance: bool = False,
    model: Model = "auto",
    memory: int | None = None,
    progress: bool = True,
) -> Result:
    """Descends to a stationary point of a smooth, deterministic loss.

    The params and the loss may be in any units. It works under `jit` and `vmap`. The
    result's `params`, `value` and `aux` have derivatives, by the implicit function
    theorem, with respect to `args`, `bounds`, fixed params and closed-over values.

    Args:
      fun: `fun(params, *args)` gives the loss. It must work under `jit`. Its matrix
        products are in full precision, unless you have chosen another.
      params: The start: any pytree. Integers become floats, unless they are fixed.
      args: Further arguments. New arrays of the same shapes need no new compilation.
      bounds: (lower, upper). Each is None, a scalar, or a prefix of the params tree
        that holds those or arrays. A dict of such pairs serves too, as do SciPy's
        forms for one vector. A start outside them is moved in.
      fixed: Such a prefix of booleans. What it marks keeps its starting value.
      has_aux: Whether `fun` gives (loss, aux).
      tolerance: A norm of the projected gradient at which to stop early. By default
        it goes on until the gradient is zero to within rounding.
      max_evaluations: Of the loss and its gradient. By default, 10,000.
      covariance: Whether to invert the Hessian, for at most 10,000 real params. That
        is their covariance if the loss is a negative log-likelihood.
      model: As for `quasi_newton`, but "auto" is dense only if the loss costs enough
        to be worth its matrix.
      memory: As for `quasi_newton`.
      progress: Whether a long eager run prints a line every few seconds, to stderr.

    Returns:
      The best point, and why it stopped. Check its `success`.

    Examples:
      >>> import curvopt, jax.numpy as jnp
      >>> loss = lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2
      >>> result = curvopt.minimize(loss, jnp.array([-1.2, 1.0]), bounds=(None, 0.75))
      >>> print(result.status, result.params.round(4))
      converged [0.75   0.5625]
    """
    if not callable(fun):
        raise TypeError(f"`fun` must be a function, and comes first; got {fun!r}.")
    args = data.checked_args(args)
    return driver.solve(
        _Minimization,
        _Options(bool(has_aux), model, memory),
        problem.split(params, (fun, args), bounds, fixed),
        tolerance=tolerance,
        max_evaluations=max_evaluations,
        covariance=covariance,
        progress=progress,
    )


class _Options(NamedTuple):
    has_aux: bool
    model: Model
    memory: int | None


class _Minimization(driver.Program):
    name = "minimize"

    def loss(self, free: Leaves, given: Leaves) -> tuple[jax.Array, Tree]:
        params, (fun, args) = self.form.joined(free, given)
        return _value_and_aux(fun(params, *args), self.options.has_aux)

    def initial(self, arrays: Arrays) -> tuple[Tree, Any]:
        state = self._optimizer(arrays).init(_packing(arrays.free)[0](arrays.free))
        return state.best_params, state

    def stepper(
        self, arrays: Arrays, tolerance: jax.Array, budget: jax.Array
    ) -> loop.Step:
        free, given, bounds = arrays
        pack, unpack = _packing(free)
        if bounds and pack is not list:
            lower, upper = (pack(list(map(broadcast_bound, b, free))) for b in bounds)
            bounds = lower, upper
        tx = self._optimizer(arrays, bounds=bounds, tolerance=tolerance)
        evaluate = jax.value_and_grad(self.traced_loss, has_aux=True)

        # A problem that has stopped stays at its best point, so vmap need not mask it.
        def step(run: loop.Run) -> loop.Run:
            outputs, grads = evaluate(unpack(run.params), given)
            grads = pack(optax.tree.conj(grads))
            updates, state = tx.update(grads, run.state, run.params, value=outputs[0])
            same = jax.tree.map(jnp.array_equal, run.params, state.best_params)
            is_best = jnp.stack(jax.tree.leaves(same)).all()
            return loop.Run(
                params=optax.apply_updates(run.params, updates),
                state=state,
                outputs=optax.tree.where(is_best, outputs, run.outputs),
                grad_norm=state.step_search.best_grad_norm,
                evaluations=run.evaluations + run.running,
                spent=state.count,
                status=run.status_at(state.step_search.phase, _ENDINGS),
            )

        return step

    def best(self, arrays: Arrays, run: loop.Run) -> Leaves:
        return _packing(arrays.free)[1](run.state.best_params)

    def covariance(self, arrays: Arrays, value: jax.Array) -> jax.Array:
        return derivatives.inverse_hessian(
            lambda free: self.traced_loss(free, arrays.given)[0],
            arrays.free,
            arrays.bounds,
        )

    def _optimizer(
        self, arrays: Arrays, **options: Any
    ) -> optax.GradientTransformationExtraArgs:
        _, model, memory = self.options
        size = Space(arrays.free, None).size
        if model == "auto":
            loss = jax.make_jaxpr(self.traced_loss)(arrays.free, arrays.given)
            model = cost.model_for(size, loss.jaxpr)
        if model == "dense" and memory is None:
            memory = cost.dense_start(size)
        return quasi_newton(model=model, memory=memory, **options)


def _packing(free: Leaves) -> tuple[Callable, Callable]:
    """Joins small leaves and parts them again, so that the loop carries few arrays.

    Leaves of several dtypes stay apart, since each is rounded in its own way.
    """
    space = Space(free, None)
    if any(leaf.dtype != space.dtype for leaf in free):
        return list, list
    return space.pack, lambda vector: space.unpack(vector, like=free)


def _value_and_aux(output: Any, has_aux: bool) -> tuple[jax.Array, Tree]:
    """Checks what the user's loss gave."""
    if has_aux and not (isinstance(output, (tuple, list)) and len(output) == 2):
        raise TypeError(f"With `has_aux`, `fun` must give (loss, aux); got {output!r}.")
    value, aux = output if has_aux else (output, None)
    meaning = "a function to one real number, or with `has_aux` to (loss, aux)"
    checks.check_scalar("fun", value, jnp.floating, meaning)
    return value, aux

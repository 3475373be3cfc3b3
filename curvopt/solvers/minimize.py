"""`minimize`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from curvopt.core import checks
from curvopt.core.precision import at_full_precision
from curvopt.core.trees import Tree, with_leaves
from curvopt.core.vectors import Space
from curvopt.optimizers.bounds import Bounds, broadcast_bound, moved_inside
from curvopt.optimizers.quasi_newton.builder import Model, quasi_newton
from curvopt.solvers import cost, derivatives, loop, problem
from curvopt.solvers.problem import Arrays, Form, Leaves
from curvopt.solvers.result import Result, Status
from curvopt.solvers.reuse import reused

MAX_EVALUATIONS = 10_000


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
        that holds those or arrays. A start outside them is moved in.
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
    if not isinstance(args, tuple):
        raise TypeError("`args` must be a tuple. For one argument, write `args=(x,)`.")
    budget = MAX_EVALUATIONS if max_evaluations is None else max_evaluations
    if not isinstance(budget, jax.core.Tracer):
        checks.check_count("max_evaluations", budget, least=1, hint="")
        budget = min(int(budget), np.iinfo(np.int32).max)
    tolerance = 0.0 if tolerance is None else tolerance
    checks.check_non_negative(tolerance=tolerance)
    arrays, form = problem.split(fun, params, args, bounds, fixed)
    if covariance:
        _check_invertible(form.joined(*arrays[:2])[0])

    options = bool(has_aux), bool(covariance), model, memory
    build = functools.partial(_Program, form, *options)
    with reused(build, form=(form, options), reads=form.static) as program:
        advance = functools.partial(program.advance, arrays, tolerance)
        run = loop.finish(advance, program.start(arrays), budget, progress)
        result = program.result(arrays, run)
    best = form.joined(result.params, arrays.given)[0]
    if not covariance:
        return result._replace(params=best)
    matrix, errors = _over_all_params(result.covariance, best, form)
    return result._replace(params=best, covariance=matrix, standard_errors=errors)


class _Program:
    """The compiled parts of a call, whose results hold only the free leaves."""

    def __init__(
        self,
        form: Form,
        has_aux: bool,
        covariance: bool,
        model: Model,
        memory: int | None,
    ) -> None:
        self._form, self._has_aux, self._covariance = form, has_aux, covariance
        self._model, self._memory = model, memory
        self._traced_loss = jax.jit(self._loss)
        self.start = jax.jit(at_full_precision(self._start))
        self.advance = jax.jit(at_full_precision(self._advance))
        self.result = jax.jit(at_full_precision(self._result))

    def _loss(self, free: Leaves, given: Leaves) -> tuple[jax.Array, Tree]:
        params, fun, args = self._form.joined(free, given)
        return problem.value_and_aux(fun(params, *args), self._has_aux)

    def _optimizer(
        self, arrays: Arrays, **options: Any
    ) -> optax.GradientTransformationExtraArgs:
        free, model, memory = _strong(arrays.free), self._model, self._memory
        size = Space(free, None).size
        if model == "auto":
            loss = jax.make_jaxpr(self._traced_loss)(free, arrays.given)
            model = cost.model_for(size, loss.jaxpr)
        if model == "dense" and memory is None:
            memory = cost.dense_start(size)
        return quasi_newton(model=model, memory=memory, **options)

    def _closed(self, arrays: Arrays) -> tuple[derivatives.Objective, list]:
        """The loss with all that it could be differentiated by as explicit inputs."""
        return jax.closure_convert(
            lambda free: self._traced_loss(free, arrays.given), _strong(arrays.free)
        )

    def _start(self, arrays: Arrays) -> loop.Run:
        free, bounds = jax.lax.stop_gradient((arrays.free, arrays.bounds))
        valid = jnp.array(True)
        for lower, upper in zip(*bounds or (), strict=True):
            valid &= jnp.all((lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf))
        free = _strong(optax.tree.where(valid, moved_inside(free, bounds), free))
        outputs = jax.eval_shape(self._traced_loss, free, arrays.given)
        return loop.start(
            self._optimizer(arrays), problem.packing(free)[0](free), outputs, valid
        )

    def _advance(
        self, arrays: Arrays, tolerance: jax.Array, run: loop.Run, until: jax.Array
    ) -> loop.Run:
        objective, inputs = self._closed(arrays)
        free, bounds, inputs, tolerance = jax.lax.stop_gradient(
            (_strong(arrays.free), arrays.bounds, inputs, tolerance)
        )
        pack, unpack = problem.packing(free)
        if bounds and pack is not list:
            lower, upper = (pack(list(map(broadcast_bound, b, free))) for b in bounds)
            bounds = lower, upper
        tx = self._optimizer(arrays, bounds=bounds, tolerance=tolerance)

        def evaluate(x: Leaves) -> tuple:
            outputs, grads = jax.value_and_grad(objective, has_aux=True)(
                unpack(x), *inputs
            )
            return outputs, pack(optax.tree.conj(grads))

        return loop.advance(tx, evaluate, run, until)

    def _result(self, arrays: Arrays, run: loop.Run) -> Result:
        objective, inputs = self._closed(arrays)
        state = run.state
        _, unpack = problem.packing(jax.lax.stop_gradient(_strong(arrays.free)))
        solution = derivatives.Solution(unpack(state.best_params), run.outputs)
        best, (value, aux) = derivatives.implicit(
            objective, solution, inputs, arrays.bounds
        )
        matrix = None
        if self._covariance:
            matrix = derivatives.covariance(
                lambda x: objective(x, *inputs)[0], best, arrays.bounds
            )
        norm = state.step_search.best_grad_norm
        return Result(
            best, value, Status(run.status), run.evaluations, norm, aux, matrix
        )


def _strong(leaves: Leaves) -> Leaves:
    return [jnp.asarray(leaf, leaf.dtype) for leaf in leaves]


def _check_invertible(params: Tree) -> None:
    leaves = list(filter(problem.is_number, jax.tree.leaves(params)))
    if any(map(jnp.iscomplexobj, leaves)):
        raise ValueError(
            "`covariance` needs real params. Split each complex one in two."
        )
    if (size := sum(map(np.size, leaves))) > derivatives.COVARIANCE_AT_MOST:
        raise ValueError(
            f"`covariance` takes at most {derivatives.COVARIANCE_AT_MOST:,} params, "
            f"and these are {size:,}. Pass those that are fixed through `args`."
        )


def _over_all_params(matrix: Any, params: Tree, form: Form) -> tuple[jax.Array, Tree]:
    """The covariance with zeros for fixed leaves, and the standard errors as a tree."""
    leaves = jax.tree.leaves(params)
    sizes = [np.size(leaf) if problem.is_number(leaf) else 0 for leaf in leaves]
    places = np.flatnonzero(
        np.repeat(np.array(form.roles[: len(sizes)]) == "free", sizes)
    )
    whole = (
        jnp.zeros((sum(sizes),) * 2, matrix.dtype)
        .at[np.ix_(places, places)]
        .set(matrix)
    )
    pieces = jnp.split(
        jnp.sqrt(jnp.diag(whole)), list(itertools.accumulate(sizes))[:-1]
    )
    errors = (
        piece.reshape(np.shape(leaf)) if problem.is_number(leaf) else None
        for piece, leaf in zip(pieces, leaves, strict=True)
    )
    return whole, with_leaves(params, errors)

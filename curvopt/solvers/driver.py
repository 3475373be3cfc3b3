"""What `minimize` and `least_squares` share: from a user's call to its result."""

import abc
import functools
import math
from collections.abc import Hashable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from curvopt.core import checks, tracing
from curvopt.core.forms import Form, Leaves
from curvopt.core.precision import at_full_precision
from curvopt.core.reuse import reused
from curvopt.core.trees import Tree, with_leaves
from curvopt.optimizers.bounds import moved_inside
from curvopt.solvers import derivatives, loop, problem
from curvopt.solvers.problem import Arrays
from curvopt.solvers.result import Result, Status

MAX_EVALUATIONS = 10_000
_NOT_TRACEABLE = (
    "curvopt differentiates your function, so write it with jax.numpy, not NumPy. "
    "Pass a table's columns through `args` or `data`, or call their `to_numpy()`."
)


class Program(abc.ABC):
    """The compiled parts of a call, whose results hold only the free leaves."""

    name: ClassVar[str]
    # Under vmap on a CPU. By default, all.
    members_at_once: ClassVar[int | None] = None

    def __init__(self, form: Form, covariance: bool, options: Any) -> None:
        self.form, self.options, self._wants_covariance = form, options, covariance
        self.traced_loss = jax.jit(self.loss)
        self.start = jax.jit(at_full_precision(self._start))
        self.advance = jax.jit(at_full_precision(self._advance))
        self.result = jax.jit(at_full_precision(self._result))

    @abc.abstractmethod
    def loss(self, free: Leaves, given: Leaves) -> tuple[jax.Array, Tree]:
        """The loss and its aux."""

    @abc.abstractmethod
    def initial(self, arrays: Arrays) -> tuple[Tree, Any]:
        """The params in the form that the loop carries, and the optimizer's state."""

    @abc.abstractmethod
    def stepper(
        self, arrays: Arrays, tolerance: jax.Array, budget: jax.Array
    ) -> loop.Step:
        """One update of the optimizer."""

    @abc.abstractmethod
    def best(self, arrays: Arrays, run: loop.Run) -> Leaves:
        """The free leaves of the best point."""

    @abc.abstractmethod
    def covariance(self, arrays: Arrays, value: jax.Array) -> jax.Array:
        """Of the free leaves of `arrays`, which are the best ones."""

    def jacobians(self, run: loop.Run) -> jax.Array | None:
        """How many were taken, if any."""
        return None

    def _start(self, arrays: Arrays) -> loop.Run:
        free, bounds = jax.lax.stop_gradient((arrays.free, arrays.bounds))
        valid = jnp.array(True)
        for lower, upper in zip(*bounds or (), strict=True):
            valid &= jnp.all((lower <= upper) & (lower < jnp.inf) & (upper > -jnp.inf))
        free = _strong(optax.tree.where(valid, moved_inside(free, bounds), free))
        outputs = jax.eval_shape(self.traced_loss, free, arrays.given)
        return loop.start(*self.initial(arrays._replace(free=free)), outputs, valid)

    def _advance(
        self,
        arrays: Arrays,
        tolerance: jax.Array,
        budget: jax.Array,
        run: loop.Run,
        until: jax.Array,
    ) -> loop.Run:
        arrays = arrays._replace(free=_strong(arrays.free))

        def advance() -> loop.Run:
            return loop.advance(self.stepper(arrays, tolerance, budget), run, until)

        return tracing.undifferentiated(
            lambda: tracing.in_small_batches(advance, self.members_at_once)
        )

    def _result(self, arrays: Arrays, run: loop.Run) -> Result:
        arrays = arrays._replace(free=jax.lax.stop_gradient(_strong(arrays.free)))
        objective, inputs = tracing.closure_converted(
            lambda free: self.traced_loss(free, arrays.given), arrays.free
        )
        solution = derivatives.Solution(self.best(arrays, run), run.outputs)
        best, (value, aux) = derivatives.implicit(
            objective, solution, inputs, arrays.bounds
        )
        matrix = None
        if self._wants_covariance:
            matrix = self.covariance(arrays._replace(free=best), value)
        status, jacobians = Status(run.status), self.jacobians(run)
        return Result(
            best,
            value,
            status,
            run.evaluations,
            run.grad_norm,
            aux,
            matrix,
            None,
            jacobians,
        )


def solve(
    kind: type[Program],
    options: Hashable,
    call: tuple[Arrays, Form],
    *,
    tolerance: ArrayLike | None,
    max_evaluations: int | None,
    covariance: bool,
    progress: bool,
) -> Result:
    """Runs a program to its end. `options` are those that it is compiled for."""
    arrays, form = call
    budget = MAX_EVALUATIONS if max_evaluations is None else max_evaluations
    if not isinstance(budget, jax.core.Tracer):
        checks.check_count("max_evaluations", budget, least=1, hint="")
        budget = min(int(budget), np.iinfo(np.int32).max)
    tolerance = 0.0 if tolerance is None else tolerance
    checks.check_non_negative(tolerance=tolerance)
    if covariance:
        _check_invertible(form.joined(*arrays[:2])[0])

    key = form, bool(covariance), options
    with reused(lambda: kind(*key), form=(kind, key), reads=form.static) as program:
        advance = functools.partial(program.advance, arrays, tolerance, budget)
        try:
            run = program.start(arrays)
        except jax.errors.TracerArrayConversionError as error:
            error.add_note(_NOT_TRACEABLE)
            raise
        run = loop.finish(advance, run, budget, kind.name if progress else None)
        result = program.result(arrays, run)
    best = form.joined(result.params, arrays.given)[0]
    if not covariance:
        return result._replace(params=best)
    matrix, errors = _over_all_params(result.covariance, best, form)
    return result._replace(params=best, covariance=matrix, standard_errors=errors)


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
    shapes = tuple(np.shape(x) if problem.is_number(x) else None for x in leaves)
    whole, errors = _spread(matrix, shapes, form.roles[: len(leaves)])
    return whole, with_leaves(params, errors)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _spread(matrix: jax.Array, shapes: tuple, roles: tuple) -> tuple[jax.Array, list]:
    sizes = [0 if shape is None else math.prod(shape) for shape in shapes]
    places = np.flatnonzero(np.repeat(np.array(roles) == "free", sizes))
    whole = jnp.zeros((sum(sizes),) * 2, matrix.dtype)
    whole = whole.at[np.ix_(places, places)].set(matrix)
    roots = jnp.sqrt(jnp.diag(whole))
    return whole, [
        None if shape is None else piece.reshape(shape)
        for piece, shape in zip(jax.lax.split(roots, sizes), shapes, strict=True)
    ]

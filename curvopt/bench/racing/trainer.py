"""The training loop. It compiles once for all rates, lengths and seeds."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import ScheduleFreeState
from optax.tree import size

from curvopt import GaussNewtonState, QuasiNewtonState
from curvopt.bench.racing import schedule
from curvopt.bench.racing.problem import Batches, Contestant, Problem
from curvopt.core.trees import Tree, nodes_of

# A plain function's step costs far less than a call from Python, so many share one.
# A network's does not, and on a CPU convolutions are slow inside a compiled loop.
_PLAIN_STRETCH, _NETWORK_STRETCH = 2000, 50


class Stretch(NamedTuple):
    """Consecutive steps of a run.

    Attributes:
      params: After its last step. The next stretch reuses their memory.
      state: The optimizer's, likewise.
      losses: The training loss before each step, or in a fit at each evaluation.
      watched: What `watch` gave at each step, stacked.
    """

    params: Tree
    state: optax.OptState
    losses: np.ndarray
    watched: Tree = None

    @property
    def answer(self) -> Tree:
        """The params to judge, where an optimizer steps to others."""
        whole = size(self.params)
        for node in nodes_of(self.state, QuasiNewtonState, ScheduleFreeState):
            match node:
                case QuasiNewtonState(best_params=best) if size(best) == whole:
                    return best
                case ScheduleFreeState(z=z) if size(z) == whole:
                    return optax.contrib.schedule_free_eval_params(node, self.params)
        return self.params


# A run from the start, given its peak rate, its length and its seed.
Loop = Callable[[float, int, int], Iterator[Stretch]]


def optax_step(
    tx: Any,
    loss: Callable,
    params: Tree,
    state: Tree,
    noisy: bool = True,
    **extra_args: Any,
) -> tuple:
    """The next params and state, and the loss before. `tx` is offered every extra."""
    # On a full batch, a line search has already evaluated the point that it chose.
    if not noisy and (searches := nodes_of(state, optax.ScaleByZoomLinesearchState)):
        value, grads = optax.value_and_grad_from_state(loss)(params, state=searches[0])
    else:
        value, grads = jax.value_and_grad(loss)(params)
    grads = optax.tree.conj(grads)
    updates, state = optax.with_extra_args_support(tx).update(
        grads, state, params, value=value, grad=grads, value_fn=loss, **extra_args
    )
    return (optax.apply_updates(params, updates), state), value


def step_on(problem: Problem, tx: Any, batch: Tree, params: Tree, state: Tree) -> tuple:
    """`optax_step` on one of a problem's batches."""
    extra = {}
    if (residuals := problem.residuals) and nodes_of(state, GaussNewtonState):
        extra["residual_fn"] = lambda params: residuals(params, batch)
    return optax_step(
        tx, lambda p: problem.loss(p, batch), params, state, problem.noisy, **extra
    )


def stretch_steps(problem: Problem) -> int:
    """The steps between looks at a run's progress, of which it gets at least ten."""
    most = _PLAIN_STRETCH if problem.train is None else _NETWORK_STRETCH
    return min(most, math.ceil(problem.steps / 10))


def trainer(
    problem: Problem,
    contestant: Contestant,
    watch: Callable[[Tree, Any], Tree] = lambda params, state: None,
) -> Loop:
    """`watch` maps each step's params and new optimizer state to arrays to record."""
    train, length = problem.train, stretch_steps(problem)
    init = jax.jit(optimizer(problem, contestant, 1.0, 1).init)

    def step(carry: Any, setting: Any, data: Tree = None, rows: Any = None) -> Any:
        batch = data if rows is None else jax.tree.map(lambda x: x[rows], data)
        tx = optimizer(problem, contestant, *setting)
        moved, loss = step_on(problem, tx, batch, *carry)
        return moved, (loss, watch(carry[0], moved[1]))

    def steps(carry: Any, setting: Any, count: int) -> Any:
        def step_and_record(i: jax.Array, loop: Any) -> Any:
            carry, record = step(loop[0], setting)
            return carry, jax.tree.map(lambda a, x: a.at[i].set(x), loop[1], record)

        # Not a scan, whose length would be compiled in.
        record = jax.eval_shape(step, carry, setting)[1]
        blank = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), record)
        return jax.lax.fori_loop(0, count, step_and_record, (carry, blank))

    jitted = jax.jit(steps if train is None else step, donate_argnums=0)

    def advance(carry: Any, setting: Any, order: np.ndarray) -> Any:
        if train is None:
            carry, stacked = jitted(carry, setting, len(order))
            return carry, jax.tree.map(lambda x: np.asarray(x)[: len(order)], stacked)
        records = []
        for rows in order:
            data = [train[rows[0]]] if isinstance(train, Batches) else [train, rows]
            carry, record = jitted(carry, setting, *data)
            records.append(record)
        return carry, jax.tree.map(lambda *rows: np.stack(rows), *records)

    def run(rate: float, steps: int, seed: int) -> Iterator[Stretch]:
        params = jax.tree.map(jnp.array, problem.init(seed))
        carry, setting = (params, init(params)), (jnp.asarray(rate), jnp.asarray(steps))
        for order in np.split(problem.order(seed, steps), range(length, steps, length)):
            carry, records = advance(carry, setting, order)
            yield Stretch(*carry, *records)

    return run


def optimizer(problem: Problem, contestant: Contestant, rate: Any, steps: Any) -> Any:
    """The contestant's transformation, with the schedule set for a run's length."""
    shape = schedule.multiplier if problem.scheduled else lambda *_: 1.0
    return contestant.build(lambda count: rate * shape(count, steps))

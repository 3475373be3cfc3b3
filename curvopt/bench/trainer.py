"""The one training loop. It compiles once for all rates, lengths and seeds."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import ScheduleFreeState
from optax.tree import size

from curvopt import QuasiNewtonState
from curvopt.bench.problem import Batches, Contestant, Problem
from curvopt.core.trees import Tree, nodes_of


class Stretch(NamedTuple):
    """Consecutive steps of a run.

    Attributes:
      params: After its last step. The next stretch reuses their memory.
      state: The optimizer's, likewise.
      losses: The training loss before each step.
      watched: What `watch` gave at each step, stacked.
    """

    params: Tree
    state: optax.OptState
    losses: np.ndarray
    watched: Tree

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


class Trainer:
    """Runs one contestant on one problem.

    Args:
      problem: What to minimise.
      contestant: What to minimise it with.
      watch: Maps each step's params and new optimizer state to arrays to record.
    """

    def __init__(
        self,
        problem: Problem,
        contestant: Contestant,
        watch: Callable[[Tree, Any], Tree] = lambda params, state: None,
    ) -> None:
        self.problem = problem
        self._contestant = contestant
        self._watch = watch
        self._init_state = jax.jit(self._optimizer(1.0, 1).init)
        # A plain function's step costs far less than a call from Python. A
        # network's does not, and on a CPU convolutions are slow inside a loop.
        plain = problem.train is None
        self.stretch_steps = min(2000 if plain else 50, math.ceil(problem.steps / 10))
        self._advance = self._compiled_loop if plain else self._python_loop
        self._jitted = jax.jit(self._loop if plain else self._step, donate_argnums=0)

    def run(self, rate: float, steps: int, seed: int) -> Iterator[Stretch]:
        """Trains from the start, with the schedule set for `steps` steps."""
        params = jax.tree.map(jnp.array, self.problem.init(seed))
        carry = params, self._init_state(params)
        schedule = jnp.asarray(rate), jnp.asarray(steps)
        order = self.problem.order(seed, steps)
        for start in range(0, steps, self.stretch_steps):
            indices = order[start : start + self.stretch_steps]
            carry, records = self._advance(carry, indices, schedule)
            yield Stretch(carry[0], carry[1], *records)

    def _optimizer(self, rate: Any, steps: Any) -> optax.GradientTransformation:
        schedule = self.problem.schedule
        tx = self._contestant.build(lambda count: rate * schedule(count, steps))
        return optax.with_extra_args_support(tx)

    def _step(self, carry: Any, train: Tree, indices: Any, schedule: Any) -> Any:
        params, state = carry
        batch = train if indices is None else jax.tree.map(lambda x: x[indices], train)

        def loss_of(params: Tree) -> jax.Array:
            return self.problem.loss(params, batch)

        loss, grads = jax.value_and_grad(loss_of)(params)
        grads = optax.tree.conj(grads)
        updates, state = self._optimizer(*schedule).update(
            grads, state, params, value=loss, grad=grads, value_fn=loss_of
        )
        record = loss, self._watch(params, state)
        return (optax.apply_updates(params, updates), state), record

    def _python_loop(self, carry: Any, order: np.ndarray, schedule: Any) -> Any:
        records, train = [], self.problem.train
        for indices in order:
            data = (
                (train[indices[0]], None)
                if isinstance(train, Batches)
                else (train, indices)
            )
            carry, record = self._jitted(carry, *data, schedule)
            records.append(record)
        return carry, jax.tree.map(lambda *rows: np.stack(rows), *records)

    def _compiled_loop(self, carry: Any, order: np.ndarray, schedule: Any) -> Any:
        carry, records = self._jitted(carry, len(order), schedule)
        return carry, jax.tree.map(lambda rows: np.asarray(rows)[: len(order)], records)

    def _loop(self, carry: Any, count: int, schedule: Any) -> Any:
        step = functools.partial(
            self._step, train=None, indices=None, schedule=schedule
        )

        def step_and_record(i: jax.Array, loop: Any) -> Any:
            carry, record = step(loop[0])
            return carry, jax.tree.map(lambda a, x: a.at[i].set(x), loop[1], record)

        # Not a scan, whose length would be compiled in.
        records = jax.tree.map(
            lambda x: jnp.zeros((self.stretch_steps, *x.shape), x.dtype),
            jax.eval_shape(step, carry)[1],
        )
        return jax.lax.fori_loop(0, count, step_and_record, (carry, records))

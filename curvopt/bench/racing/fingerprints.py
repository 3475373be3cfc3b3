"""What a user's trials depend on, so that `compare` resumes only the same race."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from curvopt.bench.racing import trainer
from curvopt.bench.racing.problem import Batches, Contestant
from curvopt.bench.racing.runner import Runner
from curvopt.core.trees import Tree


def of_race(runner: Runner, field: Iterable[Contestant], seeds: Sequence[int]) -> dict:
    """Digests of the arrays and of the compiled programs, by the user's names."""
    problem = runner.problem
    train, params = problem.train, problem.init(0)
    listed = isinstance(train, Batches)
    batch = (
        train[0] if listed else jax.tree.map(lambda x: x[: problem.batch_size], train)
    )
    held_out = [list(batches) for batches in problem.held_out.values()]

    def program(function: Callable, *arguments: Any) -> str:
        traced = jax.jit(function).trace(params, *arguments)
        return _digest([traced.lower().as_text().encode(), traced.jaxpr.consts])

    def first_step(contestant: Contestant) -> str:
        def step(params: Tree, batch: Tree, rate: float) -> Any:
            tx = trainer.optimizer(problem, contestant, rate, problem.steps)
            return trainer.step_on(problem, tx, batch, params, tx.init(params))

        return program(step, batch, 1.0)

    batches = batch, *(batches[0] for batches in held_out)
    return {
        "steps": problem.steps,
        "seeds": len(seeds),
        "params": _digest([problem.init(seed) for seed in seeds]),
        "data": _digest([list(train) if listed else train, held_out]),
        "loss": _digest([program(problem.loss, batch) for batch in batches]),
        # A callback's code is no part of the program.
        "initial loss": f"{runner.untrained('test', 0)['loss']:.5g}",
        **{f"optimizer {c.name!r}": first_step(c) for c in field},
    }


def _digest(tree: Tree) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for path, leaf in jax.tree.leaves_with_path(tree):
        is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        digest.update(f"{path} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()

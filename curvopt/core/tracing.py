"""What a user's function is made of, and how it meets JAX's transformations."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from curvopt.core import sharding
from curvopt.core.trees import Tree, with_leaves


def undifferentiated(function: Callable[[], Tree]) -> Tree:
    """`function()`, with the gradient stopped at everything that it closes over."""
    closed, inputs = jax.closure_convert(function)
    return closed(*jax.lax.stop_gradient(inputs))


def in_small_batches(function: Callable[[], Tree], size: int | None) -> Tree:
    """`function()`, for which `vmap` on one CPU takes `size` members at a time.

    A batched loop runs until its slowest member ends, which then delays only a few.
    """
    if size is None:
        return function()
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()

    def closed(inputs: list) -> list:
        return jax.core.eval_jaxpr(traced.jaxpr, inputs)

    def batched_rule(members: int, batched: list, inputs: list) -> tuple[list, list]:
        [varies], whole = batched, jax.default_backend() != "cpu" or members <= size
        own = list(itertools.compress(inputs, varies))

        def member(own: list) -> list:
            mine = iter(own)
            return closed(
                [next(mine) if v else x for x, v in zip(inputs, varies, strict=True)]
            )

        if whole or any(map(sharding.on_several_devices, own)):
            found = jax.vmap(member, axis_size=members)(own)
        else:
            # The last member fills the last batch, which spares a second compilation.
            places = np.minimum(np.arange(members + -members % size), members - 1)
            found = jax.lax.map(
                lambda i: member([x[i] for x in own]), places, batch_size=size
            )
            found = [x[:members] for x in found]
        return found, [True] * len(found)

    mapped = jax.custom_batching.custom_vmap(closed)
    mapped.def_vmap(batched_rule)
    return with_leaves(shapes, mapped(list(traced.consts)))


def inner_jaxprs(equation: Any) -> list:
    """The bodies of a loop, a branch or a call."""
    return [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]


def primitives(jaxpr: Any) -> set[str]:
    """The names of all its operations, at any depth."""
    inner = {id(x): x for equation in jaxpr.eqns for x in inner_jaxprs(equation)}
    own = {equation.primitive.name for equation in jaxpr.eqns}
    return own.union(*map(primitives, inner.values()))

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


def closure_converted(function: Callable, example: Tree) -> tuple[Callable, list]:
    """As `jax.closure_convert`, which leaves integers and booleans in the closure."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(example)
    jaxpr = traced.jaxpr

    def closed(argument: Tree, *inputs: Any) -> Tree:
        found = jax.core.eval_jaxpr(jaxpr, inputs, *jax.tree.leaves(argument))
        return with_leaves(shapes, found)

    return closed, list(traced.consts)


def in_small_batches(function: Callable[[], Tree], size: int | None) -> Tree:
    """`function()`, for which `vmap` on one CPU takes `size` members at a time.

    A batched loop runs until its slowest member ends, which then delays only a few.
    """
    if size is None:
        return function()
    converted, closed_over = closure_converted(lambda _: function(), None)

    def closed(inputs: list) -> Tree:
        return converted(None, *inputs)

    def batched_rule(members: int, batched: list, inputs: list) -> tuple[Tree, Tree]:
        [varies], whole = batched, jax.default_backend() != "cpu" or members <= size
        own = list(itertools.compress(inputs, varies))

        def member(own: list) -> Tree:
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
            found = jax.tree.map(lambda x: x[:members], found)
        return found, jax.tree.map(lambda _: True, found)

    mapped = jax.custom_batching.custom_vmap(closed)
    mapped.def_vmap(batched_rule)
    return mapped(closed_over)


def inner_jaxprs(equation: Any) -> list:
    """The bodies of a loop, a branch or a call."""
    return [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]


def primitives(jaxpr: Any) -> set[str]:
    """The names of all its operations, at any depth."""
    inner = {id(x): x for equation in jaxpr.eqns for x in inner_jaxprs(equation)}
    own = {equation.primitive.name for equation in jaxpr.eqns}
    return own.union(*map(primitives, inner.values()))

"""Small loops and trees that many tests share."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax


def random_tree(shapes, seed=0, dtype=float):
    """Normal leaves for a tree of shapes."""
    rng = np.random.default_rng(seed)

    def draw(shape):
        values = rng.standard_normal(shape)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            values = values + 1j * rng.standard_normal(shape)
        return jnp.asarray(values, dtype)

    return jax.tree.map(draw, shapes, is_leaf=lambda node: type(node) is tuple)


def flat(tree):
    """All real coordinates as one float64 vector."""
    leaves = [np.ravel(leaf) for leaf in jax.tree.leaves(tree)]
    parts = [x.view(x.real.dtype) if np.iscomplexobj(x) else x for x in leaves]
    return np.concatenate([part.astype(np.float64) for part in parts])


def bowl(params):
    """A convex loss with curvature between 0.5 and 2, where ROC does not clip."""
    squares = [jnp.abs(leaf - 1) ** 2 for leaf in jax.tree.leaves(params)]
    return sum(jnp.sum(s / 4 + 1.5 * jnp.sqrt(1 + s)) for s in squares)


def bowl_grads(params):
    return optax.tree.conj(jax.grad(bowl)(params))


def taking_value(tx):
    """Optax would wrap `MultiSteps` too, and drop the arguments that it forwards."""
    plain = type(tx) is optax.GradientTransformation
    return optax.with_extra_args_support(tx) if plain else tx


def stepper(tx, gradient=bowl_grads, loss=bowl, **extra):
    """One training step, from (params, state) to (params, state)."""
    tx = taking_value(tx)

    def step(params, state):
        updates, state = tx.update(
            gradient(params), state, params, value=loss(params), **extra
        )
        return optax.apply_updates(params, updates), state

    return step


def repeat(step, params, state, steps):
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def train(tx, params, steps=5, gradient=bowl_grads):
    """The params and state after some jitted steps."""
    return repeat(jax.jit(stepper(tx, gradient)), params, tx.init(params), steps)


def feed(tx, pairs):
    """The updates for given (params, grads) pairs, and the last state."""
    state, all_updates = tx.init(pairs[0][0]), []
    tx = taking_value(tx)
    for step, (params, grads) in enumerate(pairs):
        updates, state = tx.update(grads, state, params, value=-float(step))
        all_updates.append(updates)
    return all_updates, state


def directions_of(build, gradients, **options):
    """The jitted updates of a `scale_by_x` for given gradients, and the last state."""
    tx = build(**options)
    state, results, update = tx.init(gradients[0]), [], jax.jit(tx.update)
    for grads in gradients:
        result, state = update(grads, state)
        results.append(result)
    return results, state


def collectives(compiled):
    """The kind and result shapes of each collective in a compiled program."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text())
    return [(kind, re.findall(r"\[([\d,]*)\]", shapes)) for shapes, kind in found]


def message_sizes(compiled):
    """How many numbers each result of a collective holds."""
    shapes = [shape for _, shapes in collectives(compiled) for shape in shapes]
    return [math.prod(int(n) for n in shape.split(",") if n) for shape in shapes]


def traffic(compiled):
    """How many numbers a device receives in a compiled program."""
    return sum(message_sizes(compiled))

"""The curvature models against their textbook, dense forms."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from curvopt.core.vectors import Space
from curvopt.optimizers.quasi_newton import dense, limited, scaling

pytestmark = pytest.mark.usefixtures("x64")
SIZE = 7


def positive_definite(rng, size=SIZE):
    root = rng.standard_normal((size, size))
    return root @ root.T + np.eye(size)


def literal_diagonal(d, s, y, judges):
    b = (y @ (d * y)) / (y @ s) / d
    scalar = (s @ s) / (s @ (b * s))
    d = 1 / (b - (b * s) ** 2 / (s @ (b * s)) + y**2 / (y @ s))
    moves, responses = sum(np.square([p, q]) / (p @ q) for p, q in [*judges, (s, y)])
    d *= np.clip(np.sqrt(moves / responses) / d, 1, 256) ** 0.25
    return np.sqrt(d * scalar) if scalar * (y @ y) < 2 * (s @ y) else d


def literal_inverse(d, pairs):
    h = np.diag(d)
    for s, y in pairs:
        v = np.eye(SIZE) - np.outer(y, s) / (s @ y)
        h = v.T @ h @ v + np.outer(s, s) / (s @ y)
    return h


def literal_broyden(matrix, s, y):
    hy = matrix @ y
    b, h = s @ np.linalg.solve(matrix, s) / (s @ y), y @ hy / (s @ y)
    a = b * h - 1
    rho = min(1, h * (1 - np.sqrt(a / (1 + a))))
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma = 1 + a * theta
    ratio = 1 / b if b > 0.5 else (2 * b) ** -0.25
    ratio = min(ratio, 1) if b > 0.5 else ratio
    spread = sigma ** (1 / (1 - len(s)))
    tau = min(ratio * spread, sigma) if theta <= 0 else ratio * min(spread, 1 / theta)
    v = s / (s @ y) - hy / (y @ hy)
    kept = matrix - np.outer(hy, hy) / (y @ hy)
    kept += (1 - theta) / sigma * (y @ hy) * np.outer(v, v)
    return kept / tau + np.outer(s, s) / (s @ y)


def learner(memory, size=SIZE):
    """Models with a diagonal of ones, and a function that teaches them a pair."""
    zeros = jnp.zeros(size)
    space = Space(zeros, None, whole=True)
    start = limited.packed(limited.init(zeros, memory, jnp.zeros(())), space)

    @jax.jit
    def learn(model, s, y):
        pair = limited.Pair([s], [y], s @ y)
        diagonal = scaling.learned(model, space, pair, [y], True)
        entry = limited.Entry.of(model, space, pair)
        model = limited.learn(model._replace(diagonal=diagonal), entry, True)
        return model, dense.from_pairs(model, space)

    return start._replace(diagonal=[zeros + 1]), learn, space


@pytest.mark.parametrize("one_quadratic", [True, False])
def test_the_ring_is_bfgs_over_its_latest_pairs(one_quadratic):
    rng, (model, learn, _) = np.random.default_rng(0), learner(memory=3)
    hessian, pairs, d = positive_definite(rng), [], np.ones(SIZE)
    for _ in range(11):
        s = rng.standard_normal(SIZE)
        y = (hessian if one_quadratic else positive_definite(rng)) @ s
        model, matrix = learn(model, s, y)
        d = literal_diagonal(d, s, y, pairs[-1:])
        if pairs:
            p, q = pairs[-1]
            if (s @ q - y @ p) ** 2 < 0.01 * (p @ q) * (s @ y):
                s, y = s - (s @ q) / (p @ q) * p, y - (y @ p) / (p @ q) * q
        pairs.append((s, y))
        chex.assert_trees_all_close(matrix, literal_inverse(d, pairs[-3:]), atol=1e-10)
        for s, y in pairs[-2 if one_quadratic else -1 :]:
            chex.assert_trees_all_close(matrix @ y, s, atol=1e-10)


@pytest.mark.parametrize("side", [SIZE, 130], ids=["at-once", "deferred"])
def test_the_dense_update_is_self_scaled_broyden(side):
    rng, (warm, _, space) = np.random.default_rng(1), learner(3, side)
    # What the ring held when it handed over must not matter.
    warm = jax.tree.map(lambda x: x + 3, warm)

    @jax.jit
    def learn(matrix, model, s, y, expected, wanted):
        pair, hy = limited.Pair([s], [y], s @ y), dense.times(matrix, model, y)
        update = dense.broyden(pair, hy, expected, wanted)
        matrix, model = dense.learn(
            matrix, model, space, update, wanted, jnp.array(True)
        )
        whole = jax.vmap(lambda row: dense.times(matrix, model, row))(jnp.eye(side))
        return matrix, model, whole

    for size in np.array([1e-3, 0.02, 0.1, 10.0]) * SIZE / side**2:
        literal = size * positive_definite(rng, side)
        matrix, model = literal, warm
        for wanted in [False, True, False, *[True] * 7]:
            s = rng.standard_normal(side)
            y, expected = (
                positive_definite(rng, side) @ s,
                s @ np.linalg.solve(literal, s),
            )
            matrix, model, found = learn(matrix, model, s, y, expected, wanted)
            literal = literal_broyden(literal, s, y) if wanted else literal
            chex.assert_trees_all_close(found, literal, atol=1e-8 * literal.max())
            assert np.linalg.eigvalsh(found).min() > 0

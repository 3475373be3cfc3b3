"""The curvature models against their textbook, dense forms."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from curvopt.core.vectors import Space
from curvopt.optimizers.quasi_newton import dense, limited

pytestmark = pytest.mark.usefixtures("x64")
SIZE = 7


def positive_definite(rng):
    root = rng.standard_normal((SIZE, SIZE))
    return root @ root.T + np.eye(SIZE)


def literal_diagonal(d, s, y):
    b = (y @ (d * y)) / (y @ s) / d
    return 1 / (b - (b * s) ** 2 / (s @ (b * s)) + y**2 / (y @ s))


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
    spread = sigma ** (1 / (1 - SIZE))
    tau = min(ratio * spread, sigma) if theta <= 0 else ratio * min(spread, 1 / theta)
    v = s / (s @ y) - hy / (y @ hy)
    kept = matrix - np.outer(hy, hy) / (y @ hy)
    kept += (1 - theta) / sigma * (y @ hy) * np.outer(v, v)
    return kept / tau + np.outer(s, s) / (s @ y)


def learner(memory):
    space = Space(jnp.zeros(SIZE), None)
    start = limited.packed(limited.init(jnp.zeros(SIZE), memory, jnp.zeros(())), space)

    @jax.jit
    def learn(model, s, y):
        model = limited.learn(model, space, limited.Pair([s], [y], s @ y), True)
        return model, dense.from_pairs(model, space)

    return start, learn


@pytest.mark.parametrize("one_quadratic", [True, False])
def test_the_ring_is_bfgs_over_its_latest_pairs(one_quadratic):
    rng, (model, learn) = np.random.default_rng(0), learner(memory=3)
    hessian, pairs, d = positive_definite(rng), [], np.ones(SIZE)
    for _ in range(11):
        s = rng.standard_normal(SIZE)
        y = (hessian if one_quadratic else positive_definite(rng)) @ s
        model, matrix = learn(model, s, y)
        d = literal_diagonal(d, s, y)
        if pairs:
            p, q = pairs[-1]
            if (s @ q - y @ p) ** 2 < 0.01 * (p @ q) * (s @ y):
                s, y = s - (s @ q) / (p @ q) * p, y - (y @ p) / (p @ q) * q
        pairs.append((s, y))
        chex.assert_trees_all_close(matrix, literal_inverse(d, pairs[-3:]), atol=1e-10)
        for s, y in pairs[-2 if one_quadratic else -1 :]:
            chex.assert_trees_all_close(matrix @ y, s, atol=1e-10)


@pytest.mark.parametrize("size", [1e-3, 0.02, 0.1, 10.0])
def test_the_dense_update_is_self_scaled_broyden(size):
    rng = np.random.default_rng(1)
    for _ in range(5):
        matrix, s = size * positive_definite(rng) / SIZE, rng.standard_normal(SIZE)
        y = positive_definite(rng) @ s
        pair, expected = limited.Pair([s], [y], s @ y), s @ np.linalg.solve(matrix, s)
        found = dense.learn(matrix, pair, expected, True)
        chex.assert_trees_all_close(found, literal_broyden(matrix, s, y), atol=1e-10)
        assert np.linalg.eigvalsh(found).min() > 0
        chex.assert_trees_all_equal(dense.learn(matrix, pair, expected, False), matrix)

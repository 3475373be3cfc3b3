import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import curvopt
from curvopt.optimizers.kronecker import blocks
from tests.helpers import directions_of, flat, random_tree
from tests.pages import sections

close = chex.assert_trees_all_close
directions = functools.partial(directions_of, curvopt.scale_by_kronecker)


def literal(gradients, widths, learns, refreshes, b1=0.9, b2=0.95, eps=1e-8):
    """The documented method, with moments and factors in the matrix's own axes."""
    shape = gradients[0].shape
    m, v = np.zeros(shape), np.zeros(shape)
    bases, factors = [np.eye(n) for n in shape], [np.zeros((n, n)) for n in shape]
    for t, g in enumerate(gradients, 1):
        p, q = bases
        inner = p.T @ g @ q
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * inner**2
        m_hat = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
        v_hat = v / (1 - b2**t)
        yield p @ (p.T @ m_hat @ q / (np.sqrt(v_hat) + eps)) @ q.T
        for i, (x, w) in enumerate([(inner, v_hat), (inner.T, v_hat.T)]):
            gram = x / (w.mean(0) + 1e-4 * w.mean()) @ x.T
            share = 1 - b2**4 if t in learns else 0
            factors[i] += share * (bases[i] @ gram @ bases[i].T - factors[i])
        if t not in refreshes:
            continue
        turns = [np.zeros((n, n)) for n in shape]
        for turn, basis, factor, width in zip(
            turns, bases, factors, widths, strict=True
        ):
            for start in range(0, len(turn), width):
                at = np.s_[start : start + width, start : start + width]
                block = (basis.T @ factor @ basis)[at]
                ties = 1e-4 * np.diag(1 - np.arange(len(block)) / width)
                turn[at] = np.linalg.eigh(block * width / block.trace() + ties)[1][
                    :, ::-1
                ]
        v = (turns[0] ** 2).T @ v @ turns[1] ** 2
        bases = [basis @ turn for basis, turn in zip(bases, turns, strict=True)]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("shape", "block_size", "widths"),
    [
        ((5, 5), 128, (5, 5)),
        ((9, 4), 128, (9, 4)),
        ((12, 8), 4, (4, 4)),
        ((11, 7), 4, (4, 4)),
    ],
    ids=["square", "tall", "blocks", "padded"],
)
def test_against_the_equations(shape, block_size, widths):
    gradients = [np.asarray(random_tree(shape, seed)) for seed in range(14)]
    found, _ = directions(gradients, block_size=block_size, refresh_every=6)
    expected = literal(gradients, widths, {1, 2, 3, 4, 5, 6, 11, 12}, {1, 2, 4, 6, 12})
    close(found, list(expected), rtol=0, atol=1e-8)


@pytest.mark.usefixtures("x64")
def test_vectors_and_scalars_get_nesterov_adam():
    gradients = [random_tree([(), (5,), (1, 4, 1)], seed) for seed in range(4)]
    adam = optax.scale_by_adam(b2=0.95, nesterov=True)
    state = adam.init(gradients[0])
    for grads, found in zip(gradients, directions(gradients)[0], strict=True):
        expected, state = adam.update(grads, state)
        close(found, expected, rtol=1e-6)


def test_it_finds_the_bases_and_variances_of_kronecker_noise():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((n, n)))[0] for n in (4, 3))
    deviations = np.outer([27, 9, 3, 1], [9, 3, 1])
    noise = deviations * rng.standard_normal((1501, 4, 3))
    _, state = directions(np.float32(left @ noise @ right.T), b2=0.995)
    close(np.abs(left.T @ state.row_bases[0, 0]), np.eye(4), atol=0.1)
    close(np.abs(right.T @ state.column_bases[0, 0]), np.eye(3), atol=0.1)
    close(np.sqrt(state.nu), deviations, rtol=0.25)
    close(state.row_bases[0, 0].T @ state.row_bases[0, 0], np.eye(4), atol=5e-7)
    report = curvopt.diagnostics(state)
    assert report["kronecker/basis_drift"] < 1e-5
    # The mean of 4·729/820 and 3·81/91.
    assert report["kronecker/anisotropy"] == pytest.approx(3.11, rel=0.05)


@pytest.mark.parametrize(
    ("shape", "rows", "columns"),
    [
        ((3, 3, 64, 64), (5, 116), (1, 64)),
        ((3, 3, 1, 16), (1, 9), (1, 16)),
        ((256, 8, 32), (2, 128), (2, 128)),
        ((8, 32, 256), (2, 128), (2, 128)),
        ((50_000, 64), None, (1, 64)),
        ((64, 50_000), (1, 64), None),
        ((300,), None, None),
    ],
)
def test_factors_and_the_documented_state_size(shape, rows, columns):
    params = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    state = jax.eval_shape(curvopt.scale_by_kronecker().init, params)
    expected = 2 * math.prod(shape) + 2
    for found, side in (state.row_factors, rows), (state.column_factors, columns):
        assert found.dtype == jnp.float32
        assert found.shape == ((1, *side, side[1]) if side else ())
        expected += 2 * side[0] * side[1] ** 2 if side else 2
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) == expected


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "stacked", [1, {"w": 1, "b": 1}, lambda tree: dict.fromkeys(tree, 1)]
)
def test_declared_stacks_match_separate_layers(stacked):
    gradients = [random_tree({"w": (3, 5, 4), "b": (3, 4)}, seed) for seed in range(5)]
    apart, _ = directions([jax.tree.map(list, grads) for grads in gradients])
    together, _ = directions(gradients, stacked=stacked)
    close(flat(together), flat(apart), atol=1e-9)
    alone, _ = directions([grads["w"][2] for grads in gradients])
    close(together[-1]["w"][2], alone[-1], atol=1e-9)


@pytest.mark.usefixtures("x64")
def test_many_leaves_of_a_shape_match_each_alone():
    gradients = [random_tree([(2, 5, 4)] * 5, seed) for seed in range(6)]
    together, state = directions(gradients, block_size=3, stacked=1)
    for i in 0, 3:
        alone, own = directions([g[i] for g in gradients], block_size=3, stacked=1)
        close(together[-1][i], alone[-1], atol=1e-9)
        for field in set(state._fields) - {"count", "failed_refreshes"}:
            close(getattr(state, field)[i], getattr(own, field), atol=1e-9)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0, 1e30])
def test_degenerate_gradients_give_bounded_updates(size):
    u, v = random_tree([(20,), (9,)])
    grads = [size * jnp.outer(u, v), size * jnp.outer(np.geomspace(1e-20, 1, 20), v)]
    results, state = directions(
        [grads] * 30 + [jax.tree.map(jnp.ones_like, grads)], eps=0.0
    )
    assert np.abs(flat(results)).max() < 20
    assert state.failed_refreshes == 0


def test_two_long_sides_get_a_factor_and_a_state_without_one_resumes(monkeypatch):
    shapes = jax.ShapeDtypeStruct((32, 4096, 11008), jnp.float32)
    state = jax.eval_shape(curvopt.scale_by_kronecker().init, shapes)
    assert (state.row_bases.shape, state.column_bases.shape) == ((), (1, 86, 128, 128))

    monkeypatch.setattr(blocks, "LONGEST_FACTORED", 4)
    tx, grads = curvopt.scale_by_kronecker(block_size=7), random_tree((13, 11))
    old = tx.init(grads)
    old = old._replace(**dict.fromkeys(old._fields[3:7], jnp.zeros(())))
    adam = optax.scale_by_adam(b2=0.95, nesterov=True)
    found, state = tx.update(grads, old)
    close(found, adam.update(grads, adam.init(grads))[0], rtol=1e-5)
    chex.assert_trees_all_equal_shapes(state, old)


def test_a_failed_eigendecomposition_keeps_the_last_basis(monkeypatch):
    gradients = [random_tree((6, 5), seed) for seed in range(5)]
    _, before = directions(gradients[:4])
    monkeypatch.setattr(jnp.linalg, "eigh", lambda a, **_: (None, a * jnp.nan))
    with jax.disable_jit():
        updates, after = curvopt.scale_by_kronecker().update(gradients[4], before)
    close(after.row_bases, before.row_bases, atol=1e-6)
    assert np.isfinite(flat((updates, after))).all()
    assert curvopt.diagnostics(after)["kronecker/failed_refreshes"] == 2


def test_leaves_of_one_shape_share_their_program():
    tx, params = curvopt.kronecker(0.1), [jnp.ones((4, 4))] * 30
    text = jax.jit(tx.update).lower(params, tx.init(params)).as_text()
    assert 0 < text.count("dot_general") < 30


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 1},
        {"refresh_every": 0},
        {"stacked": 3},
        {"stacked": {"x": 1}},
        {"stacked": "w"},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        curvopt.kronecker(0.1, **options).init({"w": jnp.ones((2, 2))})


def test_a_state_with_other_blocks_is_refused():
    params = jnp.ones((8, 8))
    state = curvopt.kronecker(0.1, block_size=4).init(params)
    with pytest.raises(ValueError, match="another `block_size`"):
        curvopt.kronecker(0.1).update(params, state)


def test_the_scanned_layers_recipe():
    scope = {}
    exec(sections("docs/kronecker.md")["Scanned layers"], scope)
    bases = scope["state"][0].row_bases["params"]
    assert bases["blocks"]["Dense_0"]["kernel"].shape == (4, 1, 16, 16)
    assert bases["blocks"]["Dense_0"]["bias"].shape == ()
    assert bases["Dense_0"]["kernel"].shape == (1, 1, 16, 16)

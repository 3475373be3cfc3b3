import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import curvopt
from tests.helpers import directions_of, flat, random_tree, repeat, stepper

close = chex.assert_trees_all_close
directions = functools.partial(directions_of, curvopt.scale_by_low_rank)


class Side:
    """The manual's covariance of one side, as a dense matrix."""

    def __init__(self, d, rank):
        k = min(rank, d - 1)
        grid = np.outer(np.arange(d) + 0.5, np.arange(k) + 0.5)
        self.u = np.sqrt(2 / d) * np.cos(np.pi / d * grid)
        self.steep, self.rest = np.zeros(k), 0.0

    def whitener(self):
        level = max(self.rest, 1e-5 * self.steep.max())
        if level == 0:
            return np.eye(len(self.u))
        excess = np.diag(np.maximum(self.steep / level - 1, 0))
        values, vectors = np.linalg.eigh(
            np.eye(len(self.u)) + self.u @ excess @ self.u.T
        )
        return vectors / np.sqrt(values) @ vectors.T

    def learn(self, x, whitened, t):
        u, covariance = self.u, x @ x.T / x.shape[1]
        eta, share = max(0.4, 1 / t), max(0.04, 1 / t)
        total = np.sum(whitened**2) / x.shape[1] + self.steep.sum()
        pull = eta * covariance @ u
        kept = (1 - eta) * self.steep + 0.05 * np.linalg.norm(pull, axis=0)
        self.u = np.linalg.qr(u * (kept + 1e-8 * total) + pull)[0]
        outside = np.eye(len(u)) - u @ u.T
        rest = (outside @ covariance @ outside).trace() / outside.trace()
        self.steep += share * (np.diag(u.T @ covariance @ u) - self.steep)
        self.rest += share * (rest - self.rest)


def literal(gradients, rank, b1=0.93, b2=0.93, eps=1e-8):
    shape = gradients[0].shape
    rows, columns = (Side(d, rank) for d in shape)
    m, r, c = np.zeros(shape), np.zeros(shape[0]), np.zeros(shape[1])
    for t, g in enumerate(gradients, 1):
        m = b1 * m + (1 - b1) * g
        n = 0.7 * m / (1 - b1**t) + 0.3 * g
        left, right = rows.whitener(), columns.whitener()
        w = left @ n @ right
        least = np.linalg.eigvalsh(left)[0] * np.linalg.eigvalsh(right)[0]
        r = b2 * r + (1 - b2) * np.mean(w**2, 1)
        r_hat = r[:, None] / (1 - b2**t)
        c = b2 * c + (1 - b2) * np.mean(w**2 / r_hat, 0)
        step = w.clip(-100 * abs(n), 100 * abs(n)) / (
            np.sqrt(r_hat * c / c.mean()) + eps * least
        )
        yield 36 / max(min(shape), 64) * step.clip(-10, 10)
        rows.learn(n @ right, w, t)
        columns.learn(n.T @ left, w, t)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("shape", "rank"), [((12, 9), 3), ((5, 40), 8), ((6, 6), 16), ((130, 140), 16)]
)
def test_against_the_equations(shape, rank):
    scales = np.outer(*(np.geomspace(1, 10, d) for d in shape))
    gradients = [scales * np.asarray(random_tree(shape, seed)) for seed in range(25)]
    found, _ = directions(gradients, rank=rank)
    close(found, list(literal(gradients, rank)), rtol=0, atol=1e-7)


@pytest.mark.usefixtures("x64")
def test_vectors_and_scalars_get_adam_with_the_same_momentum():
    gradients = [random_tree([(), (5,), (1, 4, 1)], seed) for seed in range(4)]
    m = v = 0
    for t, (g, found) in enumerate(
        zip(gradients, directions(gradients)[0], strict=True), 1
    ):
        m, v = 0.93 * m + 0.07 * flat(g), 0.93 * v + 0.07 * flat(g) ** 2
        n = 0.7 * m / (1 - 0.93**t) + 0.3 * flat(g)
        close(flat(found), 0.4 * n / (np.sqrt(v / (1 - 0.93**t)) + 1e-8), rtol=1e-9)


def test_it_finds_and_flattens_known_covariances():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((d, d)))[0] for d in (90, 70))
    by_row, by_column = np.ones(90), np.ones(70)
    by_row[:2], by_column[:2] = (20, 8), (10, 5)
    noise = np.outer(by_row, by_column) * rng.standard_normal((400, 90, 70))
    updates, state = directions(np.float32(left @ noise @ right.T), rank=2, b1=0.0)

    for truth, found in zip((left, right), np.split(state.bases[0], [90]), strict=True):
        close(np.abs(truth[:, :2].T @ found), np.eye(2), atol=0.15)
        close(found.T @ found, np.eye(2), atol=1e-5)
    ratios = state.variances[0, :, :2] / state.variances[0, :, 2:]
    close(np.sqrt(ratios), np.array([[20.0, 8], [10, 5]]), rtol=0.15)
    spreads = np.std(left.T @ np.stack(updates[100:]) @ right, 0)
    assert spreads.max() < 2 * np.median(spreads)
    report = curvopt.diagnostics(state)
    assert report["low_rank/anisotropy"] == pytest.approx(20 * 10, rel=0.25)
    assert report["low_rank/damped_directions"] == 2


@pytest.mark.usefixtures("x64")
def test_a_kernel_gets_the_same_updates_in_either_axis_order():
    """The start's cosines depend on the order of the rows, and are soon forgotten."""
    u, v = random_tree([(3, 3, 8, 1), (12,)])
    gradients = [
        30 * np.cos(seed) * u * v + random_tree((3, 3, 8, 12), seed)
        for seed in range(150)
    ]
    flax_order = directions(gradients, rank=1)[0][-1]
    torch_order = directions([g.transpose(3, 2, 0, 1) for g in gradients], rank=1)[0][
        -1
    ]
    assert (
        np.std(torch_order.transpose(2, 3, 1, 0) - flax_order) < 0.2 * flax_order.std()
    )


@pytest.mark.usefixtures("x64")
def test_declared_stacks_and_batched_leaves_match_each_alone():
    gradients = [random_tree({"w": (5, 7, 4), "b": (5, 4)}, seed) for seed in range(6)]
    stacked = directions(gradients, stacked=1)[0][-1]
    batched = directions([jax.tree.map(list, grads) for grads in gradients])[0][-1]
    close(flat(stacked), flat(batched), atol=1e-9)
    few = directions([list(grads["w"][2:4]) for grads in gradients])[0][-1]
    close(stacked["w"][2:4], np.stack(few), atol=1e-9)
    alone = directions([grads["w"][2] for grads in gradients])[0][-1]
    close(stacked["w"][2], alone, atol=1e-9)


def test_large_leaves_that_take_turns_match_each_alone():
    gradients = [random_tree([(520, 512), (512, 530)], seed) for seed in range(3)]
    together = directions(gradients)[0][-1]
    close(together[1], directions([g[1] for g in gradients])[0][-1], atol=1e-3)


@pytest.mark.parametrize(
    "shape", [(50_000, 768), (3, 3, 512, 512), (768, 12, 64), (8, 1024, 4096)]
)
def test_its_state_is_about_half_of_adams(shape):
    params = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    state = jax.eval_shape(curvopt.scale_by_low_rank().init, params)
    assert optax.tree.size(state) < 0.53 * 2 * params.size


@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0, 1e30])
def test_degenerate_gradients_give_bounded_updates_and_bases(size):
    u, v = random_tree([(3000,), (20,)])
    grads = [size * jnp.outer(u, v), size * jnp.outer(np.geomspace(1e-20, 1, 3000), v)]
    ones = jax.tree.map(jnp.ones_like, grads)
    results, state = directions([grads] * 30 + [ones] * 30, eps=0.0)
    assert np.abs(flat(results)).max() < 5.7
    for bases in state.bases:
        close(bases[0, :3000].T @ bases[0, :3000], np.eye(16), atol=0.01)


def test_small_gradients_of_low_rank_are_not_lost_in_eps():
    gradients = [jnp.outer(*random_tree([(32,), (32,)])) * np.cos(t) for t in range(60)]
    large, small = (directions([s * g for g in gradients])[0][-1] for s in (1, 1e-6))
    assert float(small.std() / large.std()) == pytest.approx(1, rel=0.2)


def test_lora_trains_from_a_zero_start():
    x, low, high = random_tree([(256, 96), (96, 4), (4, 80)])
    params = {"a": random_tree((96, 4), 1) / 10, "b": jnp.zeros((4, 80))}

    def loss(p):
        return jnp.mean((x @ p["a"] @ p["b"] - x @ low @ high / 50) ** 2)

    tx = curvopt.low_rank(optax.linear_schedule(0.015, 0, 200))
    step = jax.jit(stepper(tx, jax.grad(loss), loss))
    first, state = step(params, tx.init(params))
    chex.assert_trees_all_equal(first["a"], params["a"])
    assert loss(repeat(step, first, state, 199)[0]) < 1e-2 * loss(params)


@pytest.mark.parametrize("words", [1000, 50_000])
def test_an_embedding_learns_its_tokens_and_leaves_the_rest(words):
    tokens = np.minimum(np.random.default_rng(0).zipf(1.3, (120, 256)), words - 1)
    targets, layer = random_tree((words, 8)) / 10, nn.Embed(words, 8)
    params = layer.init(jax.random.key(0), tokens[0])
    tx = curvopt.low_rank(optax.linear_schedule(0.05, 0, 120))

    def errors(params, batch):
        return jnp.mean((layer.apply(params, batch) - targets[batch]) ** 2)

    def step(carry, batch):
        return stepper(tx, lambda p: jax.grad(errors)(p, batch))(*carry), None

    trained = jax.lax.scan(step, (params, tx.init(params)), tokens)[0][0]
    counts = np.bincount(tokens.ravel(), minlength=words)
    common, rare, unseen = map(np.flatnonzero, (counts > 60, counts == 1, counts == 0))
    assert errors(trained, common) < errors(params, common) / 50
    assert errors(trained, rare) < errors(params, rare) / 1.5
    assert errors(trained, unseen) == errors(params, unseen)


@pytest.mark.parametrize("options", [{"rank": 0}, {"rank": 2.0}, {"stacked": 3}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        curvopt.low_rank(0.1, **options).init({"w": jnp.ones((2, 2))})


def test_a_state_of_another_rank_is_refused():
    params = jnp.ones((8, 8))
    state = curvopt.low_rank(0.1, rank=4).init(params)
    with pytest.raises(ValueError, match="another `rank`"):
        curvopt.low_rank(0.1).update(params, state)


@pytest.mark.usefixtures("x64")
def test_a_transposed_leaf_trains_as_its_transpose():
    shapes = {"turned": (7, 5), "plain": (5, 7)}
    gradients = [random_tree(shapes, seed) for seed in range(6)]
    found, _ = directions_of(
        curvopt.scale_by_low_rank, gradients, rank=2, transposed={"turned": True}
    )
    twins = [g | {"turned": g["turned"].T} for g in gradients]
    expected, _ = directions_of(curvopt.scale_by_low_rank, twins, rank=2)
    np.testing.assert_allclose(found[-1]["turned"].T, expected[-1]["turned"], atol=1e-9)
    np.testing.assert_allclose(found[-1]["plain"], expected[-1]["plain"], atol=1e-9)

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import curvopt
from curvopt.core import norms
from tests.helpers import (
    bowl,
    bowl_grads,
    collectives,
    message_sizes,
    random_tree,
    repeat,
    stepper,
    traffic,
    train,
)

pytestmark = pytest.mark.usefixtures("x64", "eight_devices")

SHAPES = {
    "both": (264, 64),
    "columns": (80, 256),
    "rows": (512, 48),
    "whole": (5,),
    "tiny": (8,),
}
SPLIT = {
    "both": P("x", "y"),
    "columns": P(None, "y"),
    "rows": P(("x", "y")),
    "whole": P(),
    "tiny": P("x"),
}
AXIS_NAMES = {
    "both": ("x", "y"),
    "columns": "y",
    "rows": ("x", "y"),
    "whole": None,
    "tiny": "x",
}
REPLICATED = dict.fromkeys(SHAPES, P())
STEPS = 20
_references = {}


@pytest.fixture
def params(x64, optimizer):
    if "dense" in optimizer.traits:
        return random_tree({k: (8, 2)[: len(shape)] for k, shape in SHAPES.items()})
    return random_tree(SHAPES)


@pytest.fixture
def assert_same_result(name, optimizer, params):
    """Compares params and diagnostics with those of one device."""
    if name not in _references:
        trained, state = train(optimizer(), params, STEPS)
        _references[name] = trained, curvopt.diagnostics(state)

    def check(*found):
        # Once at the minimum, rounding decides which trials are rejected.
        pair = [
            (trained, {k: v for k, v in report.items() if v.dtype.kind == "f"})
            for trained, report in (jax.device_get(found), _references[name])
        ]
        chex.assert_trees_all_close(*pair, rtol=0, atol=1e-9)

    return check


def has_no_axis_name(optimizer):
    return "whole" in optimizer.traits and "norms" not in optimizer.traits


def skip_if_it_cannot_see_a_split(optimizer):
    if has_no_axis_name(optimizer):
        pytest.skip("it cannot see this split, and takes each piece as a whole")


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((4, 2), ("x", "y"), (kind, kind))


def place(params, mesh, specs):
    return jax.device_put(params, {k: NamedSharding(mesh, s) for k, s in specs.items()})


def whole_run(tx, axis_name=None):
    """From params to trained params and diagnostics, in one traced function."""

    def loss(params):
        leaves, axes = jax.tree.leaves(params), norms.leaf_axes(axis_name, params)
        wide = optax.tree.cast(leaves, float)
        return norms.total(list(map(bowl, wide)), norms.splitting_axes(leaves, axes))

    def run(params):
        step = stepper(tx, lambda p: jax.tree.map(bowl_grads, p), loss)
        start = params, tx.init(params)
        params, state = jax.lax.fori_loop(0, STEPS, lambda _, c: step(*c), start)
        return params, curvopt.diagnostics(state, axis_name=axis_name)

    return run


@pytest.mark.parametrize(
    ("kind", "specs"),
    [
        (AxisType.Auto, SPLIT),
        (AxisType.Explicit, SPLIT),
        (AxisType.Explicit, REPLICATED),
    ],
    ids=["auto", "explicit", "replicated"],
)
def test_jit(optimizer, params, assert_same_result, kind, specs):
    tx, mesh = optimizer(), make_mesh(kind)
    params = place(params, mesh, specs)
    with jax.set_mesh(mesh):
        start = jax.jit(tx.init)(params)
        step = jax.jit(stepper(tx)).lower(params, start).compile()
        # A compiled step refuses a state whose sharding has changed.
        trained, state = repeat(
            lambda *c: jax.block_until_ready(step(*c)), params, tx.init(params), STEPS
        )
        assert_same_result(trained, curvopt.diagnostics(state))

    def follows(leaf, param):
        pieces = (x.sharding.shard_shape(x.shape)[-param.ndim :] for x in (leaf, param))
        return leaf.shape[-param.ndim :] != param.shape or next(pieces) == next(pieces)

    for each in (start, state):
        followed = optax.tree_map_params(
            tx, follows, each, params, transform_non_params=lambda _: True
        )
        assert all(jax.tree.leaves(followed))

    if "dense" in optimizer.traits:
        assert traffic(step) < 200 * optax.tree.size(params)
    elif "search" in optimizer.traits:
        assert {kind for kind, _ in collectives(step)} <= {"all-reduce"}
        assert traffic(step) < 1000
    elif "factors" in optimizer.traits:
        assert max(message_sizes(step), default=0) < optax.tree.size(params) / 2
    elif "whole" in optimizer.traits:
        assert traffic(step) < optax.tree.size(params) / 3
    else:
        sent = collectives(step)
        assert all(kind == "all-reduce" and set(s) == {""} for kind, s in sent)
        assert bool(sent) == (specs is SPLIT and "norms" in optimizer.traits)


@pytest.mark.parametrize(
    ("specs", "check_vma", "axis_name"),
    [
        (REPLICATED, True, None),
        (SPLIT, True, None),
        (SPLIT, True, ("x", "y")),
        (SPLIT, False, AXIS_NAMES),
    ],
    ids=["replicated", "inferred", "overstated", "named"],
)
def test_shard_map(optimizer, params, assert_same_result, specs, check_vma, axis_name):
    if not check_vma:
        skip_if_it_cannot_see_a_split(optimizer)
    tx = optimizer(axis_name=axis_name) if "norms" in optimizer.traits else optimizer()
    mesh = make_mesh()
    run = jax.shard_map(
        whole_run(tx, axis_name=axis_name),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=(specs, P()),
        check_vma=check_vma,
    )
    params = place(params, mesh, specs)
    if "whole" in optimizer.traits and specs is SPLIT:
        with pytest.raises(ValueError, match="split by hand"):
            jax.jit(run)(params)
    else:
        assert_same_result(*jax.jit(run)(params))


def test_one_model_on_each_device(optimizer):
    tx = optimizer(axis_name=()) if "norms" in optimizer.traits else optimizer()
    models, mesh = (
        random_tree((4, 256, 64)),
        jax.make_mesh((4,), ("x",), (AxisType.Auto,)),
    )

    def run(model):
        return whole_run(tx, ())(model)[0]

    # Types cannot tell separate models from split ones, and these refuse those.
    unchecked = {"check_vma": not has_no_axis_name(optimizer)}
    found = jax.jit(
        jax.shard_map(run, mesh=mesh, in_specs=P("x"), out_specs=P("x"), **unchecked)
    )(models)
    chex.assert_trees_all_close(found[3:], jax.jit(run)(models[3:]), rtol=0, atol=1e-9)


def test_half_precision_shards_too(optimizer, params):
    params = optax.tree.cast(params, jnp.bfloat16)
    run, mesh = whole_run(optimizer(0.05)), make_mesh(AxisType.Explicit)
    runs = [run]
    if "whole" not in optimizer.traits:
        runs.append(
            jax.shard_map(run, mesh=mesh, in_specs=(SPLIT,), out_specs=(SPLIT, P()))
        )
    expected = float(bowl(optax.tree.cast(jax.jit(run)(params)[0], float)))
    for each in runs:
        with jax.set_mesh(mesh):
            trained = jax.device_get(jax.jit(each)(place(params, mesh, SPLIT))[0])
        assert bowl(optax.tree.cast(trained, float)) == pytest.approx(
            expected, rel=1e-4
        )


def test_pmap_with_replicated_params(optimizer, params, assert_same_result):
    replicas = jax.tree.map(lambda x: np.stack([x] * 8), params)
    result = jax.device_get(jax.pmap(whole_run(optimizer()))(replicas))
    assert_same_result(*jax.tree.map(lambda x: x[7], result))


def test_pmap_with_split_params(optimizer, params, assert_same_result):
    skip_if_it_cannot_see_a_split(optimizer)
    axes = dict.fromkeys(SHAPES, "i") | {"whole": None}
    pieces = {
        k: np.stack(np.split(x, 8) if axes[k] else [x] * 8) for k, x in params.items()
    }
    tx = optimizer(axis_name=axes) if "norms" in optimizer.traits else optimizer()
    run = jax.pmap(whole_run(tx, axis_name=axes), "i")
    if "whole" in optimizer.traits:
        with pytest.raises(ValueError, match="split by hand"):
            run(pieces)
        return
    pieces, report = jax.device_get(run(pieces))
    joined = {k: np.concatenate(x) if axes[k] else x[7] for k, x in pieces.items()}
    assert_same_result(joined, {key: value[7] for key, value in report.items()})


def test_long_runs_agree_in_final_loss(optimizer, params):
    tx, params = optimizer(), optax.tree.cast(params, jnp.float32)
    step = stepper(tx)
    run = jax.jit(
        lambda p: bowl(
            jax.lax.fori_loop(0, 100, lambda _, c: step(*c), (p, tx.init(p)))[0]
        )
    )
    assert float(run(place(params, make_mesh(), SPLIT))) == pytest.approx(
        float(run(params)), rel=1e-4
    )

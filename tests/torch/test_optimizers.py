"""What users expect of any `torch.optim.Optimizer`."""

import copy
import logging
import subprocess
import sys

import jax
import optax
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import curvopt.torch
from tests.torch.helpers import CLASSES, assert_equal, bowl, small, train


@pytest.fixture(params=CLASSES)
def build(request):
    return CLASSES[request.param]


def test_a_param_with_no_gradient_is_left_alone(build):
    params = small()
    optimizer = build(params, weight_decay=0.5)
    for step in range(6):
        idle = params[step % 3]
        before = [p.detach().clone() for p in params]
        saved = copy.deepcopy(dict(optimizer.state.get(idle, {})))
        train(optimizer, [p for p in params if p is not idle], 1)
        assert [torch.equal(p, b) for p, b in zip(params, before, strict=True)] == [
            p is idle for p in params
        ]
        own = {k: v for k, v in saved.items() if not k.startswith("shared")}
        assert_equal({k: optimizer.state[idle][k] for k in own}, own)


@pytest.mark.parametrize("name", ["angulargrad", "low_rank"])
def test_a_late_param_starts_from_its_own_first_step(name):
    params, alone = small(), small()[2:]
    optimizer = CLASSES[name](params)
    train(optimizer, params[:2], 5)
    train(optimizer, params, 3)
    torch.testing.assert_close(params[2:], train(CLASSES[name](alone), alone, 3))


def test_rocs_radius_spans_the_groups_and_skips_what_has_no_gradient():
    params, twins = small(), small()
    groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0.0}]
    train(curvopt.torch.ROC(groups, 0.1), params[:2], 4)
    # At a rate of 0 the second group adds nothing to either norm.
    torch.testing.assert_close(
        params[:1], train(curvopt.torch.ROC(twins[:1], 0.1), twins[:1], 4)
    )
    assert_equal(params[1:], small()[1:])


def test_add_param_group_and_frozen_params(build):
    params = small()
    params[1].requires_grad_(False)
    optimizer = build(params[:2])
    train(optimizer, params[:2], 2)
    assert params[1] not in optimizer.state
    optimizer.add_param_group({"params": params[2], "lr": 0.1})
    params[1].requires_grad_(True)
    train(optimizer, params, 3)
    assert all(bowl([p]) < bowl([q]) for p, q in zip(params, small(), strict=True))


def test_schedulers_compile_nothing(build, caplog):
    params, constant = small(), small()
    optimizer = build(params, weight_decay=0.1)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    train(optimizer, params, 2)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for _ in range(6):
            scheduler.step()
            train(optimizer, params, 1)
        assert not caplog.records
    optimizer.param_groups[0].update(lr=torch.tensor(0.0), momentum=0.0)
    before = copy.deepcopy(params)
    assert_equal(train(optimizer, params, 1), before)
    assert bowl(params) < bowl(constant)


def test_a_scaler_clipping_and_accumulation(build, device):
    scaled, plain = small(), small()
    optimizer, reference = build(scaled), build(plain)
    scaler = torch.amp.GradScaler(device.type)
    for spoiled in False, True, False:
        optimizer.zero_grad(set_to_none=False)
        for _ in range(2):
            scaler.scale(bowl(scaled) * (torch.inf if spoiled else 0.5)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(scaled, 1.0)
        scaler.step(optimizer)
        scaler.update()
        if not spoiled:
            reference.zero_grad()
            bowl(plain).backward()
            nn.utils.clip_grad_norm_(plain, 1.0)
            reference.step()
    torch.testing.assert_close(scaled, plain)


def test_views_sparse_gradients_and_tied_weights(build):
    def run(sparse):
        torch.manual_seed(0)
        table = nn.Embedding(6, 4, sparse=sparse)
        base = torch.randn(4, 10)
        view = nn.Parameter(base[:, 1::2] if sparse else base[:, 1::2].clone())
        params = [table.weight, view]
        rows = torch.tensor([1, 1, 4])
        optimizer = build(params)
        optimizer.param_groups[0]["params"] += [view] * sparse
        return train(optimizer, params, 3, lambda _: bowl([table(rows) @ view]))

    torch.testing.assert_close(run(True), run(False))


def test_odd_tensors(build):
    params = [
        nn.Parameter(torch.zeros(shape)) for shape in [(), (0, 3), (1, 3), (2, 2, 2)]
    ]
    params.append(nn.Parameter(torch.full((2,), 2j)))
    before = bowl(params[:1]), bowl(params[-1:])
    train(build(params), params, 3)
    assert (bowl(params[:1]) < before[0], bowl(params[-1:]) < before[1]) == (True, True)
    assert (params[-1].imag < 2).all()


def test_the_state_may_be_cleared_or_copied(build):
    params = small()
    optimizer = build(params)
    train(optimizer, params, 2)
    twins, twin = copy.deepcopy((params, optimizer))
    assert_equal(train(twin, twins, 2), train(optimizer, params, 2))
    optimizer.state.clear()
    assert_equal(train(optimizer, params, 2), train(build(twins), twins, 2))


def test_a_state_dict_outlives_the_next_step_and_a_group_may_be_replaced(build):
    params, twins = small(), small()
    optimizer = build(params)
    train(optimizer, params, 2)
    copied = copy.deepcopy((saved := optimizer.state_dict())["state"])
    train(optimizer, params, 1)
    assert_equal(saved["state"], copied)
    optimizer.param_groups[0] = dict(optimizer.param_groups[0])
    assert_equal(train(optimizer, params, 1), train(build(twins), twins, 4))


def test_a_builders_options_by_group_and_a_count_that_outlasts_freezing():
    ours, theirs = small(), small()

    def groups(params):
        return [
            {"params": params[:2], "weight_decay": 0.5},
            {"params": params[2:], "weight_decay": 0},
        ]

    optimizer = curvopt.torch.Optimizer(groups(ours), optax.adamw, lr=0.1)
    for each, params in (
        (optimizer, ours),
        (torch.optim.AdamW(groups(theirs), 0.1), theirs),
    ):
        train(each, params, 4)
        params[0].requires_grad_(False)
        train(each, params, 2)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_jax_holds_only_the_methods_state():
    def held():
        return sum(x.nbytes for x in jax.live_arrays())

    params, before = [nn.Parameter(torch.randn(1024, 1024))], held()
    optimizer = curvopt.torch.LowRank(params)
    train(optimizer, params, 2)
    assert 1 < (held() - before) / params[0].nbytes < 1.1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: curvopt.torch.LowRank(p, -1.0), "`lr` must not be negative"),
        (lambda p: curvopt.torch.LowRank(p, betas=0.9), "`betas` must be a pair"),
        (lambda p: curvopt.torch.AngularGrad([{"params": p, "eps": -1}]), "`eps` must"),
        (lambda p: curvopt.torch.Optimizer(p, optax.sgd(0.1)), "not yet called"),
        (
            lambda p: curvopt.torch.ROC(
                [{"params": p[0]}, {"params": p[1], "s_max": 2}]
            ),
            "need one `s_max`",
        ),
        (
            lambda p: curvopt.torch.ROC(
                [torch.ones(2, device="meta", requires_grad=True)]
            ),
            "JAX cannot reach the device meta",
        ),
    ],
)
def test_refusals(make, message):
    params = small()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        train(make(params), params, 1)


def test_importing_curvopt_loads_no_torch_and_torch_preallocates_nothing():
    code = """
import os, sys, curvopt
assert "torch" not in sys.modules
os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
import curvopt.torch, jax, torch
assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
if torch.cuda.is_available() and jax.default_backend() == "gpu":
    x = torch.ones(9, device="cuda", requires_grad=True)
    x.grad = x.detach().clone()
    curvopt.torch.ROC([x]).step()
    assert jax.devices()[0].memory_stats()["pool_bytes"] < 1e9
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_side_stream_is_waited_for(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    weight, large = nn.Parameter(torch.zeros(2048, 2048)), torch.eye(8192)
    optimizer = curvopt.torch.Optimizer([weight], optax.sgd, lr=1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(10):
            weight.grad = (large @ large @ large)[:2048, :2048].contiguous()
            optimizer.step()
            weight.grad.fill_(torch.nan)
        assert_equal(weight.detach(), -10 * torch.eye(2048))

"""Twenty steps of each class are those of its JAX optimizer, on the Flax layout."""

import jax
import numpy as np
import optax
import pytest
import torch
from torch import nn

import curvopt
from tests.torch.helpers import train

DECAY = {"weight_decay": 0.1}


def clipped_adam(learning_rate, weight_decay):
    adam = optax.adamw(learning_rate, weight_decay=weight_decay)
    return optax.chain(
        optax.clip_by_global_norm(1.0), optax.scale_by_factored_rms(), adam
    )


TWINS = {
    "roc": ("ROC", curvopt.roc, {"nesterov": True, "s_max": 1e3}),
    "roc-sketch": ("ROC", curvopt.roc, {"history": "sketch"}),
    "roc-element": ("ROC", curvopt.roc, {"granularity": "element"}),
    "angulargrad": ("AngularGrad", curvopt.angulargrad, {"variant": "tan"}),
    "low_rank": ("LowRank", curvopt.low_rank, {"rank": 3}),
    "kronecker": ("Kronecker", curvopt.kronecker, {"refresh_every": 8}),
    "any": ("Optimizer", clipped_adam, {}),
}


def layers():
    """Each tensor, and the order of its axes in Flax."""
    dense, twin, convolution = nn.Linear(7, 5), nn.Linear(7, 5), nn.Conv2d(3, 4, (2, 3))
    table, square = nn.Embedding(9, 6), nn.Conv1d(6, 6, 1)
    convolution.to(memory_format=torch.channels_last)
    model = nn.ModuleList([dense, twin, convolution, table, square]).double()
    axes = {p: tuple(range(p.ndim))[::-1] for p in model.parameters()}
    return model, axes | {convolution.weight: (2, 3, 1, 0), table.weight: (0, 1)}


@pytest.mark.parametrize("name", TWINS)
def test_twenty_steps(name):
    (kind, builder, options), (_model, axes) = TWINS[name], layers()
    params, rng = list(axes), np.random.default_rng(0)
    groups = [{"params": params[:3]}, {"params": params[3:]}]
    if kind == "Optimizer":
        optimizer = curvopt.torch.Optimizer(params, builder, lr=0.02, **DECAY)
    else:
        optimizer = getattr(curvopt.torch, kind)(groups, 0.02, **options, **DECAY)
    twins = [p.numpy(force=True).transpose(axes[p]).copy() for p in params]
    noise = [[rng.normal(size=x.shape) / 20 for x in twins] for _ in range(20)]

    for draws in noise:
        for p, draw in zip(params, draws, strict=True):
            p.grad = p.detach() / 2 + torch.tensor(draw.transpose(np.argsort(axes[p])))
        optimizer.step()
    assert not jax.config.jax_enable_x64

    with jax.enable_x64(True):
        tx = builder(0.02, **options, **DECAY)
        state, update = tx.init(twins), jax.jit(tx.update)
        for draws in noise:
            updates, state = update(
                optax.tree.add_scale(draws, 0.5, twins), state, twins
            )
            twins = optax.apply_updates(twins, updates)
    for p, twin in zip(params, twins, strict=True):
        assert p.dtype == torch.float64
        np.testing.assert_allclose(
            p.numpy(force=True).transpose(axes[p]), twin, atol=1e-9
        )


def test_optax_adamw_is_pytorchs():
    ours, theirs = (
        [torch.tensor([[1.0, -2], [3, 0.5]], requires_grad=True)] for _ in "ab"
    )
    options = {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.2}
    train(curvopt.torch.Optimizer(ours, optax.adamw, **options), ours, 10)
    torch.testing.assert_close(
        ours, train(torch.optim.AdamW(theirs, **options), theirs, 10)
    )


def test_a_group_may_say_that_its_weights_have_inputs_first():
    start = torch.randn(6, 4)
    said, turned = (x.clone().requires_grad_() for x in (start, start.T))
    train(
        curvopt.torch.LowRank([{"params": [said], "inputs_first": True}], rank=2),
        [said],
        5,
    )
    train(curvopt.torch.LowRank([turned], rank=2), [turned], 5)
    torch.testing.assert_close(said, turned.T)

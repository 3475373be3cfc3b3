"""A small model with every layout of weight, and loops over given gradients."""

import io
from functools import partial

import optax
import torch
from torch import nn

import curvopt.torch

CLASSES = {
    "roc": curvopt.torch.ROC,
    "roc-leaf": partial(curvopt.torch.ROC, granularity="leaf"),
    "angulargrad": curvopt.torch.AngularGrad,
    "low_rank": partial(curvopt.torch.LowRank, rank=2),
    "kronecker": partial(curvopt.torch.Kronecker, refresh_every=4),
    "adamw": partial(curvopt.torch.Optimizer, builder=optax.adamw, lr=0.01),
}


def small(dtype=torch.float32):
    """Two of its tensors are alike, and so share a call."""
    shapes = (5, 4), (5,), (5,)
    waves = [torch.arange(1.0, torch.Size(s).numel() + 1).reshape(s) for s in shapes]
    return [nn.Parameter((x**2 + i).sin().to(dtype)) for i, x in enumerate(waves)]


def bowl(params):
    squares = [(p - 1).abs() ** 2 for p in params]
    return sum((s / 4 + 1.5 * (1 + s).sqrt()).sum() for s in squares)


def train(optimizer, params, steps, loss=bowl):
    def closure():
        optimizer.zero_grad()
        (value := loss(params)).backward()
        return value

    for _ in range(steps):
        optimizer.step(closure)
    return params


def reloaded(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

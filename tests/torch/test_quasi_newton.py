import pytest
import torch
from torch import nn

import curvopt.torch
from tests.torch.helpers import assert_equal, bowl, small, train


def valley(params, centre=1.0):
    x, y = params[0], params[1]
    return ((centre - x) ** 2 + 100 * (y - x**2) ** 2).sum()


def start():
    return [nn.Parameter(torch.tensor(x, dtype=torch.float64)) for x in ([-1.2], 1.0)]


@pytest.mark.parametrize("max_eval", [2, 7])
def test_each_step_leaves_the_best_point(max_eval):
    params, seen = start(), []
    optimizer = curvopt.torch.QuasiNewton(params, max_eval=max_eval)

    def loss(params):
        seen.append(valley(params).item())
        return valley(params)

    for _ in range(100):
        before = len(seen)
        train(optimizer, params, 1, loss)
        assert len(seen) - before <= max_eval
        assert valley(params).item() <= min(seen) * (1 + 1e-12) + 1e-25
    assert valley(params) < 1e-20
    assert len(seen) - before == 1


def test_it_takes_lbfgss_arguments_and_returns_the_first_loss():
    params = start()
    optimizer = curvopt.torch.QuasiNewton(
        params,
        lr=1,
        max_iter=100,
        history_size=50,
        tolerance_change=1e-9,
        line_search_fn="strong_wolfe",
    )

    def closure():
        optimizer.zero_grad()
        (loss := valley(params)).backward()
        return loss.item()

    assert optimizer.step(closure) == pytest.approx(24.2)
    assert valley(params) < 1e-20
    with pytest.raises(TypeError, match=r"needs `step\(closure\)`"):
        optimizer.step()


def test_the_loss_and_the_params_may_change_between_steps():
    params = start()
    optimizer = curvopt.torch.QuasiNewton(params, max_eval=150)
    train(optimizer, params, 1, valley)
    train(optimizer, params, 1, lambda p: valley(p, 2.0))
    assert params[1].item() == pytest.approx(4)
    params[0].data.fill_(-1)
    train(optimizer, params, 1, lambda p: valley(p, 2.0))
    assert params[0].item() == pytest.approx(2)


def test_a_param_with_no_gradient_is_left_alone_and_groups_share_a_search():
    params = small()
    optimizer = curvopt.torch.QuasiNewton(params[:1], max_eval=4)
    train(optimizer, params, 1, lambda p: bowl(p[:1]))
    optimizer.add_param_group({"params": params[1:]})
    train(optimizer, params, 1)
    idle = params[2].detach().clone()
    train(optimizer, params[:2], 12)
    assert_equal(params[2].detach(), idle)
    assert (params[1] - 1).abs().max() < 1e-3


def test_an_error_in_the_closure_leaves_the_best_point():
    params, seen = start(), []

    def failing(params):
        seen.append(valley(params).item())
        if len(seen) == 9:
            raise KeyboardInterrupt
        return valley(params)

    with pytest.raises(KeyboardInterrupt):
        train(curvopt.torch.QuasiNewton(params), params, 1, failing)
    assert valley(params).item() == min(seen[:-1])

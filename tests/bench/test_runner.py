import dataclasses
import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from curvopt.bench.errors import BenchError
from curvopt.bench.racing import tuning
from curvopt.bench.racing.problem import Contestant, Problem
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.tuning import Search
from curvopt.bench.reports import plots
from curvopt.bench.reports.tables import median_and_range

SGD = Contestant("plain", optax.sgd, 0.01)
MEAN = Problem(
    "mean",
    init=lambda seed: jnp.zeros(()),
    metrics=lambda x, batch: {"loss": jnp.mean((x - batch) ** 2) / 2},
    steps=8,
    train=jnp.ones(10),
    batch_size=3,
    held_out={"validation": jnp.full(2, 0.5), "test": jnp.ones(2)},
    scheduled=False,
)


def make_runner(report, problem=MEAN):
    return Runner(problem, report, report.out)


def best_rate(*arguments, **options):
    rate, bracketed = tuning.best_rate(*arguments, **options)
    assert bracketed
    return rate


@pytest.mark.parametrize("optimum", [2e-4, 0.8, 30])
def test_the_best_rate_lies_inside_the_rates_tried(optimum):
    tried = []

    def score(rate):
        tried.append(rate)
        return (abs(math.log(rate / optimum)),)

    best = best_rate(score, 1.0, Search(trials=14))
    assert len(set(tried)) == 14
    assert min(tried) < best < max(tried)
    assert best == pytest.approx(optimum, rel=0.15)


def test_tuning_leaves_a_plateau_of_rates_that_are_too_high():
    def score(rate):
        dead = 2.3 + 1e-4 * abs(math.log(rate))
        return (dead if rate > 0.05 else 1 + abs(math.log(rate / 0.01)) / 10,)

    assert best_rate(score, 1.0, Search(trials=6)) == pytest.approx(0.01, rel=0.3)


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("optimum", [300, 3e4])
def test_tuning_leaves_a_plateau_of_rates_that_are_too_low(optimum, offset):
    def score(rate):
        return (float(np.float32(offset + (1 - rate / optimum) ** 2)),)

    found = best_rate(score, 0.003, Search(6, extensions=18), untrained=offset + 1)
    assert found == pytest.approx(optimum, rel=0.3)


def test_tuning_from_a_minimum_finds_no_best_rate():
    with pytest.raises(BenchError, match="No best rate"):
        best_rate(lambda rate: (1 + 1e-7 + rate**20,), 1.0, Search(6), untrained=1.0)


def test_tuning_passes_a_lucky_rate_among_unstable_ones():
    def score(rate):
        unstable = 0.8 if rate == 1 else 5.0
        return (unstable if rate > 0.1 else 0.1 + abs(math.log(rate / 0.03)) / 10,)

    assert best_rate(score, 1.0, Search(6), untrained=1.0) < 0.1


def test_a_second_look_overrules_a_lucky_seed():
    def score(rate):
        return (1 + abs(math.log(rate)),)

    def final_score(rate):
        return math.inf if rate >= 1 else score(rate)[0]

    assert 0.5 < best_rate(score, 1.0, Search(6), final_score=final_score) < 1


def test_tuning_gives_up_when_every_rate_diverges():
    with pytest.raises(BenchError, match="No best rate"):
        best_rate(lambda rate: (math.inf,), 1.0, Search(trials=5))


def test_tuning_looks_at_validation_data_alone(report):
    # Eight steps leave x = 1 − (1 − rate)⁸, which validation wants at one half.
    rate, _ = make_runner(report).tune(SGD, Search(trials=10))
    assert rate == pytest.approx(1 - 0.5 ** (1 / 8), rel=0.1)


def test_the_schedule_is_set_for_the_runs_own_length(report):
    runner = make_runner(report, dataclasses.replace(MEAN, scheduled=True))
    for steps in (20, 70):
        rates = 0.02 * np.interp(
            (np.arange(steps) + 0.5) / steps, [0, 0.05, 1], [0, 1, 0]
        )
        trial = runner.trial(SGD, 0.02, 0, steps)
        assert trial.loss() == pytest.approx(np.prod(1 - rates) ** 2 / 2, rel=1e-4)


def test_an_epoch_repeats_no_example():
    first, second = MEAN.order(0, 6).reshape(2, -1)
    assert len(set(first)) == len(set(second)) == 9
    assert list(first) != list(second)
    np.testing.assert_array_equal(MEAN.order(0, 4), MEAN.order(0, 6)[:4])


def test_finished_trials_are_recalled_diverged_ones_too(report):
    first = [make_runner(report).trials(SGD, rate, [0]) for rate in (0.1, 1e30)]
    assert first[1][0].loss() == math.inf
    unbuildable = Contestant("plain", None, 0.01)
    again = [make_runner(report).trials(unbuildable, rate, [0]) for rate in (0.1, 1e30)]
    assert again == first


@pytest.mark.parametrize(
    "content", [None, "{", "[1]", '{"format": 99}', '{"format": 1}']
)
def test_other_results_are_neither_mixed_in_nor_lost(report, content):
    make_runner(report).trial(SGD, 0.1, 0)
    path = report.out / "mean.json"
    if content:
        path.write_text(content)
    before = path.read_text()
    with pytest.raises(BenchError, match=r"mean\.json.*--out"):
        make_runner(report, dataclasses.replace(MEAN, batch_size=5))
    assert path.read_text() == before


def test_a_plain_functions_run_ends_inside_a_stretch(report):
    bowl = Problem(
        "bowl", lambda seed: 1.0, lambda x, _: {"loss": x**2 / 2}, 50, scheduled=False
    )
    trial = make_runner(report, bowl).trial(SGD, 0.5, 0, steps=7)
    assert trial.curve == [[step, 0.25**step / 2] for step in range(7)]
    assert trial.loss() == 0.25**7 / 2


def test_names_stay_text(report, capsys):
    name = r"[red]a|b $\oops$"
    report.table("table", "Title", [{"Optimizer": name}])
    assert name in capsys.readouterr().out
    assert r"\[red]a\|b" in (report.out / "table.md").read_text()
    figure, axes = plots.panels(1, 1)
    plots.losses(axes[0, 0], name, {f"_{name}": [(0, 1.0)]})
    report.plot("plot", figure)
    assert axes[0, 0].get_legend().get_texts()[0].get_text() == f"_{name}"


def test_median_and_range():
    assert median_and_range([3, math.inf, 1], ".0f", "> 9") == "3 (1 to > 9)"
    assert median_and_range([2, 2], ".0f") == "2"


def test_an_untuned_contestant_keeps_its_rate(report):
    untuned = dataclasses.replace(SGD, rate=1e-7, untuned=True)
    assert make_runner(report).tune(untuned, Search(trials=6)) == (1e-7, True)

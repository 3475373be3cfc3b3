import functools
import itertools
import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_diabetes

import curvopt
from curvopt.bench import Comparison, compare
from curvopt.bench.racing import entrants, runner, schedule, splits, timing
from tests.helpers import repeat, stepper

quiet = functools.partial(compare, progress=False, steps=20, seeds=2)
INPUTS = np.random.default_rng(0).standard_normal((200, 3), np.float32)
TARGETS = INPUTS @ np.float32([1, -2, 3]) + np.sin(np.arange(200, dtype=np.float32))
BATCHES = [(INPUTS[i : i + 16], TARGETS[i : i + 16]) for i in range(0, 200, 16)]


def split(batches, batch_size, steps):
    unset = {"validation": None, "test": None}
    return splits.split(batches, batch_size, steps, unset, probe=None)


def misfit(weights, batch):
    return jnp.mean((batch[0] @ weights - batch[1]) ** 2)


def ravine(x):
    return jnp.sum(jnp.array([1.0, 300.0]) * (x - 1) ** 2) - 5


def explosive(rate):
    return optax.scale(jnp.nan)


@pytest.fixture(autouse=True)
def costs(monkeypatch):
    """Stands in for the clock: each name's seconds for a stretch, or else one."""
    seconds = {}

    def interleaved(calls, *_):
        for call in calls.values():
            call()
        return {entry: seconds.get(entry.name, 1.0) for entry in calls}

    monkeypatch.setattr(timing, "interleaved", interleaved)
    return seconds


@pytest.mark.parametrize(
    ("rate", "cost", "best"),
    [
        (0.1, 0.5, "other"),
        (0.1, 0.8, "base"),
        (0.3, 2.0, "other"),
        (0.3, 4.0, "base"),
        (0.07, 1.0, "base"),
        (0.07, 0.25, "other"),
    ],
)
def test_the_verdict_weighs_steps_by_their_cost(costs, rate, cost, best):
    costs["other"] = cost
    field = {"base": optax.scale(-0.1), "other": optax.scale(-rate)}
    result = quiet(lambda x: x**2 / 2, 1.0, None, field)
    base, other = result.standings.values()
    # Each step multiplies x by 1 − rate.
    steps = 20 * math.log(0.9) / math.log(1 - rate)
    assert other.seconds / base.seconds == pytest.approx(cost * steps / 20, rel=0.02)
    assert result.best == best
    assert ("At equal steps, other" in str(result)) == (rate > 0.1 and best == "base")


@pytest.mark.parametrize("steps", [2, 10, 11, 30, 500])
def test_the_pasted_schedule_is_the_one_that_runs(steps):
    counts = jnp.arange(steps + 2)
    pasted = eval(schedule.code(0.0173, steps), {"optax": optax})
    expected = 0.0173 * schedule.multiplier(counts, steps)
    np.testing.assert_allclose(pasted(counts), expected, rtol=1e-5, atol=1e-8)
    assert expected[0] > 0


def test_the_default_field_on_a_full_batch_with_a_negative_loss():
    result = quiet(ravine, jnp.array([-30.0, 2.0]), steps=40)
    names = ["L-BFGS", "AdamW", "quasi_newton", "ROC", "AngularGrad"]
    assert list(result.standings) == names
    assert result.best in ("quasi_newton", "L-BFGS")
    assert result.code("L-BFGS").startswith("tx = optax.lbfgs(memory_size=10")
    assert result.standings["L-BFGS"].loss == pytest.approx(-5)
    assert result.standings["quasi_newton"].loss == pytest.approx(-5)
    assert len(result.standings["AdamW"].trials) == 1
    assert result.code("quasi_newton").startswith("tx = curvopt.quasi_newton()  # pass")
    assert result.plot().axes[0].get_yscale() == "linear"


def test_the_default_field_on_mini_batches():
    field = entrants.defaults({"w": jnp.ones((3, 2)), "b": 0.0}, full_batch=False)
    names = [contestant.name for contestant in field]
    assert names == ["AdamW", "Muon", "low_rank", "kronecker", "ROC", "AngularGrad"]


def test_rows_are_ranked_by_seconds_with_failures_last(costs):
    costs.update({"base": 3.0, "quick": 1.0, "still": 0.1, "middling": 2.0})
    field = dict.fromkeys(costs, optax.scale(-0.1)) | {"still": optax.set_to_zero()}
    lines = str(quiet(lambda x: x**2 / 2, 1.0, None, field)).splitlines()
    assert [line.split()[0] for line in lines[4:8]] == [
        "quick",
        "middling",
        "base",
        "still",
    ]


def test_a_baseline_that_ends_above_its_start_is_never_kept(tmp_path):
    field = {"too fast": optax.scale(-2.1), "slow": optax.scale(-0.01)}
    result = quiet(lambda x: x**2 / 2, 1.0, None, field)
    assert result.standings["too fast"].stable
    assert result.standings["too fast"].outcome == "no gain"
    assert result.best == "slow"
    result.save(tmp_path / "saved.json")
    assert str(Comparison.load(tmp_path / "saved.json")) == str(result)
    alone = quiet(lambda x: x**2 / 2, 1.0, None, [field["too fast"]])
    assert alone.best is None
    assert "tx =" not in str(alone)


def test_a_quick_run_that_stops_short_of_a_known_minimum_is_never_chosen(costs):
    costs.update({"base": 1.0, "quick": 1e-3, "exact": 1e3})
    rates = {"base": 0.02, "quick": 0.05, "exact": 1.0}
    field = {name: optax.scale(-rate) for name, rate in rates.items()}
    result = quiet(lambda x: x**2 / 2 + 1, 1.0, None, field)
    outcomes = [standing.outcome for standing in result.standings.values()]
    assert outcomes == ["stopped short", "stopped short", "succeeded"]
    assert result.best == "exact"
    assert "base stops short, and exact does not" in str(result)


def test_a_baseline_that_hardly_moves_is_not_kept_however_cheap(costs):
    costs["idle"] = 1e-6
    field = {"idle": optax.scale(-1e-4), "working": optax.scale(-0.1)}
    result = quiet(misfit, jnp.zeros(3), BATCHES, field)
    assert result.standings["idle"].outcome == "stopped short"
    assert result.best == "working"


@pytest.mark.slow
def test_residuals_let_gauss_newton_enter():
    def residuals(weights, batch):
        return batch[0] @ weights - batch[1]

    whole = [(INPUTS, TARGETS)]
    result = quiet(residuals, jnp.zeros(3), whole, residuals=True)
    [squares] = np.linalg.lstsq(INPUTS, TARGETS)[1]
    assert result.standings["gauss_newton"].loss == pytest.approx(squares / 2, rel=1e-5)
    assert result.standings["gauss_newton"].steps < result.standings["AdamW"].steps
    assert "residual_fn" in result.code("gauss_newton")


def test_muons_line_can_be_pasted():
    [line] = entrants.entrants([curvopt.bench.muon]).values()
    assert line.startswith("tx = curvopt.bench.muon(")


def test_adamw_loses_a_decay_that_harms_it_and_its_line_says_so(tmp_path):
    def far(x):
        return jnp.sum((x - 100) ** 2)

    fixed = functools.partial(optax.adamw, weight_decay=0.1)
    result = quiet(far, jnp.zeros(2), optimizers=[optax.adamw, fixed], steps=60)
    tuned, given = result.standings.values()
    assert set(tuned.settings) == {"nesterov", "b2", "weight_decay"}
    assert tuned.settings["weight_decay"] == 0
    assert not given.settings
    assert tuned.loss < given.loss / 100

    scope, x = {"optax": optax}, jnp.zeros(2)
    exec(result.code("adamw"), scope)
    step = jax.jit(stepper(scope["tx"], jax.grad(far), far))
    x, _ = repeat(step, x, scope["tx"].init(x), 60)
    assert far(x) == pytest.approx(tuned.loss, rel=0.05, abs=1e-6)
    result.save(tmp_path / "saved.json")
    assert str(Comparison.load(tmp_path / "saved.json")) == str(result)


def test_a_tuned_label_may_be_another_entrys_name_and_lbfgs_gets_no_rate():
    fixed = [functools.partial(curvopt.low_rank, weight_decay=d) for d in (0.0, 0.1)]
    field = [curvopt.low_rank, *fixed, optax.lbfgs]
    result = quiet(ravine, jnp.zeros(2), optimizers=field)
    tuned, *given, lbfgs = result.standings.values()
    label = f"low_rank, weight_decay={tuned.settings['weight_decay']}"
    assert label in [standing.name for standing in given]
    assert lbfgs.rate is None
    assert lbfgs.loss == pytest.approx(-5)


def test_the_pasted_line_repeats_the_run():
    field = [functools.partial(optax.sgd, momentum=0.5)]
    result = quiet(ravine, jnp.zeros(2), optimizers=field, steps=30)
    scope = {"optax": optax}
    exec(str(result).splitlines()[-1], scope)
    tx, x = scope["tx"], jnp.zeros(2)
    state = tx.init(x)
    for _ in range(30):
        updates, state = tx.update(jax.grad(ravine)(x), state)
        x = optax.apply_updates(x, updates)
    found = result.standings["sgd, momentum=0.5"].loss
    assert ravine(x) + 5 == pytest.approx(found + 5, rel=1e-4)


def test_a_contestant_that_diverges_loses_and_the_rest_go_on(tmp_path):
    name = r"<b>[red]$\oops$"
    result = quiet(misfit, jnp.zeros(3), BATCHES, {name: explosive, "SGD": optax.sgd})
    assert result.best == "SGD"
    assert result.standings[name].loss == math.inf
    # What is left is the noise in the targets.
    assert result.standings["SGD"].loss == pytest.approx(0.5, abs=0.15)
    assert name in str(result)
    assert "diverged" in str(result)
    assert "&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    result.plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    result.save(tmp_path / "result.json")
    json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    again = Comparison.load(tmp_path / "result.json")
    assert (str(again), again.standings) == (str(result), result.standings)


def test_nothing_is_advised_when_all_diverge():
    result = quiet(ravine, jnp.zeros(2), optimizers=[explosive])
    assert result.best is None
    assert "Every optimizer diverged" in result._repr_html_()
    with pytest.raises(ValueError, match="none to choose"):
        result.code()


def test_a_tie_keeps_the_baseline_and_progress_shows(capsys):
    field = {"first": optax.adam, "second": optax.adam}
    result = quiet(
        misfit, np.zeros(3), (INPUTS, TARGETS), field, batch_size=8, progress=True
    )
    first, second = result.standings.values()
    assert (first.rate, first.trials) == (second.rate, second.trials)
    assert first.trials[0] != first.trials[1]
    assert result.best == "first"
    assert "second (2 of 2)" in capsys.readouterr().out


def test_a_near_copy_of_the_baseline_does_not_win_on_a_plateau():
    field = [functools.partial(optax.adamw, weight_decay=d) for d in (1e-4, 0.0)]
    result = quiet(misfit, jnp.zeros(3), BATCHES, field, steps=600)
    first, second = result.standings.values()
    assert first.steps == pytest.approx(second.steps, rel=0.1)
    assert result.best == first.name


def test_unscaled_targets_do_not_leave_the_baseline_untrained():
    whole = [(INPUTS, 1e5 * TARGETS)]
    result = quiet(misfit, jnp.zeros(3), whole, [optax.adam], steps=100)
    assert result.standings["adam"].loss == pytest.approx(0.5e10, rel=0.1)


def test_tuning_looks_below_rates_whose_runs_blow_up():
    field = {"ROC": curvopt.roc}
    options = {"batch_size": 32, "steps": 100}
    params = {"w": jnp.zeros(10), "b": 0.0}

    def loss(params, batch):
        return misfit(params["w"], (batch[0], batch[1] - params["b"]))

    result = quiet(loss, params, load_diabetes(return_X_y=True), field, **options)
    # The targets' variance is 5,930.
    assert result.standings["ROC"].loss < 5000


def test_a_wild_start_does_not_blur_the_target():
    def cliff_then_bowl(x):
        return jnp.where(x < 1, 1e9, 0) + (x - 10) ** 2

    field = {"near": optax.scale(-0.1), "stops short": optax.scale(-0.03)}
    _, short = quiet(cliff_then_bowl, 0.0, None, field).standings.values()
    assert short.steps == [math.inf]


def test_an_optimizer_that_finds_its_own_scale_gets_started():
    result = quiet(
        misfit, jnp.zeros(3), BATCHES[:1], [optax.contrib.prodigy], steps=100
    )
    assert result.standings["prodigy"].loss < 1


def test_optimizers_that_need_more_than_gradients():
    field = [optax.lbfgs(), optax.polyak_sgd(f_min=-5.0)]
    result = quiet(
        lambda x: (ravine(x), "aux"), lambda seed: jnp.zeros(2) - seed, None, field
    )
    lbfgs, polyak = result.standings.values()
    assert lbfgs.loss == pytest.approx(-5)
    assert polyak.loss < 0
    assert polyak.trials[0] != polyak.trials[1]
    assert "not tuned" in str(result)
    assert result.code("optimizers[1]") == "tx = optimizers[1]"


def test_a_rejected_trial_is_neither_the_answer_nor_the_end():
    def cliff(x):
        return jnp.where(x < 1.01, jnp.sqrt(1 + (x - 1) ** 2), jnp.nan)

    result = quiet(cliff, -50.0, optimizers=[curvopt.quasi_newton], steps=10)
    [trial] = result.standings["quasi_newton"].trials
    assert len(trial.curve) < 10
    assert trial.loss() == min(loss for _, loss in trial.curve) < 50


def test_complex_params_descend():
    result = quiet(lambda z: jnp.abs(z - 1j) ** 2, jnp.array(1 + 0j), None, [optax.sgd])
    assert result.standings["sgd"].loss < 1e-6


def scaled_misfit(scales):
    return lambda weights, batch: misfit(scales * weights, batch)


def race(**changes):
    """A call, from new objects each time."""
    return {
        "loss": scaled_misfit(np.ones(3, np.float32)),
        "params": np.zeros(3, np.float32),
        "batches": (INPUTS.copy(), TARGETS.copy()),
        "optimizers": {"SGD": lambda rate: optax.sgd(rate, momentum=0.5)},
        "batch_size": 16,
        "steps": 8,
    } | changes


def test_an_interrupted_call_resumes_and_no_other_call_does(tmp_path, monkeypatch):
    run, labels = runner.Runner._run, []

    def interrupted(self, label, *arguments):
        labels.append(label)
        if len(labels) == 3:
            raise KeyboardInterrupt
        return run(self, label, *arguments)

    monkeypatch.setattr(runner.Runner, "_run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        quiet(**race(), out=tmp_path)
    with pytest.raises(ValueError, match="not of a finished"):
        Comparison.load(tmp_path / "compare.json")
    resumed = quiet(**race(), out=str(tmp_path))
    assert len(labels) == len(set(labels)) + 1
    assert resumed.standings == quiet(**race()).standings
    assert Comparison.load(tmp_path / "compare.json").standings == resumed.standings

    before = (tmp_path / "compare.json").read_text()
    others = {
        # At the initial params these losses are equal.
        "loss": race(loss=scaled_misfit(np.float32([1, 1, 2]))),
        "params": race(params=np.float32([0, 0, 1e-9])),
        "data": race(batches=(INPUTS, np.append(TARGETS[:-1], TARGETS[0]))),
        "optimizer 'SGD'": race(optimizers={"SGD": lambda r: optax.sgd(r, 0.6)}),
        "(batch_size|data)": race(batch_size=8),
        "steps": race(steps=9),
        "seeds": race(seeds=1),
        "trials": race(trials=7),
    }
    for setting, arguments in others.items():
        with pytest.raises(ValueError, match=f"made with {setting} .* with `out`"):
            quiet(**arguments, out=tmp_path)
    assert (tmp_path / "compare.json").read_text() == before


def spoiled(array, index, value=np.nan):
    copy = array.copy()
    copy[index] = value
    return copy


@pytest.mark.parametrize(
    ("changes", "position"),
    [
        (
            {"batches": (spoiled(INPUTS, (197, 2)), TARGETS)},
            "`batches[0][197, 2]` is nan",
        ),
        ({"test": (INPUTS, spoiled(TARGETS, 40, -np.inf))}, "`test[1][40]` is -inf"),
        (
            {"batches": [(spoiled(INPUTS, 3), TARGETS)], "batch_size": None},
            "`batches[0][0][3, 0]`",
        ),
        (
            {
                "batches": iter([*BATCHES, (INPUTS, spoiled(TARGETS, 5))]),
                "batch_size": None,
            },
            "`batches[13][1][5]`",
        ),
    ],
)
def test_data_that_is_not_finite_is_named_by_position(changes, position):
    with pytest.raises(ValueError, match=re.escape(position)):
        quiet(**race(**changes))


def test_missing_values_that_the_loss_masks_are_allowed():
    def masked(weights, batch):
        return misfit(weights, jax.tree.map(jnp.nan_to_num, batch))

    result = quiet(**race(loss=masked, batches=(spoiled(INPUTS, 7), TARGETS)))
    assert result.standings["SGD"].loss < 2


@pytest.mark.parametrize("form", ["arrays", "list", "stream"])
def test_held_out_data_is_never_trained_on(form):
    numbers = np.arange(200)
    if form == "arrays":
        sets = split({"x": numbers}, 8, 10)
    else:
        batches = [{"x": part} for part in np.array_split(numbers, 23)]
        sets = split(iter(batches) if form == "stream" else batches, None, 10)
    train = [sets[0]] if form == "arrays" else sets[0]
    parts = [
        np.concatenate([batch["x"] for batch in batches])
        for batches in (train, *sets[2].values())
    ]
    assert sorted(np.concatenate(parts)) == list(numbers)
    assert [20 <= len(part) <= 27 for part in parts] == [False, True, True]


def test_given_sets_are_used_whole_and_weighted_by_size():
    still = {"still": optax.set_to_zero()}
    held_out = INPUTS[:21], TARGETS[:21]
    result = quiet(
        misfit, jnp.ones(3), (INPUTS, TARGETS), still, batch_size=16, test=held_out
    )
    assert result.standings["still"].loss == pytest.approx(
        misfit(jnp.ones(3), held_out)
    )


def test_an_endless_stream_that_reuses_its_buffer(monkeypatch):
    def stream():
        buffer = np.zeros(2)
        for number in itertools.count():
            buffer[:] = number
            yield buffer

    assert len({batch[0] for batch in split(stream(), None, 30)[0]}) > 30
    monkeypatch.setattr(splits, "MOST_STREAMED_BYTES", 100)
    with pytest.raises(ValueError, match="after 7 batches"):
        split(stream(), None, 30)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batches": (INPUTS, TARGETS)}, "pass `batch_size`"),
        ({"batches": [INPUTS, TARGETS]}, "inputs and targets"),
        ({"batches": iter([])}, "used up"),
        ({"batches": BATCHES[:3]}, "3 whole batches, but 4"),
        ({"batches": ["text"]}, "arrays of numbers"),
        ({"batch_size": 16}, "leave `batch_size` out"),
        ({"batches": BATCHES[:12], "batch_size": 4}, "leave `batch_size` out"),
        ({"batches": None, "batch_size": 4}, "needs data"),
        ({"batches": BATCHES[:1], "test": BATCHES}, "`test` is for mini-batches"),
        ({"batches": None}, r"loss\(params\)"),
        ({"params": jnp.zeros(3, int)}, "floating-point"),
        ({"params": jnp.full(3, jnp.nan)}, "initial params is nan"),
        ({"loss": lambda w, batch: w}, "real scalar"),
        ({"optimizers": optax.adam(0.1)}, "a dict or a list"),
        ({"optimizers": []}, "empty"),
        ({"optimizers": ["adam"]}, r"`optimizers\[0\]` must be"),
        ({"optimizers": [optax.adam, optax.adam]}, "'adam' twice"),
        ({"optimizers": {"odd": lambda rate: rate}}, "must make a transformation"),
        ({"optimizers": {"odd": lambda rate: optax.sgd(2 * rate)}}, "given a schedule"),
        ({"optimizers": [curvopt.gauss_newton]}, "residuals=True"),
        ({"steps": 0}, "`steps`"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"loss": misfit, "params": jnp.zeros(3), "batches": BATCHES} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        quiet(**arguments)

"""Result files that the releases wrote, whole and damaged."""

import copy
import dataclasses
import json
import math
import shutil
import sys
import types
from pathlib import Path

import jax
import pytest

from curvopt.bench import Comparison, cli
from curvopt.bench.baselines import solvers
from curvopt.bench.errors import BenchError
from curvopt.bench.problems import cutest
from curvopt.bench.racing import results
from curvopt.bench.racing.runner import Runner
from curvopt.bench.suites import fit
from tests.bench.test_commands import rows
from tests.bench.test_fit import VALLEY
from tests.bench.test_runner import MEAN, SGD

STORED = Path(__file__).parents[1] / "stored"
COMPARISON = STORED / "0.2.0/results/comparison.json"
SCHEDULED = dataclasses.replace(MEAN, scheduled=True)
SHORT_FIT = dataclasses.replace(VALLEY, steps=12)
SOLVERS = solvers.LBFGSB, solvers.OPTAX_LBFGS, solvers.ADAM


@pytest.fixture(params=["0.1.0", "0.2.0"])
def folder(request, tmp_path, monkeypatch):
    """A release's files, on the machine and the versions that they name."""
    shutil.copytree(STORED / request.param / "results", tmp_path, dirs_exist_ok=True)
    setup = read(tmp_path / "cutest-gradient-seconds.json")["setup"]
    monkeypatch.setattr(results, "environment", lambda: setup)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    sources = [
        types.SimpleNamespace(name=name, num_variables=lambda: 2)
        for name in ("QUICK", "SLOW")
    ]
    module = types.SimpleNamespace(unconstrained_minimisation_problems=sources)
    monkeypatch.setitem(sys.modules, "sif2jax", module)
    return tmp_path


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def unbuildable(contestant):
    return dataclasses.replace(contestant, build=None)


def recall_trials(report):
    runner = Runner(SCHEDULED, report, report.out)
    return [runner.trial(unbuildable(SGD), rate, 0) for rate in (0.5, 1e30)]


def recall_fits(report):
    runner = Runner(SHORT_FIT, report, report.out)
    return list(fit._to_solve(runner, list(map(unbuildable, SOLVERS))).values())


def recall_steps(report):
    case = "--tree mlp --dtype float32 --interface jit eager --optimizer roc"
    command, arguments, _ = cli.app.parse_args(["bench", "step", *case.split()])
    command(**arguments.kwargs, out=report.out)


def recall_choice(report):
    chosen = results.Results(report.out / "cutest-gradient-seconds.json")
    return [problem.name for problem in cutest.problems(chosen)]


def test_training_trials_are_recalled_and_are_what_a_run_gives(folder, report):
    stable, diverged = recall_trials(report)
    fresh = Runner(SCHEDULED, report, None).trial(SGD, 0.5, 0)
    assert stable.rate == 0.5
    assert dict(stable.curve) == pytest.approx(dict(fresh.curve), rel=1e-5)
    assert stable.loss() == pytest.approx(fresh.loss(), rel=1e-5)
    assert diverged.loss() == math.inf


def test_a_constant_rate_trial_is_recalled(report, monkeypatch):
    stored = STORED / "0.1.0/results/constant-rate.json"
    shutil.copy(stored, report.out / "mean.json")
    monkeypatch.setattr(results, "environment", lambda: read(stored)["setup"])
    trial = Runner(MEAN, report, report.out).trial(unbuildable(SGD), 0.5, 0)
    assert trial.loss() == 0.5**17


def test_fits_are_recalled_and_are_what_a_run_gives(folder, report):
    assert recall_fits(report) == [math.inf, 10, math.inf]
    with jax.enable_x64(True):
        stored, fresh = (Runner(SHORT_FIT, report, out) for out in (folder, None))
        for solver in SOLVERS:
            [old] = stored.tuned(unbuildable(solver), fit.SEARCH, [0])
            [new] = fresh.tuned(solver, fit.SEARCH, [0])
            assert dict(old.curve) == pytest.approx(dict(new.curve))
            assert (old.rate, old.loss()) == pytest.approx((new.rate, new.loss()))


def test_step_timings_give_the_same_table(folder, report):
    table = rows(folder / "step.md")
    (folder / "step.md").unlink()
    recall_steps(report)
    assert rows(folder / "step.md") == table != {}


def test_the_choice_of_cutest_problems_is_kept(folder, report):
    assert recall_choice(report) == ["QUICK"]


def test_new_trials_leave_every_stored_record_as_it_was(folder, report):
    before = read(folder / "mean.json")
    Runner(SCHEDULED, report, folder).trial(SGD, 0.25, 0)
    after = read(folder / "mean.json")
    del after["records"]["plain, rate 0.25, 8 steps, seed 0"]
    assert after == before


def test_a_comparison_keeps_its_outcomes_and_its_ranks():
    path = STORED / "0.3.0/results/comparison.json"
    result = Comparison.load(path)
    assert f"{result}\n" == path.with_suffix(".txt").read_text(encoding="utf-8")
    assert result.standings["still"].outcome == "no gain"


def test_a_comparison_prints_and_saves_what_it_stored(tmp_path):
    result = Comparison.load(COMPARISON)
    assert f"{result}\n" == COMPARISON.with_suffix(".txt").read_text(encoding="utf-8")
    result.save(tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_bytes() == COMPARISON.read_bytes()
    early = Comparison.load(COMPARISON.with_stem("comparison-early"))
    assert "Steps to adamw's" in early._repr_html_().replace("&#x27;", "'")
    assert early.standings["quasi_newton"].loss == pytest.approx(-5)
    assert early.code("adamw").startswith("tx = optax.adamw(optax.warmup_cosine")


def damaged(value):
    """Copies in which one part is of the wrong type, or one field is missing."""
    yield 5 if isinstance(value, str) else "text"
    if isinstance(value, (dict, list)):
        yield None
        for key in value if isinstance(value, dict) else range(len(value))[:1]:
            for part in damaged(value[key]):
                (changed := copy.copy(value))[key] = part
                yield changed
    if isinstance(value, dict):
        yield from ({k: v for k, v in value.items() if k != key} for key in value)


@pytest.mark.parametrize("folder", ["0.2.0"], indirect=True)
@pytest.mark.parametrize(
    ("name", "key", "recall"),
    [
        ("mean", "plain, rate 0.5, 8 steps, seed 0", recall_trials),
        ("rosenbrock", "optax.lbfgs, rate 0, seed 0", recall_fits),
        ("rosenbrock", "start", recall_fits),
        ("step", "mlp, float32, jit, Adam, ROC", recall_steps),
        ("cutest-gradient-seconds", "QUICK", recall_choice),
        (
            "comparison",
            "comparison",
            lambda r: Comparison.load(r.out / "comparison.json"),
        ),
    ],
)
def test_a_damaged_record_is_named_and_left_alone(folder, report, name, key, recall):
    path = folder / f"{name}.json"
    content = read(path)
    nulls = [None] if key == "QUICK" else []
    for record in *damaged(content["records"][key]), *nulls:
        text = json.dumps(content | {"records": content["records"] | {key: record}})
        path.write_text(text)
        with pytest.raises(
            BenchError, match=rf"{name}\.json, records\['{key}'"
        ) as error:
            recall(report)
        assert ("--out" in str(error.value)) == (name != "comparison")
        assert path.read_text() == text


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"format": 2, "setup": {}, "records": {}}']
)
def test_loading_another_file_gives_advice_for_python(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"other\.json.*`Comparison.save` wrote\.$"):
        Comparison.load(tmp_path / "other.json")


def test_a_failed_save_leaves_no_draft(tmp_path, monkeypatch):
    result = Comparison.load(COMPARISON)
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError, match="is a folder"):
        result.save(tmp_path / "folder")

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(PermissionError):
        result.save(tmp_path / "file.json")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]

import dataclasses
import math
import re

import jax
import numpy as np
import pytest

from curvopt.bench import cli
from curvopt.bench.baselines.optimizers import MUON
from curvopt.bench.problems import datasets, shapes, structured, workloads
from curvopt.bench.problems.networks import Transformer
from curvopt.bench.racing import results, standings
from curvopt.bench.racing.contestants import named
from curvopt.bench.racing.runner import Runner
from curvopt.bench.suites import scaling, sketch
from tests.bench.test_commands import rows


@pytest.mark.parametrize(
    ("target", "steps"),
    [
        (1 / 800, 800),
        (1 / 300, 300),
        (1 / 1000, 1000),
        (1 / 1601, math.inf),
        (1 / 20, 20),
        (2, 1),
    ],
)
def test_steps_to_target_on_a_power_law(target, steps):
    assert standings.steps_to_target(lambda n: 1 / n, target, 800) == pytest.approx(
        steps
    )


def test_a_shorter_run_that_diverges_is_not_interpolated():
    def loss_after(steps):
        return 1.0 if steps >= 800 else math.inf

    assert standings.steps_to_target(loss_after, 2.0, 800) == 800


def test_steps_to_target_where_long_runs_overfit():
    def loss_after(steps):
        return max(1 / steps, steps / 100**2)

    assert standings.steps_to_target(loss_after, 1 / 80, 800) == pytest.approx(80)


def test_steps_to_a_negative_target():
    found = standings.steps_to_target(lambda n: -math.log(n), -math.log(300), 800)
    assert found == pytest.approx(300)


def test_the_race_reports_steps_to_adamws_loss(report, monkeypatch):
    problem = dataclasses.replace(workloads.digits(), steps=64)
    monkeypatch.setattr(workloads, "load", lambda *_: problem)
    options = [
        "--workload",
        "mnist-mlp",
        "--optimizer",
        "roc",
        "--out",
        str(report.out),
    ]
    cli.main(["bench", "train", *options])
    table = rows(report.out / "digits.md")
    assert list(table) == ["AdamW", "ROC"]
    assert table["AdamW"][2] == "64"
    assert table["AdamW"][-2] == "1.00"
    assert "nesterov=" in table["AdamW"][-1]
    assert (report.out / "train.png").exists()
    cli.main(["bench", "rates", *options])
    _, slow, tuned, _ = rows(report.out / "rates.md")["digits"]
    assert slow != tuned == table["ROC"][1]


@pytest.mark.slow
def test_sizes_varies_the_width_and_then_the_batch(report, data_folders):
    data = map(str, data_folders(datasets.SHAKESPEARE))
    options = ["--width", "4", "--batch", "2", "8", "--steps", "8", "--data", *data]
    cli.main(
        ["bench", "sizes", *options, "--optimizer", "adam", "--out", str(report.out)]
    )
    table = (report.out / "sizes.md").read_text()
    assert re.findall(r"\| (\d+) +\| (\d+) +\| Adam", table) == [("4", "2"), ("4", "8")]
    with pytest.raises(SystemExit, match="multiple of 4"):
        cli.main(["bench", "sizes", "--width", "6"])


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("fashion-cnn", datasets.FASHION_MNIST[-1]),
        ("autoencoder", datasets.MNIST[-1]),
        ("transformer", datasets.SHAKESPEARE),
        ("wide-transformer", datasets.SHAKESPEARE),
        ("recurrent", datasets.SHAKESPEARE),
        ("vision-transformer", datasets.FASHION_MNIST[-1]),
    ],
)
@pytest.mark.slow
def test_workloads_learn(report, data_folders, name, source):
    problem = workloads.load(name, data_folders(source))
    trial = Runner(problem, report, None).trial(MUON, 0.01, 0, 40)
    assert trial.loss() < 0.75 * trial.curve[0][1]


def test_the_transformer_cannot_see_ahead():
    model, tokens = Transformer(5, 8, 1, 2), np.array([[0, 1, 2, 3], [0, 1, 2, 4]])
    logits, _ = jax.jit(model.init_with_output)(jax.random.key(0), tokens)
    np.testing.assert_allclose(logits[0, :3], logits[1, :3], atol=1e-6)
    assert not np.allclose(logits[0, 3], logits[1, 3])


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("mlp", 109_386), ("resnet50", 25_557_032), ("gpt2", 124_439_808)],
)
def test_trees_have_their_models_sizes(name, parameters):
    assert sum(map(math.prod, shapes.TREES[name]())) == parameters


def test_step_measures_each_interface(tmp_path):
    cli.main(
        [
            "bench",
            "step",
            *["--tree", "mlp", "--dtype", "float32", "--optimizer", "roc"],
            "--out",
            str(tmp_path),
        ]
    )
    records = results.load(tmp_path / "step.json", "")["records"]
    assert len(records) == 6
    for case, costs in records.items():
        assert costs["ROC"]["state_bytes"] / costs["Adam"][
            "state_bytes"
        ] == pytest.approx(1.5, rel=1e-3)
        in_parts = "eager" in case or "nnx" in case
        assert ("temporary_bytes" in costs["ROC"]) != in_parts
    assert "(1.50)" in (tmp_path / "step.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_both_solvers_are_right_through_each_interface(tmp_path):
    through = ["--interface", "vmap", "linen", "nnx", "sharded"]
    cli.main(
        ["bench", "interfaces", "--size", "small", *through, "--out", str(tmp_path)]
    )
    table = rows(tmp_path / "interfaces.md")
    assert len(table) == 8
    assert [case for case, row in table.items() if "wrong" in row[0]] == []


@pytest.mark.parametrize(("index", "rate"), [(0, 1.0), (1, 1.0), (2, 0.003)])
def test_the_sketched_radius_is_close_in_training(index, rate):
    problem = dataclasses.replace(structured.problems()[index], steps=100)
    errors = sketch.errors(problem, rate)
    assert 0 < np.percentile(errors, 95) < 0.1


def test_element_granularity_takes_a_third_of_the_steps(report, monkeypatch):
    monkeypatch.setattr(scaling, "MOMENTA", (0.0, 0.7))
    monkeypatch.setattr(scaling, "FIELD", named("roc", "roc-element"))
    cli.main(["bench", "scaling", "--problem", "separable", "--out", str(report.out)])
    whole, element = (
        int(row[0].split()[0]) for row in rows(report.out / "scaling.md").values()
    )
    assert element <= whole / 3

import pytest

from curvopt.bench.problems import datasets
from curvopt.bench.reports.report import Report
from curvopt.bench.suites import torch as suite
from curvopt.bench.torch import language, steps
from tests.bench.test_commands import rows


@pytest.fixture
def device():
    """The benchmarks place their own tensors."""


def test_the_step_table(tmp_path):
    steps.step_cost(
        Report(tmp_path, quiet=True), {"two": lambda: [(4, 3), (3,)]}, "cpu"
    )
    cells = rows(tmp_path / "step.md")["two"]
    assert [float(cell.split()[0]) > 0 for cell in cells] == [True] * len(steps.FIELD)


def test_both_pinn_solvers_get_the_same_evaluations(tmp_path):
    suite.torch("pinn", steps=150, seeds=1, out=tmp_path)
    for error, evaluations, _ in rows(tmp_path / "pinn.md").values():
        assert float(error) < 0.1
        assert abs(int(evaluations) - 150) <= 2


def test_every_optimizer_trains_gpt2(tmp_path, data_folders, monkeypatch):
    task = language.Task(
        "scratch", 4, 2, 4, 1, 1.0, folders=data_folders(datasets.SHAKESPEARE)
    )
    monkeypatch.setattr(language, "_in_a_new_process", language._peak_bytes)
    language.race(Report(tmp_path, quiet=True), task, 1)
    table = rows(tmp_path / "scratch.md")
    assert list(table) == ["AdamW", "Muon", "SOAP", "LowRank"]
    # Guessing among the 65 characters has a loss of 4.17.
    assert all(float(row[1]) < 4 for row in table.values())

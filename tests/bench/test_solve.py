import jax
import numpy as np
import pytest

from curvopt.bench.baselines import calls
from curvopt.bench.problems import curves, datasets
from curvopt.bench.suites import solve
from tests.bench.test_commands import rows
from tests.bench.test_fit import VALLEY


@pytest.mark.parametrize("name", curves.GENERATED)
def test_a_generated_fits_answer_is_stationary_and_its_start_is_not(name):
    fits = curves.generated(name, 8)
    assert fits.stationary(fits.answers).all()
    assert not fits.stationary(fits.starts).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(curves.NIST.keys() - {"Lanczos1"}))
def test_nists_certified_values_are_stationary_in_our_models(name, data_folders):
    """Lanczos1's loss at its minimum is all rounding."""
    fits = curves.nist(name, data_folders(datasets.NIST[name]))
    assert fits.stationary(fits.answers).all()


def test_nists_files_may_have_windows_line_ends(data_folders, tmp_path):
    source = datasets.NIST["Misra1a"]
    content = datasets.read(source, data_folders(source))
    (tmp_path / "Misra1a.dat").write_bytes(content.replace(b"\n", b"\r\n"))
    assert curves.nist("Misra1a", [tmp_path]).starts.tolist() == [
        [500, 1e-4],
        [250, 5e-4],
    ]


def test_a_success_away_from_any_stationary_point_is_counted(report, monkeypatch):
    def idle(solver, loss, starts, data):
        return starts, np.ones(len(starts), bool), np.ones(len(starts), int)

    monkeypatch.setattr(calls, "by_scipy", idle)
    solve.accuracy(
        report, "curves", [curves.generated("line", 6)], solve.field(["float32"])
    )
    table = rows(report.out / "curves.md")
    assert table["minimize, float32"][:3] == ["6", "6", "0"]
    assert table["SciPy BFGS"] == ["0", "6", "6", "1"]


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_each_timed_call_heeds_its_budget(report):
    for name, call in calls.timed(VALLEY, 2, batched=False).items():
        short, long = (VALLEY.loss(jax.device_get(call(n)), None) for n in (5, 300))
        assert long < short, name
        assert short > 1, name
    solve.seconds(report, [(VALLEY, False)])
    assert "–" not in rows(report.out / "seconds.md")["rosenbrock"]


@pytest.mark.slow
def test_the_compilation_table(report):
    solve.compilation(report, "mlp")
    table = rows(report.out / "compile.md")
    assert list(table) == ["Adam", "quasi_newton"]
    assert all(float(seconds) > 0 for [seconds] in table.values())

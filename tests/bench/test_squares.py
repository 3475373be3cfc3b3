import jax
import numpy as np
import pytest

from curvopt.bench.baselines import fitters
from curvopt.bench.problems import curves, datasets, pinns
from curvopt.bench.suites import pinn, squares
from tests.bench.test_commands import rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]


@pytest.mark.parametrize(
    "names", [["BoxBOD", "MGH10", "MGH17"], ["Bennett5", "Thurber", "Lanczos3"]]
)
def test_nists_hardest_sets_are_certified(names, data_folders, report):
    sets = [curves.nist(name, data_folders(datasets.NIST[name])) for name in names]
    squares.certified(report, sets, [fitters.OURS, fitters.PEERS[0]])
    right, digits, *_ = rows(report.out / "nist.md")["least_squares"]
    assert (right, float(digits) > 9) == ("6", True)
    assert all(float(d) > 4 for [d] in rows(report.out / "errors.md").values())


def test_every_timed_solver_finds_the_answers(report):
    squares.seconds(report, [fitters.OURS, *fitters.PEERS[2:]], 1)
    table = rows(report.out / "seconds.md")
    assert {"least_squares", "SciPy lm", "Optimistix LM, eager"} <= set(table)
    assert "right" not in str(table)


def test_gauss_newton_gets_quasi_newtons_seconds(tmp_path):
    pinn.pinn("poisson", evaluations=300, seeds=1, out=tmp_path)
    params, points, seconds, *errors, _, _ = rows(tmp_path / "pinn.md")["poisson"]
    assert (params, points) == ("501", "512")
    assert float(seconds) > 0
    assert 0 < float(errors[0]) < 0.01


def test_allen_cahns_solution_has_converged_and_its_points_make_its_loss():
    fine, coarse = pinns.allen_cahn_grid(), pinns.allen_cahn_grid(99 * 8)
    assert np.linalg.norm(fine - coarse) < 1e-7 * np.linalg.norm(fine)
    network = pinns.allen_cahn("small", (4,), 64)
    start, kinds = (
        network.init(0),
        zip(network.residuals(), network.points, strict=True),
    )
    by_point = [jax.vmap(f, (None, 0))(start, points) for f, points in kinds]
    loss = network.problem().loss(start, network.points)
    assert loss == pytest.approx(np.sum(np.concatenate(by_point) ** 2))

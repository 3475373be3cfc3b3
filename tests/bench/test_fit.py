import dataclasses
import json
import math

import jax
import numpy as np
import pytest

from curvopt.bench import cli
from curvopt.bench.baselines import solvers
from curvopt.bench.problems import convex, functions, pinns
from curvopt.bench.racing.contestants import QUASI_NEWTON
from curvopt.bench.racing.problem import fit_problem
from curvopt.bench.racing.runner import Runner
from curvopt.bench.racing.trial import Trial
from curvopt.bench.suites import fit
from tests.bench.test_commands import rows

pytestmark = pytest.mark.usefixtures("x64")
VALLEY = fit_problem(
    "rosenbrock", functions.rosenbrock().init, functions.rosenbrock().metrics, 300
)


@pytest.mark.parametrize("solver", fit.FIELD, ids=lambda solver: solver.name)
def test_every_evaluation_is_counted(solver):
    calls = []

    def metrics(x, data):
        jax.debug.callback(lambda: calls.append(1))
        return VALLEY.metrics(x, data)

    loop = solver.loop(dataclasses.replace(VALLEY, metrics=metrics), solver)
    [run] = loop(0.01, 25, 0)
    jax.effects_barrier()
    assert 25 <= len(run.losses) == len(calls)
    assert VALLEY.loss(run.answer, None) < 10


def test_evaluations_to_a_target():
    run = Trial(0, [(1, 9.0), (4, 2.0), (7, 1.0)], None, {})
    assert [run.first_at(t) for t in (2.0, 1.5, 0.5)] == [4, 7, math.inf]


def test_the_tables(report, monkeypatch):
    field = (QUASI_NEWTON, solvers.LBFGSB, solvers.ADAM)
    monkeypatch.setattr(fit, "FIELD", field)
    fit.regressions(report, [VALLEY])
    ours, theirs, adam = (
        row[0] for row in rows(report.out / "regressions.md").values()
    )
    assert 20 < int(ours) < 60
    fit.collection(report, "cutest", [VALLEY], field)
    table = rows(report.out / "cutest.md")
    assert table["quasi_newton"][0] == f"1, {int(theirs) / int(ours):.2f}"
    assert table["Adam, tuned"][0] == f"1, {int(theirs) / int(adam):.2f}"
    fit.timed(report, "plot", [VALLEY], solvers.LBFGSB, [0])
    assert int(rows(report.out / "rosenbrock.md")["quasi_newton"][0]) > int(ours)
    assert (report.out / "plot.png").exists()


@pytest.mark.parametrize(
    "solver", fit.COLLECTIONS["cutest-bounded"], ids=lambda s: s.name
)
def test_bounds_reach_the_solvers(solver):
    [run] = solver.loop(
        dataclasses.replace(VALLEY, bounds=(-2, np.array([0.5, 2]))), solver
    )(0, 99, 0)
    np.testing.assert_allclose(run.answer, [0.5, 0.25], rtol=1e-6)


def test_the_burgers_reference_solves_the_equation():
    x, t, h = np.array([-0.6, 0.02, 0.3]), np.array([0.2, 0.5, 0.9]), 1e-5
    u, right, left, later, sooner = (
        pinns.burgers_exact(x + dx, t + dt)
        for dx, dt in [(0, 0), (h, 0), (-h, 0), (0, h), (0, -h)]
    )
    advection = (later - sooner + u * (right - left)) / (2 * h)
    diffusion = pinns.VISCOSITY * (right - 2 * u + left) / h**2
    np.testing.assert_allclose(advection, diffusion, atol=1e-3)
    np.testing.assert_allclose(pinns.burgers_exact(x, 0 * t), -np.sin(np.pi * x))


@pytest.mark.slow
def test_a_pinn_ends_far_more_accurate_than_with_lbfgsb(report):
    runner = Runner(
        dataclasses.replace(pinns.poisson("p", (12, 12)).problem(), steps=1000),
        report,
        None,
    )
    ours, theirs = (
        runner.trial(s, 0, 0).held_out["test"]["error"]
        for s in (QUASI_NEWTON, solvers.LBFGSB)
    )
    assert ours < theirs / 10 < 0.01


@pytest.mark.slow
def test_an_unscaled_regression_takes_a_tenth_of_the_evaluations(report):
    runner = Runner(convex.regressions()[0], report, None)
    theirs = runner.trial(solvers.LBFGSB, 0, 0)
    ours = runner.trial(QUASI_NEWTON, 0, 0).first_at(theirs.lowest + 1e-6)
    assert ours < theirs.first_at(theirs.lowest + 1e-6) / 10


def test_the_command_runs_in_float64_on_the_budget_given(tmp_path, monkeypatch):
    jax.config.update("jax_enable_x64", False)
    monkeypatch.setattr(fit, "FIELD", [solvers.LBFGSB])
    monkeypatch.setattr(convex, "regressions", lambda: [VALLEY])
    cli.main(
        ["bench", "fit", "regressions", "--evaluations", "5", "--out", str(tmp_path)]
    )
    records = json.loads((tmp_path / "rosenbrock.json").read_text())["records"]
    assert records["start"] == pytest.approx(24.2, rel=1e-12)
    assert records["SciPy L-BFGS-B, rate 0, seed 0"]["curve"][-1][0] == 5


def test_only_the_named_problems_run(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "FIELD", [solvers.LBFGSB])
    command = ["bench", "fit", "regressions", "--out", str(tmp_path), "--problem"]
    with pytest.raises(SystemExit, match="--problem must name"):
        cli.main([*command, "poisson"])
    cli.main([*command, "diabetes-linear"])
    assert [path.stem for path in tmp_path.glob("*.json")] == ["diabetes-linear"]

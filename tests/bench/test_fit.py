import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from curvopt.bench import functions
from curvopt.bench.fitting import pinns, real_data, solvers
from curvopt.bench.fitting.race import Fit, Race
from curvopt.bench.suites import fit
from tests.bench.test_commands import rows

pytestmark = pytest.mark.usefixtures("x64")
VALLEY = dataclasses.replace(functions.rosenbrock(), steps=300)


@pytest.mark.parametrize("solver", solvers.FIELD, ids=lambda solver: solver.name)
def test_every_evaluation_is_counted(solver):
    calls = []

    def metrics(x, data):
        jax.debug.callback(lambda: calls.append(1))
        return VALLEY.metrics(x, data)

    solve = solver.prepare(dataclasses.replace(VALLEY, metrics=metrics))
    losses, answer = solve(jnp.array([-1.2, 1.0]), 25, 0.01)
    jax.effects_barrier()
    assert 25 <= len(losses) == len(calls)
    assert VALLEY.loss(answer, None) < 10


def test_evaluations_to_a_target():
    run = Fit([(1, 9.0), (4, 2.0), (7, 1.0)], {})
    assert [run.evaluations_to(t) for t in (2.0, 1.5, 0.5)] == [4, 7, math.inf]


def test_the_tables(report, monkeypatch):
    field = (solvers.OURS[0], solvers.LBFGSB, solvers.ADAM)
    monkeypatch.setattr(fit, "FIELD", field)
    fit.regressions(report, [VALLEY])
    ours, theirs, adam = (
        row[0] for row in rows(report.out / "regressions.md").values()
    )
    assert 20 < int(ours) < 60
    fit.collection(report, [VALLEY])
    table = rows(report.out / "cutest.md")
    assert table["quasi_newton"][0] == f"1, {int(theirs) / int(ours):.2f}"
    assert table["Adam, tuned"][0] == f"1, {int(theirs) / int(adam):.2f}"
    fit.timed(report, "plot", [VALLEY], solvers.LBFGSB, [0])
    assert int(rows(report.out / "rosenbrock.md")["quasi_newton"][0]) > int(ours)
    assert (report.out / "plot.png").exists()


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


def test_a_pinn_ends_far_more_accurate_than_with_lbfgsb(tmp_path):
    race = Race(dataclasses.replace(pinns.poisson("p", (12, 12)), steps=1000), tmp_path)
    ours, theirs = (
        race.fit(s).answer["error"] for s in (solvers.OURS[0], solvers.LBFGSB)
    )
    assert ours < theirs / 10 < 0.01


def test_an_unscaled_regression_takes_a_tenth_of_the_evaluations(tmp_path):
    race = Race(real_data.regressions()[0], tmp_path)
    theirs = race.fit(solvers.LBFGSB)
    ours = race.fit(solvers.OURS[0]).evaluations_to(theirs.lowest + 1e-6)
    assert ours < theirs.evaluations_to(theirs.lowest + 1e-6) / 10

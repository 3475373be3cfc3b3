"""`least_squares`, against SciPy and against answers that are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from scipy import optimize

import curvopt
from curvopt.bench.problems import curves
from curvopt.core.data import is_spoiled

slow, x64 = pytest.mark.slow, pytest.mark.usefixtures("x64")
close = np.testing.assert_allclose
T = np.linspace(0, 5, 40)
NOISE = np.random.default_rng(0).normal(0, 0.05, T.shape)
Y = 3 * np.exp(-T / 1.5) + 0.5 + NOISE
START = np.array([1.0, 1.0, 0.0])


@pytest.fixture(autouse=True)
def fresh_arrays(monkeypatch):
    """JAX caches a NumPy array's conversion, whether or not 64-bit mode has changed."""
    for name in "T", "Y", "NOISE", "START", "BROWN":
        monkeypatch.setitem(globals(), name, globals()[name].copy())


def curve(t, height, lifetime, floor, xp=np):
    return height * xp.exp(-t / lifetime) + floor


def misfit(p, point):
    return curve(point[0], *p, xp=jnp) - point[1]


def fit(y=None, **options):
    data = T, Y if y is None else y
    return curvopt.least_squares(misfit, START, data=data, **options)


def by_scipy(y=Y, start=None, **options):
    tight = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    return optimize.curve_fit(
        curve, T, y, start or START, method="trf", **tight, **options
    )


@x64
@pytest.mark.parametrize("absolute", [False, pytest.param(True, marks=slow)])
def test_params_and_covariance_are_curve_fits(absolute):
    result = fit(covariance=True, absolute_sigma=absolute)
    best, covariance = by_scipy(absolute_sigma=absolute)
    assert result.success
    close(result.params, best, 1e-7)
    close(result.covariance, covariance, 1e-5)
    close(result.standard_errors**2, np.diag(covariance), 1e-5)
    close(result.value, np.sum((curve(T, *best) - Y) ** 2) / 2, 1e-12)
    assert result.grad_norm < 1e-8
    assert result.jacobians <= result.evaluations + 1 < 30


@x64
@pytest.mark.parametrize(
    "loss", ["huber", *(pytest.param(x, marks=slow) for x in ("soft_l1", "cauchy"))]
)
def test_robust_losses_are_scipys(loss):
    y = Y + 4 * (np.arange(40) % 9 == 4)
    result = fit(y, loss=loss, loss_scale=0.1, covariance=True)
    best, covariance = by_scipy(y, loss=loss, f_scale=0.1)
    assert result.success
    close(result.params, best, 1e-6)
    close(result.covariance, covariance, 1e-4)


@slow
@x64
@pytest.mark.parametrize("solver", ["qr", "cholesky", "kernel", "cg"])
def test_each_solver_finds_the_bounded_answer(solver):
    bounds = [0, 0, 0.6], [2.9, 9, 9]
    result = fit(bounds=bounds, solver=solver, covariance=True)
    tight = {"bounds": bounds, "xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
    expected = optimize.least_squares(lambda p: curve(T, *p) - Y, [1, 1, 1], **tight)
    assert result.success
    close(result.params, expected.x, 1e-6)
    assert result.params[2] == 0.6
    np.testing.assert_array_equal(
        result.standard_errors == 0, expected.active_mask != 0
    )


@slow
@x64
def test_many_bounds_hold_at_once():
    rng = np.random.default_rng(1)
    matrices = rng.normal(size=(50, 30, 20)) + 2 * rng.normal(size=(50, 30, 1))
    targets = rng.normal(size=(50, 30)) * 5

    def solve(a, b):
        return curvopt.least_squares(lambda x: a @ x - b, np.zeros(20), bounds=(0, 1))

    result = jax.jit(jax.vmap(solve))(matrices, targets)
    assert result.success.all()
    for a, b, found in zip(matrices, targets, result.params, strict=True):
        close(found, optimize.lsq_linear(a, b, (0, 1), "bvls", 1e-14).x, atol=1e-8)


@x64
def test_fixed_params_keep_their_value_and_cost_no_freedom():
    def named(p, t, y):
        return curve(t, p["free"][0], p["free"][1], p["floor"], jnp) - y + p["free"][2]

    start = {"free": np.array([1, 1, 0]), "floor": 0.5}
    fixed = {"free": [False, False, True], "floor": True}
    result = curvopt.least_squares(
        named, start, args=(T, Y), fixed=fixed, covariance=True
    )
    best, covariance = optimize.curve_fit(lambda t, a, b: curve(t, a, b, 0.5), T, Y)
    assert result.params["floor"] == 0.5
    close(result.params["free"], [*best, 0], 1e-6)
    close(result.standard_errors["free"] ** 2, [*np.diag(covariance), 0], 1e-4)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=slow)])
def test_what_the_data_cannot_determine_has_an_infinite_error(dtype):
    def redundant(p, noise):
        y = (Y + (noise - 1) * NOISE).astype(dtype)
        return (
            curve(T.astype(dtype), p[0] * p[1], p[2], 1e-3 * p[3] + 1e4 * p[4], jnp) - y
        )

    with jax.enable_x64(dtype == "float64"):
        start = jnp.array([1, 2, 1, 1, 0, 7], dtype)
        for noise in 1.0, 0.0:
            result = curvopt.least_squares(
                redundant, start, args=(noise,), covariance=True
            )
            best, covariance = by_scipy(Y + (noise - 1) * NOISE)
            assert result.success
            assert np.isposinf(result.standard_errors).tolist() == [1, 1, 0, 1, 1, 1]
            close(result.params[2], best[1], 1e-3)
            close(result.params[0] * result.params[1], best[0], 1e-3)
            assert result.params[5] == 7
            error = (covariance[1, 1] * 37 / 34) ** 0.5
            close(result.standard_errors[2], error, 1e-2, atol=1e-5)


def test_no_more_points_than_params_gives_infinite_errors():
    result = curvopt.least_squares(
        lambda p: jnp.array([p @ p - 4, p[0] - p[1]]), jnp.ones(3), covariance=True
    )
    assert result.success
    assert result.value < 1e-11
    assert np.isposinf(result.standard_errors).all()


@slow
@x64
def test_the_condition_number_is_not_squared():
    powers = np.vander(np.linspace(0, 1, 60), 15)
    assert np.linalg.cond(powers) > 1e10
    result = curvopt.least_squares(
        lambda p: powers @ p - powers.sum(1), np.zeros(15), covariance=True
    )
    assert result.success
    close(result.params, 1, 1e-4)
    assert np.isfinite(result.standard_errors).all()


@slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", curves.GENERATED)
def test_fits_in_random_units(name, dtype):
    fits = curves.generated(name, 40, seed=7)
    with jax.enable_x64(dtype == "float64"):
        starts, data = jax.tree.map(lambda x: x.astype(dtype), (fits.starts, fits.data))
        result = jax.vmap(
            lambda p, data: curvopt.least_squares(fits.residuals, p, args=(data,))
        )(starts, data)
    assert result.success.all()
    assert fits.errors(result.params).max() < (1e-3 if dtype == "float32" else 1e-8)


def test_residuals_whose_squares_leave_float32():
    def scaled(p, unit):
        return misfit(p, (T, Y)) * unit

    best, covariance = by_scipy()
    for unit in 1e-25, 1e25:
        result = curvopt.least_squares(scaled, START, args=(unit,), covariance=True)
        assert result.success
        close(result.params, best, 1e-3)
        close(result.covariance, covariance, 1e-2)


@x64
def test_complex_residuals_and_params():
    omega = np.geomspace(0.1, 10, 20)

    def impedance(p, omega):
        return p["gain"] / (1 + 1j * omega * p["time"])

    measured = impedance({"gain": 2 - 1j, "time": 0.7}, omega)
    result = curvopt.least_squares(
        lambda p, point: impedance(p, point[0]) - point[1],
        {"gain": 1j, "time": 2.0},
        data=(omega, measured),
        loss="soft_l1",
    )
    assert result.success
    assert result.params == pytest.approx({"gain": 2 - 1j, "time": 0.7}, rel=1e-10)


BROWN = np.arange(1, 21) / 5
ENDINGS = {
    "nan-trials": (lambda p: jnp.log(p) + 5, [1.0, 2], [np.exp(-5)] * 2),
    "perfect-start": (lambda p: p - 1, [1.0, 1], [1, 1]),
    "zero-answer": (
        lambda p: jnp.array([p[0] + 10 * p[1], p[0] ** 2]),
        [3.0, 1],
        [0, 0],
    ),
    "far-answer": (lambda p: p - jnp.array([1e9, -1e-9]), [1e-12, 1], [1e9, -1e-9]),
    "vanishing-column": (lambda p: (p[0] ** 2 + 1, p[1] - 3), [2.0, 0], [0, 3]),
    "start-on-it": (lambda p: (p[0] ** 2 + 1, p[1] - 3), [1e-9, 0], [0, 3]),
    "crest": (lambda p: (jnp.cos(p[0]) + 2, p[1] - 3), [2.0, 0], [np.pi, 3]),
    "huge-start": (
        lambda p: p[0] * jnp.exp(p[1] * T) - 2 * np.exp(T / 2),
        [1.0, 8],
        [2, 0.5],
    ),
    "hidden-offset": (
        lambda p: 1e4 + p[0] * jnp.exp(-T / p[1]) - (1e4 + 30 * np.exp(-T / 2)),
        [20.0, 1],
        [30, 2],
    ),
    "large-residual": (
        lambda p: (
            (p[0] + BROWN * p[1] - np.exp(BROWN)) ** 2
            + (p[2] + p[3] * np.sin(BROWN) - np.cos(BROWN)) ** 2
        ),
        [25.0, 5, -5, -1],
        [-11.59444, 13.20363, -0.4034395, 0.2367788],
    ),
}


@slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ENDINGS)
def test_awkward_problems_converge(name, dtype):
    residuals, start, answer = ENDINGS[name]
    with jax.enable_x64(dtype == "float64"):
        result = curvopt.least_squares(residuals, np.array(start, dtype))
    assert result.success
    error = 1e-5 if dtype == "float64" else 2e-2
    close(result.params, answer, error, atol=error * (0 in answer))


@jax.custom_jvp
def wrong_sign(x):
    return x


wrong_sign.defjvps(lambda tangent, _, x: -tangent)


@pytest.mark.parametrize(
    "residuals",
    [
        lambda p: wrong_sign(p) - 5,
        pytest.param(lambda p: jnp.where(p < 2, p - 5, jnp.nan), marks=slow),
        pytest.param(lambda p: jnp.abs(p - 0.3) + 1, marks=slow),
    ],
    ids=["wrong-sign", "wall", "kink"],
)
def test_no_success_without_a_stationary_point(residuals):
    result = curvopt.least_squares(residuals, 1.0)
    assert result.status == "stalled"
    assert result.value <= residuals(1.0) ** 2 / 2


@slow
def test_it_backs_off_from_an_infinite_jacobian():
    result = curvopt.least_squares(lambda p: jnp.sqrt(p) - 0.1, 1.0, bounds=(0, None))
    assert result.success
    close(result.params, 0.01, 1e-4)


def test_the_budget_holds_and_more_of_it_never_hurts():
    results = [fit(max_evaluations=budget) for budget in range(1, 6)]
    assert [r.evaluations for r in results] == [1, 2, 3, 4, 5]
    assert all(r.status == "out_of_evaluations" for r in results)
    values = [np.sum((curve(T, *r.params) - Y) ** 2) / 2 for r in results]
    close([r.value for r in results], values, 1e-4)
    assert values == sorted(values, reverse=True)
    assert 1e-3 < fit(tolerance=1.0).grad_norm <= 1


def test_a_nan_is_named_by_its_position():
    y = np.where(np.arange(40) == 17, np.nan, Y)
    with pytest.raises(ValueError, match=r"`data\[1\]\[17\]` is nan"):
        fit(y)
    assert jax.jit(fit)(y).status == "non_finite_start"


@slow
def test_a_nan_is_found_wherever_it_is_passed_and_may_be_masked():
    y = np.where(np.arange(40) == 17, np.nan, Y)
    with pytest.raises(ValueError, match=r"`args\[0\]\[1\]\[17\]` is nan"):
        curvopt.least_squares(misfit, START, args=((T, y),))
    with pytest.raises(ValueError, match=r"shape \(40,\) .* holds nan at \[17\]"):
        curvopt.least_squares(lambda p: misfit(p, (T, y)), START)
    assert curvopt.least_squares(jnp.log, -1.0).status == "non_finite_start"
    masked = curvopt.least_squares(
        lambda p, point: jnp.where(jnp.isnan(point[1]), 0, misfit(p, point)),
        START,
        data=(T, y),
    )
    close(masked.params, by_scipy(y, nan_policy="omit")[0], 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (T, Y[1:])}, r"same number of points.*'data\[1\]': 39"),
        ({"data": (T, 2.0)}, r"`data\[1\]` must be an array.*through `args`"),
        ({"data": (T[:0], Y[:0])}, "no residuals"),
        ({"loss": "l1"}, "`loss` must be one of"),
        ({"loss_scale": 0}, "`loss_scale` must be finite and positive"),
        ({"solver": "svd"}, "`solver` must be one of"),
        ({"args": T}, "`args` must be a tuple"),
        ({"residuals": [misfit] * 3}, "holds 3 functions"),
        ({"residuals": START}, "`residuals` must be a function"),
        ({"residuals": lambda p, point: None}, "must give floating-point"),
        ({"data": np.zeros((9000, 2)), "solver": "kernel"}, "at most 8,192 rows"),
    ],
)
def test_bad_calls(options, message):
    call = {"residuals": misfit, "params": START, "data": (T, Y)} | options
    with pytest.raises((TypeError, ValueError), match=message):
        curvopt.least_squares(**call)


def test_columns_may_be_lists():
    result = curvopt.least_squares(misfit, START, data=(T.tolist(), Y.tolist()))
    close(result.params, by_scipy()[0], 1e-3)


@slow
@x64
def test_several_kinds_of_point_and_a_prior():
    def prior(p):
        return (p[2] - 0.3) / 0.5

    sets = [(T[:15], Y[:15]), (T[15:], Y[15:]), None]
    result = curvopt.least_squares([misfit, misfit, prior], START, data=sets)
    joined = optimize.least_squares(lambda p: [*(curve(T, *p) - Y), prior(p)], START)
    close(result.params, joined.x, 1e-5)


@slow
@x64
def test_derivatives_of_the_solution():
    def lifetime(y, scale):
        return fit(y, loss="soft_l1", loss_scale=scale).params[1]

    by_data, by_scale = jax.grad(lifetime, (0, 1))(Y, 0.1)
    slopes = [
        (
            lifetime(Y + 1e-5 * dy, 0.1 + 1e-5 * ds)
            - lifetime(Y - 1e-5 * dy, 0.1 - 1e-5 * ds)
        )
        / 2e-5
        for dy, ds in ((NOISE, 0), (0, 1))
    ]
    close([by_data @ NOISE, by_scale], slopes, 1e-4)


@slow
@x64
def test_each_of_a_batch_ends_as_it_would_alone():
    ys = np.stack([Y, 30 * Y, np.full(40, np.nan), Y + 1])
    together = jax.vmap(lambda y: fit(y, max_evaluations=40))(ys)
    for i, y in enumerate(ys):
        alone = jax.jit(lambda y: fit(y, max_evaluations=40))(y)
        assert alone.status == together.status[i]
        assert abs(alone.evaluations - together.evaluations[i]) <= 1
        close(alone.params, together.params[i], 1e-6)


@slow
@pytest.mark.parametrize("size", [2, 20])
def test_functions_with_one_mode_of_differentiation(size):
    @jax.custom_vjp
    def reverse_only(x):
        return x**3

    reverse_only.defvjp(lambda x: (x**3, x), lambda x, w: (3 * x**2 * w,))

    def forward_only(x):
        loop = jax.lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * x), (0, x)
        )
        return loop[1]

    for cube in reverse_only, forward_only:
        result = curvopt.least_squares(
            lambda p, i, cube=cube: cube(p)[i % size] - 8,
            jnp.ones(size),
            data=np.arange(40),
        )
        close(result.params, 2, 1e-4)


@slow
@pytest.mark.parametrize("count", [3000, 1_000_000])
@pytest.mark.parametrize("by_point", [False, True])
def test_many_points_do_not_determine_a_product(count, by_point):
    x = np.linspace(0, 1, count)
    data = x, 1 + x + np.random.default_rng(0).normal(size=count)
    result = curvopt.least_squares(
        lambda p, point: p[0] * p[1] + p[2] * point[0] - point[1],
        np.array([1.3, 0.6, 0.0]),
        covariance=True,
        **{"data": data} if by_point else {"args": (data,)},
    )
    assert np.isposinf(result.standard_errors).tolist() == [True, True, False]


@slow
def test_a_valley_at_the_limit_of_float32_is_followed_or_admitted():
    x = 1.7e9 + np.linspace(0, 14400, 40)
    y = 3.5e-4 * (x - x[0]) + NOISE
    line = curvopt.least_squares(lambda p: p[0] + p[1] * x - y, np.ones(2))
    assert not line.success or line.params[1] == pytest.approx(3.5e-4, rel=0.2)
    powers = np.vander(np.linspace(1990, 2024, 40), 4)
    cubic = curvopt.least_squares(lambda p: powers @ p - Y, np.ones(4))
    assert not cubic.success or cubic.value < np.var(Y) * 20


@slow
def test_a_wall_of_nan_jacobians_ends_the_run_at_its_own_loss():
    def cut_off(p):
        return p - 5 + 0 * jnp.sqrt(jnp.maximum(2 - p, 0))

    # These are too many params for differences to stand in.
    result = curvopt.least_squares(cut_off, np.zeros(40))
    assert result.status == "stalled"
    close(result.value, np.sum(cut_off(result.params) ** 2) / 2, 1e-3)


AT_ZERO = {
    "power": lambda x, a, k, n, xp: a / (1 + (x / k) ** n),
    "quotient": lambda x, a, k, n, xp: a / (1 + (k / x) ** n),
    "logarithm": lambda x, a, k, n, xp: a / (1 + xp.exp(n * xp.log(k / x))),
    "root": lambda x, a, k, n, xp: a * xp.exp(-xp.sqrt(x / k)) + n * x / k,
}


@pytest.mark.parametrize("x64_mode", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize(
    "name",
    ["quotient", *(pytest.param(n, marks=slow) for n in AT_ZERO if n != "quotient")],
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_a_zero_dose_fits_as_in_curve_fit(name, x64_mode):
    def response(x, floor, *rest, xp=np):
        return floor + AT_ZERO[name](x, *rest, xp)

    doses = np.append(np.zeros(10), np.geomspace(1e-8, 1e-5, 30))
    y, start = response(doses, 0, 100, 4e-7, 0.7) + 20 * NOISE, [0, 80, 1e-6, 1.5]
    with jax.enable_x64(x64_mode):
        result = curvopt.least_squares(
            lambda p, point: response(point[0], *p, xp=jnp) - point[1],
            np.array(start),
            data=(doses, y),
            bounds=[(None, None), (0, None), (0, None), (0, 5)],
            covariance=True,
        )
    found, errors = map(np.asarray, (result.params, result.standard_errors))
    best, covariance = optimize.curve_fit(response, doses, y, [1, 100, 4e-7, 0.7])
    assert result.success
    assert (np.abs(found - best) < 0.01 * errors).all()
    close(errors, np.diag(covariance) ** 0.5, 0.01)


@slow
def test_differences_do_not_hide_a_kink():
    result = curvopt.least_squares(lambda p: T * (jnp.linalg.norm(p) - 1), np.zeros(2))
    assert not result.success


@slow
def test_differences_do_not_step_across_an_onset_far_from_the_origin():
    years = 2000 + 2 * T

    def onset(t, height, year, xp=np):
        return height * xp.sqrt(xp.maximum(t - year, 0))

    y = onset(years, 3, 2004.1) + NOISE
    result = curvopt.least_squares(
        lambda p: onset(years, *p, xp=jnp) - y, [2.0, 2003.3], covariance=True
    )
    best, covariance = optimize.curve_fit(onset, years, y, [3, 2004.1])
    assert result.success
    close(result.params, best, atol=1e-3)
    close(result.standard_errors, np.diag(covariance) ** 0.5, 0.02)


@pytest.mark.parametrize("start", [[0.2, 6.0], (0.2, 6), np.array([0.2, 6.0])])
def test_two_pairs_are_refused_since_they_could_be_two_sides(start):
    with pytest.raises(TypeError, match="With two variables"):
        curvopt.least_squares(lambda p: p, start, bounds=[(0, 1), (5, 10)])


@slow
def test_scipys_bounds_object():
    result = fit(bounds=optimize.Bounds([0, 0, 0.7], np.inf))
    close(
        result.params, by_scipy(bounds=([0, 0, 0.7], np.inf), start=[1, 1, 1])[0], 1e-4
    )


@slow
def test_derivatives_beside_integer_data_and_a_fixed_entry():
    def intercept(y):
        return curvopt.least_squares(
            lambda p, point: p[0] + p[1] * point[0] - point[1],
            np.zeros(2),
            data=(np.arange(40), y),
            fixed=[False, True],
        ).params[0]

    close(jax.grad(intercept)(Y), 1 / 40, 1e-4)


@slow
def test_tables_tuples_and_integers_that_would_wrap():
    table = pandas.DataFrame({"t": T, "y": Y})
    result = curvopt.least_squares(
        lambda p, row: misfit(p, (row["t"], row["y"])),
        [1, 1, 0],
        data=table,
        bounds=((0, 0, 0), (9, 9, 9)),
    )
    close(result.params, by_scipy()[0], 1e-3)
    for _ in range(2):
        table["y"] *= 10
        mean = curvopt.least_squares(lambda p: p - table["y"].to_numpy(), 0.0)
        close(mean.params, table["y"].mean(), 1e-4)
    with pytest.raises(
        ValueError, match=r"`data\[0\]` holds .* more digits than int32"
    ):
        curvopt.least_squares(misfit, START, data=(np.arange(40) * 10**8, Y))


STAMPS = 1.7e9 + 120 * T


def test_time_stamps_are_refused_in_float32_wherever_they_are_passed():
    def cooling(p, point):
        return misfit(p, (point[0] - 1.7e9, point[1]))

    for name, given in ("data", (STAMPS, Y)), ("args", ((STAMPS, Y),)):
        with pytest.raises(ValueError, match=rf"`{name}\[0\].*Subtract an origin"):
            curvopt.least_squares(cooling, START, **{name: given})
    with pytest.raises(ValueError, match=r"`args\[0\]`.*Subtract an origin"):
        curvopt.minimize(lambda p, t: jnp.sum((t - p) ** 2), 0.0, args=(STAMPS,))
    with pytest.raises(ValueError, match="starts within an array"):
        curvopt.least_squares(lambda p: p[0] * (STAMPS - p[1]) - Y, [1, STAMPS[9]])


@pytest.mark.parametrize(
    ("column", "spoiled"),
    [
        (np.column_stack([T, STAMPS]), True),
        (np.append(STAMPS, np.nan), True),
        (2020 + T, False),
        (1e6 + np.arange(9.0), False),
        (np.where(T < 1, 0.1 * 3, 0.3), False),
        (np.append(T, np.inf), False),
        (np.linspace(0, 1e-9, 10**6), False),
    ],
)
def test_only_what_float32_would_blur_is_refused(column, spoiled):
    assert is_spoiled(column) == spoiled
    with jax.enable_x64():
        assert not is_spoiled(column)


def test_text_dates_and_numpy_functions_get_their_own_advice():
    dated = pandas.DataFrame({"y": Y, "day": pandas.date_range("2020", periods=40)})
    with pytest.raises(TypeError, match=r"`data\['day'\]` holds datetime64.*origin"):
        curvopt.least_squares(lambda p, row: p - row["y"], 0.0, data=dated)
    with pytest.raises(TypeError, match=r"with jax\.numpy"):
        curvopt.least_squares(lambda p: curve(T, *p) - Y, START)


@slow
def test_bounds_by_name():
    result = curvopt.least_squares(
        lambda p: curve(T, **p, xp=jnp) - Y,
        {"height": 1, "lifetime": 1, "floor": 1},
        bounds={"floor": (0.7, None), "lifetime": [0, 9]},
    )
    best, _ = by_scipy(bounds=([0, 0, 0.7], np.inf), start=[1, 1, 1])
    close([result.params[k] for k in ("height", "lifetime", "floor")], best, 1e-4)

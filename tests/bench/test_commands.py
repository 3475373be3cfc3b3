import re
import subprocess
import sys

import jax
import pytest

from curvopt.bench import cli
from curvopt.bench.problems import datasets
from curvopt.bench.racing import results
from curvopt.bench.racing.contestants import named
from curvopt.bench.racing.runner import Runner
from curvopt.bench.suites import reproduce


def rows(path):
    """A saved table, by the first cell of each row."""
    lines = [
        line for line in path.read_text(encoding="utf-8").splitlines() if "|" in line
    ]
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
    return {row[0]: row[1:] for row in cells}


@pytest.mark.slow
def test_demo(tmp_path, capsys):
    cli.main(["demo", "--out", str(tmp_path)])
    train, minimise, fit = results.load(tmp_path / "demo.json", "")["records"].values()
    assert list(train) == ["AdamW", "low_rank", "ROC", "AngularGrad cos"]
    assert train["low_rank"]["loss"] < train["AdamW"]["loss"]
    for job, ours, count in (minimise, "minimize", 3), (fit, "least_squares", 2):
        losses = [finish["loss"] for finish in job.values()]
        assert losses == pytest.approx([job[ours]["loss"]] * count, rel=1e-4)
    # Half of 20,000 squares of noise.
    assert fit["least_squares"]["loss"] == pytest.approx(1e4 * 0.05**2, rel=0.03)
    assert list(rows(tmp_path / "demo.md")) == ["Train", "Minimise", "Fit"]
    assert "3 of 3" in capsys.readouterr().out
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_rosenbrock_gives_the_published_counts(tmp_path):
    cli.main(["reproduce", "rosenbrock", "--seeds", "2", "--out", str(tmp_path)])
    assert jax.numpy.zeros(()).dtype == "float32"
    table = rows(tmp_path / "rosenbrock.md")
    assert table["SGD+momentum"][:2] == ["9268", "9268"]
    assert table["Adam"][:2] == ["10346", "10346"]
    assert int(table["Adam"][3].split()[0]) < 1000
    assert len(table) == 7
    assert (tmp_path / "rosenbrock.png").exists()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["quadratic-10", "quadratic-100"])
def test_quadratics_keep_the_published_order(report, name):
    runner = Runner(reproduce.problem(name), report, report.out)
    rates = reproduce.EXPERIMENTS[name][1]
    steps = [runner.trial(c, rates[c], 0).reached for c in named("roc", "sgd", "adam")]
    assert steps == sorted(steps)


@pytest.mark.slow
def test_mnist_reaches_the_published_accuracies(report, data_folders):
    problem = reproduce.problem("mnist", data_folders(datasets.MNIST[-1]))
    runner = Runner(problem, report, report.out)
    _, rates, figures = reproduce.EXPERIMENTS["mnist"]
    published = {c: x for c, x in zip(rates, figures, strict=False) if x}
    assert [c.name for c in published] == ["ROC", "ROC, μ = 0.995", "Adam"]
    for contestant, figure in published.items():
        trial = runner.trial(contestant, rates[contestant], 0)
        assert trial.accuracy() > float(figure.split()[0]) - 0.5


def test_missing_data_stops_the_command_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("CURVOPT_DATA", str(tmp_path / "my data"))
    with pytest.raises(
        SystemExit, match=re.escape(f"is missing from {tmp_path}/my data.")
    ):
        cli.main(["reproduce", "--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())


COMMANDS = {
    "demo": "--out",
    "reproduce": "--data --out --seeds --epochs",
    "bench step": "--tree --dtype --interface --optimizer --out",
    "bench train": "--workload --optimizer --size --steps --data --out",
    "bench rates": "--workload --optimizer --size --data --out",
    "bench fit": "--problem --evaluations --data --out",
    "bench sketch": "--workload --data --out",
    "bench scaling": "--problem --out",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_an_option_without_values_is_refused(command, capsys):
    for option in COMMANDS[command].split():
        with pytest.raises(SystemExit) as stop:
            cli.app.parse_args(
                [*command.split(), option], exit_on_error=True, print_error=True
            )
        message = capsys.readouterr().err
        assert stop.value.code
        assert option in message
        assert "requires" in message


def test_an_empty_data_variable_names_no_folder(monkeypatch):
    monkeypatch.setenv("CURVOPT_DATA", "")
    _, arguments, _ = cli.app.parse_args(["reproduce"])
    assert not arguments.kwargs.get("data")


def without(modules, script):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({modules.split()}))\n"
    command = [sys.executable, "-c", blocked + script]
    return subprocess.run(command, capture_output=True, text=True)


def test_without_extras_the_optimizers_work_and_each_message_names_its_extra():
    script = """
import curvopt, curvopt.__main__
curvopt.roc().init(1.0)
try:
    curvopt.bench.compare
except ModuleNotFoundError as error:
    print(error)
curvopt.__main__.main()
"""
    result = without("chex cyclopts flax matplotlib pooch rich sklearn", script)
    assert 'pip install ".[compare]"' in result.stdout
    assert result.stderr.startswith("curvopt: The commands need the `bench` extra")
    assert 'pip install ".[bench]"' in result.stderr


def test_compare_needs_and_loads_only_its_own_extra():
    script = """
import curvopt, curvopt.__main__, optax
result = curvopt.bench.compare(abs, 1.0, None, [optax.sgd], steps=4, progress=False)
heavy = "matplotlib", "curvopt.bench.suites", "curvopt.bench.problems"
print(result.best, [name for name in heavy if name in sys.modules])
print(len(result.plot().axes))
curvopt.__main__.main()
"""
    result = without("cyclopts equinox flax optimistix pooch sklearn", script)
    assert result.stdout == "sgd []\n2\n"
    assert "`bench` extra (missing: cyclopts)" in result.stderr

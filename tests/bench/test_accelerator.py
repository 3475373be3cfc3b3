import os
import subprocess
import sys
from pathlib import Path

import pytest

from curvopt.bench import cli
from tests.pages import ROOT

SCRIPT = ROOT / ".ci/accelerator"


def accelerator(*arguments, cwd=None, python=Path(sys.executable).parent, **variables):
    path = f"{python}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "JAX_PLATFORMS": "cpu"} | variables
    command = [SCRIPT, *arguments]
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("mode", [[], ["--quick"]])
def test_every_part_is_a_valid_command_and_the_contract_is_covered(mode, tmp_path):
    echo = tmp_path / "python3"
    echo.write_text('#!/bin/sh\necho "$@"\n')
    echo.chmod(0o755)
    parts = [line.strip() for line in accelerator().stdout.splitlines()]
    parts = parts[parts.index("Parts:") + 2 :]
    result = accelerator(
        *mode, "--out", "t", *parts, cwd=tmp_path, python=tmp_path, CURVOPT_DATA="d"
    )
    assert result.returncode == 0
    calls = [line.split() for line in result.stdout.splitlines()]
    benchmarks = [call[2:] for call in calls if call[:2] == ["-m", "curvopt"]]
    commands = {
        cli.app.parse_args(x, exit_on_error=False)[0].__name__ for x in benchmarks
    }
    assert commands == {
        "step",
        "train",
        "sizes",
        "fit",
        "solve",
        "squares",
        "interfaces",
        "pinn",
        "torch",
    }
    files = {
        ROOT / word
        for call in calls
        for word in call
        if word.startswith("tests/contract")
    }
    assert files == set(ROOT.glob("tests/contract/test_*.py"))
    assert {path.parent.name for path in tmp_path.glob("t/*/log.txt")} == set(parts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["step-jit"], "finds no accelerator"),
        (["step"], "is no part"),
        (["--quick", "fit-large"], "fit-large needs data"),
    ],
)
def test_refusals(arguments, message, tmp_path):
    result = accelerator("--out", tmp_path, *arguments, CURVOPT_DATA="")
    assert result.returncode == 1
    assert message in result.stdout + result.stderr

import subprocess
import sys

import pytest

from tests.pages import ROOT


def run(*command, **options):
    """The output of a command that must succeed."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(python, *requirements):
    run(sys.executable, "-m", "uv", "pip", "install", "-p", python, *requirements)


def environment(folder):
    """The interpreter of a new virtual environment that holds only pip."""
    run(sys.executable, "-m", "uv", "venv", "--seed", "-p", sys.executable, folder)
    return folder / "bin" / "python"


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that both are checked."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "uv", "build", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))

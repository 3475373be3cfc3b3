import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

# A device holds a thread while it waits in a collective, and XLA starts those inside a
# branch beside those outside it. With one thread for each device, they can deadlock.
os.environ.setdefault("PJRT_NPROC", "32")
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=10, database=None
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--optimised",
        action="store_true",
        help="compile every test with XLA's usual optimisations, as users do",
    )


@pytest.fixture(autouse=True, scope="session")
def quick_session(tmp_path_factory):
    """Many tests compile the same step, and tracing makes much garbage to search."""
    cache = tmp_path_factory.mktemp("compiled")
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    gc.set_threshold(100_000, 50, 100)
    # SciPy's spinning threads would take the other worker's core.
    with threadpool_limits(1):
        yield


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Most tests spend their time compiling tiny programs. The benchmarks do not."""
    optimised = (
        request.config.getoption("--optimised")
        or request.path.is_relative_to(Path(__file__).with_name("bench"))
        or jax.default_backend() != "cpu"
    )
    jax.config.update("jax_disable_most_optimizations", not optimised)


@pytest.fixture
def eight_devices():
    if jax.device_count() != 8:
        pytest.skip("needs eight devices, which only a CPU can simulate")


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def data_folders():
    """Returns the folders that hold a data file, and skips the test without them."""

    def having(source):
        named = os.environ.get("CURVOPT_DATA", "").split(os.pathsep)
        folders = [Path(folder) for folder in named if folder]
        if not any((folder / source.path).exists() for folder in folders):
            stop = (
                pytest.fail if os.environ.get("CURVOPT_REQUIRE_DATA") else pytest.skip
            )
            stop(f"needs {source.path} under a folder named in CURVOPT_DATA")
        return folders

    return having

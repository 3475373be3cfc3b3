import gzip
import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from curvopt.bench.errors import BenchError
from curvopt.bench.problems import datasets

CONTENT = bytes([0, 0, 8, 2, 0, 0, 0, 2, 0, 0, 0, 3, *range(6)])
PACKED = gzip.compress(CONTENT, mtime=0)
SOURCE = datasets.Source("set/x.gz", "unused", hashlib.md5(CONTENT).hexdigest())
FAULTS = pytest.mark.parametrize(
    ("content", "message"),
    [
        (PACKED[:-12], "cut off or damaged"),
        (gzip.compress(b"other"), "is not set/x.gz.*MD5"),
        (b"<html>Sign in</html>", "is not set/x.gz.*MD5"),
        (b"", "is not set/x.gz, or is cut off"),
    ],
    ids=["cut-off", "wrong", "html", "empty"],
)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A source on a local server, and the file that is served for it."""
    monkeypatch.setenv("CURVOPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/x.gz"
        yield SOURCE._replace(url=url), tmp_path / "x.gz"
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "content"), [("set/x.gz", PACKED), ("x.gz", PACKED), ("set/x", CONTENT)]
)
def test_reads_from_a_folder(tmp_path, name, content):
    (tmp_path / "set").mkdir()
    (tmp_path / name).write_bytes(content)
    array = datasets.read_idx(SOURCE, [tmp_path / "absent", tmp_path])
    np.testing.assert_array_equal(array, [[0, 1, 2], [3, 4, 5]])


def test_a_named_folder_is_never_filled_by_download(served, tmp_path):
    source, file = served
    file.write_bytes(PACKED)
    with pytest.raises(BenchError, match=r"set/x\.gz is missing from .*absent"):
        datasets.read(source, [tmp_path / "absent"])


@FAULTS
def test_a_bad_file_is_named_and_left_alone(tmp_path, content, message):
    (tmp_path / "x.gz").write_bytes(content)
    with pytest.raises(BenchError, match=message) as error:
        datasets.read(SOURCE, [tmp_path])
    assert str(tmp_path / "x.gz") in str(error.value)
    assert (tmp_path / "x.gz").read_bytes() == content


def test_downloads_once(served):
    source, file = served
    file.write_bytes(PACKED)
    assert datasets.read(source, []) == CONTENT
    file.unlink()
    assert datasets.read(source, []) == CONTENT


@FAULTS
def test_a_bad_download_stays_out_of_the_cache(served, content, message):
    source, file = served
    file.write_bytes(content)
    with pytest.raises(BenchError, match=message):
        datasets.read(source, [])
    file.write_bytes(PACKED)
    assert datasets.read(source, []) == CONTENT


def test_a_failed_download_names_the_way_out(served):
    with pytest.raises(BenchError, match=r"404.*\n.*--data"):
        datasets.read(served[0], [])


def test_real_mnist(data_folders):
    folders = data_folders(datasets.MNIST[-1])
    assert datasets.read_idx(datasets.MNIST[0], folders).shape == (60_000, 28, 28)
    assert list(datasets.read_idx(datasets.MNIST[-1], folders)[:5]) == [7, 2, 1, 0, 4]


def test_another_data_sets_file_of_the_same_name_is_passed_over(tmp_path):
    for folder, content in ("other", b"other"), ("right", PACKED):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "x.gz").write_bytes(content)
    assert datasets.read(SOURCE, [tmp_path / "other", tmp_path / "right"]) == CONTENT

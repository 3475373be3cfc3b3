"""Public data sets, from the user's folders or a checksummed download."""

import gzip
import hashlib
import itertools
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pooch

from curvopt.bench.errors import BenchError


class Source(NamedTuple):
    """One file: its place under a data folder or the cache, and its origin.

    The MD5 is of the content after gunzip, since mirrors compress differently.
    """

    path: str
    url: str
    md5: str


def _idx_files(folder: str, url: str, *md5s: str) -> list[Source]:
    parts = itertools.product(("train", "t10k"), ("images-idx3", "labels-idx1"))
    names = (f"{split}-{kind}-ubyte.gz" for split, kind in parts)
    pairs = zip(names, md5s, strict=True)
    return [Source(f"{folder}/{name}", f"{url}/{name}", md5) for name, md5 in pairs]


MNIST = _idx_files(
    "mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist",
    "6bbc9ace898e44ae57da46a324031adb",
    "a25bea736e30d166cdddb491f175f624",
    "2646ac647ad5339dbf082846283269ea",
    "27ae3e4e09519cfbb04c329615203637",
)
FASHION_MNIST = _idx_files(
    "fashion-mnist",
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    "f4a8712d7a061bf5bd6d2ca38dc4d50a",
    "9018921c3c673c538a1fc5bad174d6f9",
    "8181f5470baa50b63fa0f6fddb340f0a",
    "15d484375f8d13e6eb1aabb0c3f46965",
)
SHAKESPEARE = Source(
    "tinyshakespeare.txt",
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "6fb458f1232090904fb40fe944165e91",
)


def read(source: Source, folders: Sequence[Path]) -> bytes:
    """A file's verified content. Only without `folders` is anything downloaded."""
    if not folders:
        return _verified(_download(source), source, "Delete it.")
    refusals = []
    names = source.path, Path(source.path).name
    for name, folder, suffix in itertools.product(names, folders, ("", ".gz")):
        if (path := folder.expanduser() / name.removesuffix(suffix)).is_file():
            try:
                return _verified(path, source, f"Get it from {source.url}.")
            except BenchError as error:
                # MNIST and Fashion-MNIST share their file names, so look further.
                refusals.append(error)
    if refusals:
        raise refusals[0]
    raise BenchError(
        f"{source.path} is missing from {', '.join(map(str, folders))}. Put it there "
        f"(from {source.url}), or leave out --data and CURVOPT_DATA to download it."
    )


def read_idx(source: Source, folders: Sequence[Path]) -> np.ndarray:
    """The array in a file of MNIST's format."""
    content = read(source, folders)
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _download(source: Source) -> Path:
    def download(url: str, file: str, cache: pooch.Pooch) -> None:
        # Pooch moves the file into the cache only after this returns.
        pooch.HTTPDownloader()(url, file, cache)
        _verified(Path(file), source, "Try again.", f"The download from {url}")

    urls, folder = {source.path: source.url}, pooch.os_cache("curvopt")
    cache = pooch.create(
        folder, "", env="CURVOPT_CACHE", registry=dict.fromkeys(urls), urls=urls
    )
    try:
        return Path(cache.fetch(source.path, downloader=download))
    except OSError as error:
        raise BenchError(
            f"Could not download {source.url}: {error}\n"
            f"Name a folder that holds {source.path} with --data or CURVOPT_DATA."
        ) from error


def _verified(path: Path, source: Source, advice: str, what: str = "") -> bytes:
    content, what = path.read_bytes(), what or str(path)
    try:
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BenchError(f"{what} is cut off or damaged ({error}). {advice}") from error
    found = hashlib.md5(content, usedforsecurity=False).hexdigest()
    if found != source.md5:
        raise BenchError(
            f"{what} is not {source.path}, or is cut off: the MD5 of its content is "
            f"{found}, not {source.md5}. {advice}"
        )
    return content

"""Public data sets, from the user's folders or a checksummed download."""

import gzip
import hashlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pooch

from curvopt.bench.errors import BenchError


@dataclass(frozen=True)
class Source:
    """One file of a data set.

    Attributes:
      path: Where it lies under a data folder, or under the cache.
      url: Where it is downloaded from.
      md5: Of the content after gunzip, since mirrors compress differently.
    """

    path: str
    url: str
    md5: str


def _idx_files(folder: str, url: str, *md5s: str) -> dict[str, Source]:
    names = {
        "train_images": "train-images-idx3-ubyte.gz",
        "train_labels": "train-labels-idx1-ubyte.gz",
        "test_images": "t10k-images-idx3-ubyte.gz",
        "test_labels": "t10k-labels-idx1-ubyte.gz",
    }
    return {
        part: Source(f"{folder}/{name}", f"{url}/{name}", md5)
        for (part, name), md5 in zip(names.items(), md5s, strict=True)
    }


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
        path = _download(source)
        return _verified(path, source, f"{path}", "Delete it.")
    refusals = []
    # MNIST and Fashion-MNIST share their file names, so a wrong file is passed over.
    for path in _candidates(source, folders):
        try:
            return _verified(path, source, f"{path}", f"Get it from {source.url}.")
        except BenchError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
    raise BenchError(
        f"{source.path} is missing from {', '.join(map(str, folders))}. Put it there "
        f"(from {source.url}), or leave out --data and CURVOPT_DATA to download it."
    )


def images(
    sources: Mapping[str, Source], folders: Sequence[Path]
) -> dict[str, np.ndarray]:
    """The arrays of a data set in MNIST's layout."""
    return {part: _parse_idx(read(source, folders)) for part, source in sources.items()}


def _candidates(source: Source, folders: Sequence[Path]) -> Iterator[Path]:
    for name in (source.path, Path(source.path).name):
        for folder in folders:
            for spelling in (name, name.removesuffix(".gz")):
                if (path := folder.expanduser() / spelling).is_file():
                    yield path


def _download(source: Source) -> Path:
    def download_and_verify(url: str, file: str, cache: pooch.Pooch) -> None:
        # Pooch moves the file into the cache only after this returns.
        pooch.HTTPDownloader()(url, file, cache)
        _verified(Path(file), source, f"The download from {url}", "Try again.")

    cache = pooch.create(
        pooch.os_cache("curvopt"),
        base_url="",
        env="CURVOPT_CACHE",
        registry={source.path: None},
        urls={source.path: source.url},
    )
    try:
        return Path(cache.fetch(source.path, downloader=download_and_verify))
    except OSError as error:
        raise BenchError(
            f"Could not download {source.url}: {error}\n"
            f"Name a folder that holds {source.path} with --data or CURVOPT_DATA."
        ) from error


def _verified(path: Path, source: Source, what: str, advice: str) -> bytes:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise BenchError(
                f"{what} is cut off or damaged ({error}). {advice}"
            ) from error
    found = hashlib.md5(content, usedforsecurity=False).hexdigest()
    if found != source.md5:
        raise BenchError(
            f"{what} is not {source.path}, or is cut off: the MD5 of its content is "
            f"{found}, not {source.md5}. {advice}"
        )
    return content


def _parse_idx(content: bytes) -> np.ndarray:
    rank = content[3]
    shape = np.frombuffer(content, ">u4", count=rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)

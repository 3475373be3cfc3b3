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

    The MD5 is of the content after gunzip, since mirrors compress differently, and of
    text with Unix line ends.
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
_NIST_URL = "https://www.itl.nist.gov/div898/strd/nls/data/LINKS/DATA"
_NIST_MD5S = {
    "Bennett5": "e16e98ed134d6fe30962ffc0d4911b6d",
    "BoxBOD": "912f0930140aba077d783fc3bcc22f50",
    "Chwirut1": "80bfb927b7993390f0331c4cd001fb32",
    "Chwirut2": "027ea9ba6b6df53cc295495df1345b3f",
    "DanWood": "d82e29103306ad1a6c49b011c1a49c49",
    "ENSO": "fa4995f29d2a2b46b312d95b00d7b125",
    "Eckerle4": "be494e9d950e04212bbd19649e969e80",
    "Gauss1": "872ccf0d668716d5e6b284151eef1f61",
    "Gauss2": "cb90777c2c74be77e4435c1eef743e41",
    "Gauss3": "94caacfe01043b8924f1ed165f6319e7",
    "Hahn1": "25184241f1a1217da4517ac8f0bb6e17",
    "Kirby2": "eb42054b0bb9ba92e7a1b5975cb983dd",
    "Lanczos1": "e71a1202d0e8f589dab686d1f7303951",
    "Lanczos2": "9b352a0d8e163047febddbb35e88bf58",
    "Lanczos3": "f7bd0eef5db2889a452ab5e1cd240581",
    "MGH09": "c388648e7d923d8aaa530479d7437b45",
    "MGH10": "57a8b279c0cd774cb06d68a031c8db01",
    "MGH17": "81f40e166c068279adb3d56f26871b5d",
    "Misra1a": "64c218f4a72ff8bb148b3beeb2595d70",
    "Misra1b": "ecd08c2c92b6e537f4aa8bcb49e87fb9",
    "Misra1c": "df32da9ea5e51f16fc9928379065063c",
    "Misra1d": "edcc81437cf6ea043d55c62bfbf2a578",
    "Nelson": "3ba600db8beefb90b6fbc1dacb8a50b1",
    "Rat42": "75be866f83f679a748b8dfe1781227b5",
    "Rat43": "312200c8bd34acb6717399b3d90f0ca2",
    "Roszman1": "20d4a364a2657b2f373e163ae85bcb3e",
    "Thurber": "b7d1c57e06b2143c5ed9659d4605cf94",
}
NIST = {
    name: Source(f"nist/{name}.dat", f"{_NIST_URL}/{name}.dat", md5)
    for name, md5 in _NIST_MD5S.items()
}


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
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(*shape)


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
    if not source.path.endswith(".gz"):
        content = content.replace(b"\r\n", b"\n")
    found = hashlib.md5(content, usedforsecurity=False).hexdigest()
    if found != source.md5:
        raise BenchError(
            f"{what} is not {source.path}, or is cut off: the MD5 of its content is "
            f"{found}, not {source.md5}. {advice}"
        )
    return content

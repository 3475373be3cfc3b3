"""Reuses compiled programs, for as long as the user's function means the same.

`jax.jit` knows a function by its identity. It compiles each new lambda again, and
keeps the old data when a notebook rebinds a name that the function reads.
"""

import collections
import contextlib
import functools
import pickle
import site
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

# Each holds on to its function's data.
_MOST_KEPT = 32
_DEEPEST = 12
_LIBRARIES = (*site.getsitepackages(), sysconfig.get_path("stdlib"))
_programs: collections.OrderedDict = collections.OrderedDict()


@contextlib.contextmanager
def reused[Program](
    build: Callable[[], Program], *, form: Hashable, reads: Any
) -> Iterator[Program]:
    """An earlier program of the same form, unless what it reads has changed since."""
    key, _ = _fingerprint(reads)
    found = _programs.pop((form, key), None)
    program = found[0] if found else build()
    yield program
    # Tracing may itself change what a function reads, such as a counter of calls.
    key, objects = (key, found[1]) if found else _fingerprint(reads)
    if not any(isinstance(x, jax.core.Tracer) for x in objects):
        # While the objects are kept, no others can take their ids.
        _programs[form, key] = program, objects
    while len(_programs) > _MOST_KEPT:
        _programs.popitem(last=False)


def reachable(root: Any) -> list:
    """The objects that `root` holds or, if it is a function, reads."""
    return _fingerprint(root)[1]


def _fingerprint(root: Any) -> tuple[Hashable, list]:
    """A key for everything that can be reached from `root`, and those objects."""
    seen: dict[int, tuple[int, Any]] = {}

    def key(x: Any, depth: int) -> Any:
        if x is None or isinstance(x, (int, float, complex, str, np.generic)):
            return type(x), repr(x)
        if id(x) in seen:
            return "again", seen[id(x)][0]
        seen[id(x)] = len(seen), x
        if isinstance(x, np.ndarray) and not x.dtype.hasobject:
            return x.shape, x.dtype, id(x), zlib.crc32(np.ravel(x).view(np.uint8).data)
        if hasattr(type(x), "to_numpy"):  # A table keeps its columns out of sight.
            content = pickle.dumps((x.to_numpy(), list(getattr(x, "columns", ()))))
            return id(x), zlib.crc32(content)
        if depth == _DEEPEST or isinstance(x, (jax.Array, types.ModuleType)):
            return id(x)
        identity, parts = _parts(x)
        return identity, *(key(part, depth + 1) for part in parts)

    return key(root, 0), [x for _, x in seen.values()]


def _parts(x: Any) -> tuple[Any, list]:
    """What tells an object from others, and the objects that it reads."""
    if isinstance(x, types.FunctionType):
        cells = []
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not yet bound.
                cells.append(cell.cell_contents)
        return x.__code__, [*_named(x, cells), x.__defaults__, x.__kwdefaults__]
    if isinstance(x, (types.MethodType, staticmethod, classmethod, property)):
        return type(x), [getattr(x, n, None) for n in ("__func__", "__self__", "fget")]
    if isinstance(x, type):
        own = (kind for kind in x.__mro__ if not _is_library(kind.__module__))
        return id(x), [value for kind in own for value in vars(kind).values()]
    if isinstance(x, functools.partial):
        return type(x), [x.func, x.args, x.keywords]
    if type(x) in (list, tuple, dict):
        return type(x), [*x, *x.values()] if isinstance(x, dict) else list(x)
    if isinstance(x, (list, tuple, dict)):
        return id(x), list(x.values() if isinstance(x, dict) else x)
    slots = (n for kind in type(x).__mro__ for n in vars(kind).get("__slots__", ()))
    held = (
        [] if _is_library(type(x).__module__) else [getattr(x, n, None) for n in slots]
    )
    return id(x), [type(x), *getattr(x, "__dict__", {}).values(), *held]


def _named(function: types.FunctionType, cells: list) -> list:
    """The cells, and the globals and module attributes that a user's function names."""
    if _is_library(function.__globals__.get("__name__")):
        return cells
    names, visited = list(_names(function.__code__)), set()
    found = cells + [function.__globals__.get(name) for name in names]
    for value in found:
        if isinstance(value, types.ModuleType) and value not in visited:
            visited.add(value)
            if not _is_library(value.__name__):
                found += map(vars(value).get, names)
    return found


@functools.cache
def _is_library(module: str | None) -> bool:
    """Whether it is installed, so that its own variables will not change."""
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    installed = module != "__main__" and path.startswith(_LIBRARIES)
    return installed or module in sys.builtin_module_names


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)

"""A user's data, as a problem's training, validation and test sets."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.bench.racing.problem import Batches
from curvopt.core.checks import first_non_finite
from curvopt.core.trees import Tree

# A set that is not given takes this share of the data, up to this many batches.
HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 50
# Streams are held in memory, so that every run sees the same batches.
MOST_STREAMED_BYTES = 4e9


def split(
    batches: Any,
    batch_size: int | None,
    steps: int,
    given: Mapping[str, Any],
    probe: Callable[[Tree], Tree],
) -> tuple[Tree, int, dict[str, Batches]]:
    """A `Problem`'s training data, batch size and held-out sets.

    The sets that are None in `given` are cut from the training data. `probe` gives
    the loss and gradient on a batch, to tell whether a NaN in it does harm.
    """
    missing = [name for name, data in given.items() if data is None]
    if batches is None and batch_size is not None:
        raise ValueError("`batch_size` needs data to cut: pass it as `batches`.")
    if batch_size is None:
        most = steps + len(missing) * MOST_HELD_OUT
        data = _read("batches", [None] if batches is None else batches, most, probe)
        count = len(data)
    else:
        data, count = _examples("batches", batches, batch_size, probe)
    size = int(batch_size or 1)
    if count <= size:
        if unwanted := [name for name in given if name not in missing]:
            raise ValueError(
                f"`{unwanted[0]}` is for mini-batches, but a full-batch problem "
                "is judged by the loss that it minimises. Leave it out."
            )
        whole = Batches([jax.device_put(data if batch_size else data[0])])
        return whole, 1, dict.fromkeys(given, whole)
    cuts, train = _held_out(count, size, missing)

    def held_out(name: str) -> Batches:
        if batch_size is None:
            own = [data[i] for i in cuts[name]] if name in cuts else None
            return Batches(own or _read(name, given[name], MOST_HELD_OUT, probe))
        source = _take(data, cuts[name]) if name in cuts else given[name]
        arrays, count = _examples(name, source, size, probe)
        return Batches(_take(arrays, slice(i, i + size)) for i in range(0, count, size))

    sets = {name: held_out(name) for name in given}
    if batch_size is None:
        return Batches(data[i] for i in train), 1, sets
    return jax.device_put(_take(data, train)), size, sets


def _held_out(
    count: int, batch_size: int, names: list[str]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Random indices for each name, in whole batches, and those that are left."""
    batches = min(math.ceil(HELD_OUT_SHARE * count / batch_size), MOST_HELD_OUT)
    size, needed = batches * batch_size, 2 + len(names) * batches
    if count < needed * batch_size:
        raise ValueError(
            f"The data makes {count // batch_size} whole batches, but {needed} are "
            "needed to train on some and hold others out. Use smaller batches, pass "
            "`validation` and `test`, or pass all of it as one full batch. If it is "
            "inputs and targets, pass them as a tuple, with `batch_size`."
        )
    order = np.random.default_rng(0).permutation(count)
    *cuts, train = np.split(order, [size * (i + 1) for i in range(len(names))])
    return dict(zip(names, cuts, strict=True)), np.sort(train)


def _read(name: str, source: Any, most: int, probe: Callable) -> list[Tree]:
    """A list's batches, or a stream's first ones."""
    parts = source if isinstance(source, tuple) else [source]
    whole = any(map(_is_array, parts)) or isinstance(source, Mapping)
    if whole or not isinstance(source, Iterable):
        raise TypeError(
            f"`{name}` must be a list or an iterable of batches, but got a "
            f"{type(source).__name__}. To cut whole arrays into batches, pass "
            "`batch_size`. To use them as one batch, put them in a list."
        )
    listed = isinstance(source, (list, tuple))
    batches, streamed = [], 0
    for batch in source if listed else itertools.islice(source, most):
        # A stream may reuse its buffers.
        batches.append(_arrays(name, batch, copy=not listed))
        streamed += sum(leaf.nbytes for leaf in jax.tree.leaves(batches[-1]))
        if streamed > MOST_STREAMED_BYTES and not listed:
            raise ValueError(
                f"`{name}` passed {MOST_STREAMED_BYTES / 1e9:g} GB after "
                f"{len(batches)} batches, and a stream is held in memory. Pass a list "
                "of as many batches as you have memory for."
            )
        if _kind(batches[-1]) != _kind(batches[0]):
            raise ValueError(
                f"`{name}[{len(batches) - 1}]` differs from `{name}[0]` in its "
                "structure or its number of axes. If these are inputs and targets, "
                "pass them as a tuple, with `batch_size`."
            )
    if not batches:
        raise ValueError(f"`{name}` is empty. Has its iterator been used up?")
    for index, batch in enumerate(batches):
        _check_finite(f"{name}[{index}]", batch, probe)
    return batches


def _examples(name: str, source: Any, size: int, probe: Callable) -> tuple[Tree, int]:
    arrays = _arrays(name, source, copy=False)
    shapes = [leaf.shape for leaf in jax.tree.leaves(arrays)]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    listed = isinstance(source, list) and not all(map(_is_array, source))
    if len(lengths) != 1 or 0 in lengths or listed:
        raise ValueError(
            f"With `batch_size`, `{name}` must be whole arrays, such as (inputs, "
            f"targets), with examples along a first axis of one length; got shapes "
            f"{shapes[:6]}. For ready-made batches, leave `batch_size` out."
        )
    count = lengths.pop()
    for start in range(0, count, size):
        first = max(min(start, count - size), 0)
        _check_finite(name, _take(arrays, slice(first, first + size)), probe, first)
    return arrays, count


def _check_finite(name: str, batch: Tree, probe: Callable, first_row: int = 0) -> None:
    """A NaN or infinity passes if the loss copes with it, as with a masked value."""
    if (found := first_non_finite(batch)) and first_non_finite(probe(batch)):
        path, index, value = found
        position = [index[0] + first_row, *index[1:]] if index else ""
        raise ValueError(
            f"`{name}{path}{position}` is {value}, and the loss or gradient of its "
            "batch is not finite. Fix it or drop it."
        )


def _arrays(name: str, tree: Tree, *, copy: bool) -> Tree:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        array = np.asarray(leaf)
        if not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
            raise TypeError(
                f"`{name}` must hold arrays of numbers, but holds a "
                f"{type(leaf).__name__} of dtype {array.dtype}."
            )
        return array.copy() if copy else array

    return jax.tree.map(convert, tree)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or isinstance(value, jax.Array)


def _kind(batch: Tree) -> tuple:
    return jax.tree.structure(batch), [leaf.ndim for leaf in jax.tree.leaves(batch)]


def _take(arrays: Tree, indices: Any) -> Tree:
    return jax.tree.map(lambda array: array[indices], arrays)

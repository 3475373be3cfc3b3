"""A user's data, as a problem's training, validation and test sets."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from curvopt.bench.problem import Batches
from curvopt.core.trees import Tree

# A set that is not given takes this share of the data, up to this many batches.
HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 50
# Streams are held in memory, so that every run sees the same batches.
MOST_STREAMED_BYTES = 4e9


class Data(NamedTuple):
    """The fields of a `Problem` that hold data."""

    train: Tree
    batch_size: int
    held_out: dict[str, Batches]


def split(
    batches: Any, batch_size: int | None, steps: int, given: Mapping[str, Any]
) -> Data:
    """Cuts the held-out sets that are None in `given` from the training data."""
    if batches is None:
        if batch_size is not None:
            raise ValueError("`batch_size` needs data to cut: pass it as `batches`.")
        return _full_batch(None, given)
    if batch_size is None:
        return _split_batches(batches, steps, given)
    return _split_arrays(batches, batch_size, given)


def _full_batch(batch: Tree, given: Mapping[str, Any]) -> Data:
    for name, data in given.items():
        if data is not None:
            raise ValueError(
                f"`{name}` is for mini-batches, but this is a full-batch problem, "
                "which is judged by the loss that it minimises. Leave it out."
            )
    whole = Batches([jax.device_put(batch)])
    return Data(whole, 1, dict.fromkeys(given, whole))


def _split_batches(source: Any, steps: int, given: Mapping[str, Any]) -> Data:
    missing = [name for name, data in given.items() if data is None]
    batches = _read("batches", source, steps + len(missing) * MOST_HELD_OUT)
    if len(batches) == 1:
        return _full_batch(batches[0], given)
    cuts, rest = _held_out(len(batches), 1, missing)
    held_out = {
        name: Batches(
            [batches[i] for i in cuts[name]]
            if data is None
            else _read(name, data, MOST_HELD_OUT)
        )
        for name, data in given.items()
    }
    return Data(Batches(batches[i] for i in rest), 1, held_out)


def _split_arrays(source: Any, batch_size: int, given: Mapping[str, Any]) -> Data:
    arrays, examples = _examples("batches", source)
    if batch_size >= examples:
        return _full_batch(arrays, given)
    missing = [name for name, data in given.items() if data is None]
    cuts, rest = _held_out(examples, batch_size, missing)
    held_out = {}
    for name, data in given.items():
        whole, count = _examples(
            name, _take(arrays, cuts[name]) if data is None else data
        )
        held_out[name] = Batches(
            _take(whole, slice(start, start + batch_size))
            for start in range(0, count, batch_size)
        )
    return Data(jax.device_put(_take(arrays, rest)), batch_size, held_out)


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
    *cuts, rest = np.split(order, [size * (i + 1) for i in range(len(names))])
    return dict(zip(names, cuts, strict=True)), np.sort(rest)


def _read(name: str, source: Any, most: int) -> list[Tree]:
    """A list's batches, or a stream's first ones."""
    arrays = isinstance(source, tuple) and any(map(_is_array, source))
    if (
        arrays
        or _is_array(source)
        or isinstance(source, Mapping)
        or not isinstance(source, Iterable)
    ):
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
                "of as many batches as you have room for."
            )
        if _kind(batches[-1]) != _kind(batches[0]):
            raise ValueError(
                f"`{name}[{len(batches) - 1}]` differs from `{name}[0]` in its "
                "structure or its number of axes. If these are inputs and targets, "
                "pass them as a tuple, with `batch_size`."
            )
    if not batches:
        raise ValueError(f"`{name}` is empty. Has its iterator been used up?")
    return batches


def _examples(name: str, source: Any) -> tuple[Tree, int]:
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
    return arrays, lengths.pop()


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

"""Wall-clock measurements, interleaved so that drift hits all contestants alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax


def seconds(call: Callable[[], Any]) -> float:
    """The time until the call's result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def interleaved(
    calls: Mapping[str, Callable[[], Any]], rounds: int, warm_up: int = 2
) -> dict[str, float]:
    """Each call's median seconds, taking turns, after `warm_up` untimed rounds."""
    times = [
        {name: seconds(call) for name, call in calls.items()}
        for _ in range(warm_up + rounds)
    ]
    return {n: statistics.median(row[n] for row in times[warm_up:]) for n in calls}

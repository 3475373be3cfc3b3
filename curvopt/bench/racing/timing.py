"""Wall-clock measurements, interleaved so that drift hits all contestants alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

# Seconds of one look at the process's load, and how many looks to wait at most.
_PAUSE, _MOST_PAUSES = 0.01, 30


def seconds(call: Callable[[], Any]) -> float:
    """The time until the call's result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def steady_seconds(call: Callable[[], Any]) -> float:
    """The time of a second call in a row, once earlier work has died down.

    A library's threads may spin on after a call. That cost belongs to the contestant
    that woke them, and not to the next.
    """
    for _ in range(_MOST_PAUSES):
        used = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - used < _PAUSE / 2:
            break
    seconds(call)
    return seconds(call)


def interleaved[Key](
    calls: Mapping[Key, Callable[[], Any]],
    rounds: int,
    warm_up: int = 2,
    timer: Callable[[Callable[[], Any]], float] = seconds,
) -> dict[Key, float]:
    """Each call's median seconds, taking turns, after `warm_up` untimed rounds."""
    times = [
        {name: timer(call) for name, call in calls.items()}
        for _ in range(warm_up + rounds)
    ]
    return {n: statistics.median(row[n] for row in times[warm_up:]) for n in calls}

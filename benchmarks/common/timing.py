"""Timing that a busy machine disturbs as little, and as evenly, as it can."""

import statistics
import time
from collections.abc import Callable, Mapping

_BURST_SECONDS = 0.03
_FEWEST_ROUNDS = 3


def interleaved(
    calls: Mapping[str, Callable[[], object]], seconds: float
) -> dict[str, float]:
    """Seconds for one call of each function, which must wait for its own result.

    The functions take turns at short bursts, for about `seconds` each. The figure is
    the median of the fastest burst.
    """
    for call in calls.values():
        call()
    best = dict.fromkeys(calls, float("inf"))
    spent = dict.fromkeys(calls, 0.0)
    rounds = 0
    while waiting := [
        name for name in calls if spent[name] < seconds or rounds < _FEWEST_ROUNDS
    ]:
        for name in waiting:
            # Lets the last library's worker threads stop spinning.
            time.sleep(0.005)
            burst: list[float] = []
            while sum(burst) < _BURST_SECONDS:
                start = time.perf_counter()
                calls[name]()
                burst.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median(burst))
            spent[name] += sum(burst)
        rounds += 1
    return best

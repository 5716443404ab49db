"""Times rivals in turn, in one process, so that the machine's noise falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

OURS = "dynamics-lab"


@dataclass(frozen=True)
class Row:
    """Seconds per unit of work, repeat by repeat, for us (under `OURS`) and for each peer."""

    work: str
    seconds: Mapping[str, list[float]]
    warm_up: Mapping[str, float]  # The first call, which includes compilation.

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])


def race(
    work: str,
    rivals: Mapping[str, Callable[[], object]],
    units: Mapping[str, int] | None = None,
    repeats: int = 5,
) -> Row:
    """Each rival must wait for its own result. `units` counts the work in one call of each."""
    warm_up = {name: _timed(rival) for name, rival in rivals.items()}
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(repeats):
        for name, rival in rivals.items():
            seconds[name].append(_timed(rival) / (units or {}).get(name, 1))
    return Row(work, seconds, warm_up)


def _timed(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start

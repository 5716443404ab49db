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
    tidy: Callable[[], object] = lambda: None,
) -> Row:
    """Each rival must wait for its own result. `units` counts the work in one call of each.

    `tidy` runs before every call, and is not timed.
    """

    def timed(rival: Callable[[], object]) -> float:
        tidy()
        start = time.perf_counter()
        rival()
        return time.perf_counter() - start

    warm_up = {name: timed(rival) for name, rival in rivals.items()}
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(repeats):
        for name, rival in rivals.items():
            seconds[name].append(timed(rival) / (units or {}).get(name, 1))
    return Row(work, seconds, warm_up)

"""Times rivals in turn, in one process, so that the machine's noise falls on all alike."""

import re
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

OURS = "dynamics-lab"
_PROCESS = Path("/proc/self")


@dataclass(frozen=True)
class Row:
    """Seconds per unit of work, repeat by repeat, for us (under `OURS`) and for each peer."""

    work: str
    seconds: Mapping[str, list[float]]
    set_up: Mapping[str, float] = field(default_factory=dict)  # The first call's extra seconds.
    peak_bytes: Mapping[str, int] = field(default_factory=dict)

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])


def race(
    work: str,
    rivals: Mapping[str, Callable[[], object]],
    units: Mapping[str, int] | None = None,
    repeats: int = 5,
    tidy: Callable[[], object] = lambda: None,
) -> Row:
    """Our rivals must wait for their own results. `units` counts the work in one call of each.

    `tidy` runs before every call, and is not timed. Peak memory is the host's, above what the
    process held before the first call, so it includes the compiler's.
    """

    def timed(rival: Callable[[], object]) -> float:
        tidy()
        start = time.perf_counter()
        rival()
        if torch.get_default_device().type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    first, peaks = {}, {}
    for name, rival in rivals.items():
        before = _peak_bytes(reset=True)
        first[name] = timed(rival)
        peaks[name] = _peak_bytes() - before
    calls: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(repeats):
        for name, rival in rivals.items():
            calls[name].append(timed(rival))
    seconds = {name: [t / (units or {}).get(name, 1) for t in calls[name]] for name in rivals}
    set_up = {name: max(0, first[name] - statistics.median(calls[name])) for name in rivals}
    return Row(work, seconds, set_up, peaks)


def _peak_bytes(reset: bool = False) -> int:
    """0 on any system but Linux."""
    if not _PROCESS.exists():
        return 0
    if reset:
        (_PROCESS / "clear_refs").write_text("5")
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", (_PROCESS / "status").read_text())[0])

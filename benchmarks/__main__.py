"""Times dynamics-lab beside its peers: python -m benchmarks [--data_dir=DIR] [ROW ...]"""

from collections.abc import Sequence

from absl import app, logging

from benchmarks import curvature, dense, vgg
from benchmarks.timing import OURS, Row
from research.errors import InputError, lookup

ROWS = {**dense.ROWS, **vgg.ROWS, **curvature.ROWS}


def duration(seconds: float) -> str:
    unit, size = next((u, s) for u, s in (("s", 1), ("ms", 1e-3), ("us", 0)) if seconds >= s)
    return f"{seconds / (size or 1e-6):.3g} {unit}"


def show(row: Row) -> None:
    print(f"{row.work} (our first call, with compilation: {row.warm_up[OURS]:.1f} s)")
    for name, seconds in row.seconds.items():
        spread = f"({duration(min(seconds))} to {duration(max(seconds))})"
        ratio = "" if name == OURS else f"{row.median(name) / row.median(OURS):.2f}x"
        print(f"  {name:<28}{duration(row.median(name)):>9} {spread:<24}{ratio}", flush=True)


def main(argv: Sequence[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    try:
        for measure in [lookup("row", name, ROWS) for name in argv[1:] or ROWS]:
            if row := measure():
                show(row)
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    app.run(main)

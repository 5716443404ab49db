"""Times dynamics-lab beside its peers.

python -m benchmarks [--data_dir=DIR] [--device=cpu|gpu] [targets | breadth | commands | ROW ...]
"""

from collections.abc import Sequence

import jax
import torch
from absl import app, flags, logging

from benchmarks import breadth, commands, curvature, dense, vgg
from benchmarks.timing import OURS, Row
from research.errors import InputError, lookup

DEVICE = flags.DEFINE_enum("device", "cpu", ["cpu", "gpu"], "Where both sides run.")
GROUPS = {
    "targets": {**dense.ROWS, **vgg.ROWS, **curvature.ROWS},
    "breadth": breadth.ROWS,
    "commands": commands.ROWS,
}
ROWS = {name: row for group in GROUPS.values() for name, row in group.items()}


def duration(seconds: float) -> str:
    unit, size = next((u, s) for u, s in (("s", 1), ("ms", 1e-3), ("us", 0)) if seconds >= s)
    return f"{seconds / (size or 1e-6):.3g} {unit}"


def show(name: str, row: Row) -> None:
    print(f"{name}: {row.work}")
    for rival, seconds in row.seconds.items():
        spread = f"({duration(min(seconds))} to {duration(max(seconds))})"
        is_peer = OURS in row.seconds and not rival.startswith(OURS)
        ratio = f"{row.median(rival) / row.median(OURS):.2f}x" if is_peer else ""
        line = f"  {rival:<44}{duration(row.median(rival)):>9} {spread:<24}{ratio:<8}"
        if rival in row.set_up:
            line += f"set-up {row.set_up[rival]:4.1f} s  "
        if row.peak_bytes.get(rival):
            line += f"peak {row.peak_bytes[rival] / 1e6:,.0f} MB"
        print(line.rstrip(), flush=True)


def use(device: str) -> None:
    """Both sides multiply in full float32."""
    jax.config.update("jax_platforms", "cuda" if device == "gpu" else "cpu")
    if device == "gpu":
        if not torch.cuda.is_available():
            raise InputError("PyTorch finds no GPU. Install its CUDA build, or use --device=cpu.")
        torch.set_default_device("cuda")
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
    print(f"jax {jax.__version__}, torch {torch.__version__}, {jax.devices()[0].device_kind}")


def main(argv: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # Orbax writes twenty lines for each save.
    try:
        names = [name for word in argv[1:] or GROUPS for name in GROUPS.get(word, [word])]
        chosen = {name: lookup("row", name, ROWS) for name in names}
        use(DEVICE.value)
        for name, measure in chosen.items():
            if row := measure():
                show(name, row)
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    app.run(main)

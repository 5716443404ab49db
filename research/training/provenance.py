"""What a run was trained with."""

import datetime
import functools
import hashlib
import importlib.metadata
import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import research

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
NUMERICAL = (
    "models/* probes/* convolution* data/batches hashing losses measurements objective optimizers "
    "pooling programs step train"
)


def provenance(devices: Sequence[Any], from_step: int) -> dict[str, Any]:
    return {
        "from_step": from_step,
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "device": devices[0].device_kind,
        "device_ids": [device.id for device in devices],
        "versions": _versions(),
        "commit": _commit(),
        "source": source_digest(),
    }


@functools.cache
def source_digest() -> str:
    """Of the package's own code that computes a run's numbers."""
    package = Path(__file__).parent.parent
    files = sorted(path for name in NUMERICAL.split() for path in package.glob(f"{name}.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@functools.cache
def _versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in LIBRARIES}
    return {"dynamics-lab": research.__version__, "python": platform.python_version(), **libraries}


@functools.cache
def _commit() -> str | None:
    """Of this package's checkout, if it runs from one."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return None

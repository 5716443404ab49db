"""What a run was trained with."""

import datetime
import functools
import importlib.metadata
import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import research

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def provenance(devices: Sequence[Any], from_step: int) -> dict[str, Any]:
    """The record of one launch that trains a run from a step on."""
    return {
        "from_step": from_step,
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "device": devices[0].device_kind,
        "device_ids": [device.id for device in devices],
        "versions": versions(),
        "commit": _commit(),
    }


@functools.cache
def versions() -> dict[str, str]:
    """Of Python, this package, and the libraries that compute or store a run's numbers."""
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

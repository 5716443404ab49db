"""Keeps compiled programs on disk between launches, in JAX's cache, and keeps that cache sound."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from research.data import default_data_dir

MAX_BYTES = 2**30
SIZES = "sizes.json"  # The size of each entry at the end of the last launch.


@contextlib.contextmanager
def programs_on_disk() -> Iterator[None]:
    """Turns the cache on within the block, unless the user has set one up."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        yield
        return
    folder = default_data_dir().parent / "programs"
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}
    with contextlib.suppress(OSError):  # Another launch may be at work, or the disk read-only.
        tidy(folder)
    try:
        _configure(settings)
        with warnings.catch_warnings():
            # An entry that another launch is still writing is simply compiled again.
            warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")
            yield
    finally:
        _configure(before)
        with contextlib.suppress(OSError):
            sizes = {entry.name: entry.stat().st_size for entry in folder.glob("*-cache")}
            (folder / SIZES).write_text(json.dumps(sizes))


def tidy(folder: Path) -> None:
    """Removes the entries that may be cut short, and then the oldest of those over the limit.

    JAX never replaces a broken entry, and its own limit lists the whole folder at every write.
    """
    sizes, total = {}, 0
    with contextlib.suppress(FileNotFoundError, ValueError):
        sizes = json.loads((folder / SIZES).read_text())
    entries = {entry: entry.stat() for entry in folder.glob("*-cache")}
    for entry in sorted(entries, key=lambda entry: -entries[entry].st_mtime):
        total += entries[entry].st_size
        if total > MAX_BYTES or sizes.get(entry.name) != entries[entry].st_size:
            entry.unlink()


def _configure(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()

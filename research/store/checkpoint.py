"""Writes orbax checkpoints. Orbax takes a second to import, and reading runs needs none of it."""

import asyncio
import contextlib
import logging
import math
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore as ts

from research.errors import InputError
from research.store.reader import array_key, array_spec

# Small enough that one weight's history reads little else, and large enough to compress well.
MAX_CHUNK_BYTES = 2**20
MAX_WAIT_MS = 2**31 - 1  # 24 days.


@contextlib.contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Orbax logs through absl, which configures the root logger if that has no handler.

    The user's own later call of `logging.basicConfig` would then do nothing.
    """
    # With no handler Python prints warnings, and the user's other threads may log meanwhile.
    placeholder = logging.NullHandler() if logging.root.handlers else logging.StreamHandler()
    placeholder.setLevel(logging.WARNING)
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)


with _root_logger_kept():  # It logs as it is imported, too.
    import orbax.checkpoint as ocp


@_root_logger_kept()
def save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes the arrays as a checkpoint, which appears at `path` whole or not at all.

    Raises:
      OSError: With the system's own error number, if the disk or the quota is full.
    """
    tree = {array_key(name): array for name, array in arrays.items()}
    if len(tree) < len(arrays):
        twins = [name for name in arrays if tree[array_key(name)] is not arrays[name]]
        raise InputError(f"{twins[0]!r} and another name differ only in / and . Rename one.")
    host = ocp.multihost.process_index()
    # Each host saves its own runs, so none may wait for another.
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _ArrayHandler()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but orbax warns without it.
    )
    handler = _TreeHandler(
        use_zarr3=True, multiprocessing_options=alone, type_handler_registry=registry
    )
    _remove_drafts(path)  # A save that was killed leaves one, which orbax would warn of.
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            checkpointer.save(path.resolve(), args=_Tree(tree), force=True)
    except ValueError:
        # TensorStore reports every failure so. Writing as much again gets the system's own error.
        with tempfile.TemporaryFile(dir=path.parent) as trial:
            np.savez(trial, *arrays.values())
        raise
    finally:
        _remove_drafts(path)


def _remove_drafts(path: Path) -> None:
    for draft in path.parent.glob(f"{path.name}.*"):
        shutil.rmtree(draft, ignore_errors=True)


@_root_logger_kept()
def wait_for_all_hosts(name: str) -> None:
    """Returns once every process has called it with this name.

    It is here because orbax has the only public barrier that involves no device.
    """
    barrier = ocp.multihost.get_barrier_sync_fn()
    with ThreadPoolExecutor(1) as waiter:  # The main thread stays free to handle signals.
        waiter.submit(barrier, key=name, timeout_ms=MAX_WAIT_MS).result()


class _TreeHandler(ocp.PyTreeCheckpointHandler):
    def finalize(self, directory: Any) -> None:
        """Does nothing: one host writes the whole checkpoint, so there are no parts to merge."""


@ocp.args.register_with_handler(_TreeHandler, for_save=True, for_restore=True)
class _Tree(ocp.args.PyTreeSave):
    """Orbax finds a handler by the type of its arguments."""


class _ArrayHandler(ocp.type_handlers.NumpyHandler):
    """Writes NumPy arrays on any host. Orbax's own handler writes them only on the first."""

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        together = ts.Transaction(atomic=True)
        codecs = ["bytes", {"name": "zstd", "configuration": {"level": 3}}]

        async def write(value: np.ndarray, info: Any, compress: bool) -> None:
            store = await ts.open(
                array_spec(Path(info.parent_dir), info.name),
                create=True,
                dtype=value.dtype,
                shape=value.shape,
                chunk_layout=ts.ChunkLayout(chunk_shape=_chunk_shape(value)),
                codec=ts.CodecSpec({"driver": "zarr3", "codecs": codecs[: 1 + compress]}),
                context=info.ts_context,
                transaction=together,
            )
            # The save is over before anything can change the array, so it needs no copy.
            await store.write(value, can_reference_source_data_indefinitely=True)

        await asyncio.gather(*map(write, values, infos, map(_compresses, values)))
        await together.commit_async()
        return []


def _chunk_shape(array: np.ndarray) -> list[int]:
    shape = [max(size, 1) for size in array.shape]
    while math.prod(shape) * array.itemsize > MAX_CHUNK_BYTES:
        shape[np.argmax(shape)] = math.ceil(max(shape) / 2)
    return shape


def _compresses(array: np.ndarray) -> bool:
    """Trained weights are mostly noise: compressing them takes long and saves a tenth."""
    sample = array.reshape(-1)[array.size // 2 :][:4096].tobytes()
    return len(zlib.compress(sample, 1)) < 0.75 * len(sample)

"""All that orbax does for us. It takes a second to import, and reading runs needs none of it."""

import asyncio
import os
import shutil
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts

from research.errors import OUT_OF_ROOM, InputError
from research.store.reader import array_key

# Small enough that one weight's history reads little else, large enough to compress well.
_CHUNKING = ocp.SaveArgs(chunk_byte_size=2**20)
_LONGEST_WAIT_MS = 2**31 - 1  # 24 days.


def save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """The checkpoint appears whole or not at all."""
    tree = {array_key(name): array for name, array in arrays.items()}
    if len(tree) < len(arrays):
        twins = [name for name in arrays if tree[array_key(name)] is not arrays[name]]
        raise InputError(f"{twins[0]!r} and another name differ only in / and . Rename one.")
    host = ocp.multihost.process_index()
    # Each host saves its own runs, so none may wait for another.
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _HostArrays()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but orbax warns without it.
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True,
        use_compression=_compresses(arrays),
        multiprocessing_options=alone,
        type_handler_registry=registry,
    )
    _remove_drafts(path)  # Of a save that was killed, which orbax would warn of.
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            checkpointer.save(path.resolve(), args=ocp.args.PyTreeSave(tree), force=True)
    except (OSError, ValueError) as error:
        _remove_drafts(path)
        for number in OUT_OF_ROOM:  # TensorStore has only ValueError, with the system's words.
            if os.strerror(number) in str(error):
                raise OSError(number, os.strerror(number), str(path)) from error
        raise


def _remove_drafts(path: Path) -> None:
    for draft in path.parent.glob(f"{path.name}.*"):
        shutil.rmtree(draft, ignore_errors=True)


def wait_for_all_hosts(name: str) -> None:
    """Orbax has the one public way to a barrier that involves no device."""
    barrier = ocp.multihost.get_barrier_sync_fn()
    with ThreadPoolExecutor(1) as waiter:  # The main thread stays free to handle signals.
        waiter.submit(barrier, key=name, timeout_ms=_LONGEST_WAIT_MS).result()


class _HostArrays(ocp.type_handlers.NumpyHandler):
    """Orbax's own handler writes nothing on any host but the first."""

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        together = ts.Transaction(atomic=True)

        async def write(value: np.ndarray, info: Any) -> None:
            spec = ocp.type_handlers.get_json_tspec_write(
                info, True, value.shape, value.shape, value.dtype, process_index=0, arg=_CHUNKING
            )
            store = await ts.open(spec, create=True, context=info.ts_context, transaction=together)
            # The save is over before anything can change the array, so it needs no copy.
            await store.write(value, can_reference_source_data_indefinitely=True)

        await asyncio.gather(*map(write, values, infos))
        await together.commit_async()
        return []


def _compresses(arrays: Mapping[str, np.ndarray]) -> bool:
    """Trained weights are mostly noise: compressing them takes long and saves a tenth."""
    largest = max(arrays.values(), key=lambda array: array.nbytes).reshape(-1)
    sample = largest[largest.size // 2 :][:4096].tobytes()
    return len(zlib.compress(sample, 1)) < 0.75 * len(sample)

"""Trees of arrays on disk: written by orbax, and read in slices by TensorStore."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorstore as ts

# Small enough that one weight's history reads little else, large enough to compress well.
CHUNK_BYTES = 2**20


def save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes an orbax checkpoint, which appears whole or not at all."""
    import orbax.checkpoint as ocp  # Takes a second to import, and reading does not need it.

    tree = {_key(name): array for name, array in arrays.items()}
    # The save is over before anything can change the arrays, so they need no copy.
    uncopied = np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True,
        use_compression=_compresses(arrays),
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(uncopied),
    )
    chunking = {key: ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES) for key in tree}
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(path.absolute(), args=ocp.args.PyTreeSave(tree, chunking), force=True)


def open_array(path: Path, name: str) -> "ts.Future[ts.TensorStore]":
    base = {"driver": "file", "path": f"{path.absolute()}/"}
    store = {"driver": "ocdbt", "base": base, "path": _key(name)}
    return ts.open({"driver": "zarr3", "kvstore": store}, read=True)


def read(path: Path, name: str) -> np.ndarray:
    return open_array(path, name).result().read().result()


def _key(name: str) -> str:
    return name.replace("/", ".")


def _compresses(arrays: Mapping[str, np.ndarray]) -> bool:
    """Trained weights are mostly noise: compressing them takes long and saves a tenth."""
    largest = max(arrays.values(), key=lambda array: array.nbytes).reshape(-1)
    sample = largest[largest.size // 2 :][:4096].tobytes()
    return len(zlib.compress(sample, 1)) < 0.75 * len(sample)

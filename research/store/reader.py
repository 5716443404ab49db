"""Reads the arrays of an orbax checkpoint, in slices, through TensorStore."""

from pathlib import Path

import numpy as np
import tensorstore as ts


def new_cache() -> ts.Context:
    """Keeps the index of each checkpoint, which every array in it would otherwise read again."""
    return ts.Context({"cache_pool": {"total_bytes_limit": 2**18}})


def open_array(
    path: Path, name: str, cache: ts.Context | None = None
) -> "ts.Future[ts.TensorStore]":
    base = {"driver": "file", "path": f"{path.resolve()}/"}
    store = {"driver": "ocdbt", "base": base, "path": array_key(name)}
    spec = {"driver": "zarr3", "kvstore": store}
    return ts.open(spec, read=True, context=cache, recheck_cached=False)


def read(path: Path, name: str) -> np.ndarray:
    return open_array(path, name).result().read().result()


def array_key(name: str) -> str:
    return name.replace("/", ".")

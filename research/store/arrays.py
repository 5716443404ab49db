"""Reads the arrays of an orbax checkpoint, in slices, through TensorStore."""

from pathlib import Path

import numpy as np
import tensorstore as ts


def open_array(path: Path, name: str) -> "ts.Future[ts.TensorStore]":
    base = {"driver": "file", "path": f"{path.absolute()}/"}
    store = {"driver": "ocdbt", "base": base, "path": array_key(name)}
    return ts.open({"driver": "zarr3", "kvstore": store}, read=True)


def read(path: Path, name: str) -> np.ndarray:
    return open_array(path, name).result().read().result()


def array_key(name: str) -> str:
    return name.replace("/", ".")

"""Reads the arrays of an orbax checkpoint, in slices, through TensorStore."""

from pathlib import Path
from typing import Any

import tensorstore as ts


def open_array(
    path: Path, name: str, cache: ts.Context | None = None
) -> "ts.Future[ts.TensorStore]":
    """Starts to open one array of the checkpoint at `path`. Its values stay unread."""
    return ts.open(array_spec(path, name), read=True, context=cache, recheck_cached=False)


def array_spec(path: Path, name: str) -> dict[str, Any]:
    """Tells TensorStore where an array is: orbax keeps Zarr arrays in one OCDBT database."""
    base = {"driver": "file", "path": f"{path.resolve()}/"}
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "ocdbt", "base": base, "path": array_key(name)},
        "store_data_equal_to_fill_value": True,  # Orbax takes a missing chunk for damage.
    }


def array_key(name: str) -> str:
    """The key of a name in a checkpoint, where a slash would start a subfolder."""
    return name.replace("/", ".")

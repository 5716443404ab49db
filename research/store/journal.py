"""The journal: what a recorded loop has measured since its last segment.

Writing a segment takes a tenth of a second and lengthens `run.json` for good, so a loop cannot do
it every second. Adding to the journal takes the same short time however long the run is.

Each entry is one line of JSON, followed by the bytes of each track's steps and values. An entry
that a kill has cut short fails its checksum, and the journal ends there.
"""

import contextlib
import io
import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from research.store.records import Track


def files(folder: Path) -> dict[int, Path]:
    """The journal files of a run folder by their numbers, in order."""
    found = sorted(folder.glob("journal_" + "[0-9]" * 6))
    return {int(path.name.removeprefix("journal_")): path for path in found}


def append(
    folder: Path, number: int, tracks: Mapping[str, Track], progress: Mapping[str, Any]
) -> None:
    """Adds one entry to a journal file. If that fails, the file is left as it was."""
    arrays = (array for track in tracks.values() for array in (track.steps, track.values))
    content = b"".join(array.tobytes() for array in arrays)
    layout = {key: (t.dims, t.values.dtype.name, t.values.shape) for key, t in tracks.items()}
    header = {"progress": progress, "tracks": layout, "size": len(content)}
    line = json.dumps(header | {"crc32": zlib.crc32(content)}).encode() + b"\n"
    path = folder / f"journal_{number:06d}"
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(line + content)
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        os.truncate(path, size)  # Half an entry would hide all later ones.
        raise


def read(path: Path) -> Iterator[tuple[dict[str, Track], dict[str, Any]]]:
    """Yields the tracks and the progress of each whole entry."""

    def take(content: io.BytesIO, name: str, shape: list[int]) -> np.ndarray:
        dtype = ts.dtype(name).numpy_dtype  # NumPy alone does not know "bfloat16".
        return np.frombuffer(content.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    # The file is gone if its writer has just moved it into a segment.
    with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        while line := file.readline():
            header = json.loads(line)
            content = io.BytesIO(file.read(header["size"]))
            if zlib.crc32(content.getvalue()) != header["crc32"]:
                return
            tracks = {
                key: Track(take(content, "int64", shape[:1]), take(content, dtype, shape), (*dims,))
                for key, (dims, dtype, shape) in header["tracks"].items()
            }
            yield tracks, header["progress"]


def join(entries: Iterable[Mapping[str, Track]]) -> dict[str, Track]:
    """One track for each name, from its pieces in several entries."""
    pieces: dict[str, list[Track]] = {}
    for tracks in entries:
        for key, track in tracks.items():
            pieces.setdefault(key, []).append(track)
    joined = {}
    for key, found in pieces.items():
        steps, values, dims = zip(*sorted(found, key=lambda track: track.steps[0]), strict=True)
        joined[key] = Track(np.concatenate(steps), np.concatenate(values), dims[0])
    return joined

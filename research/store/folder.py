"""One run folder. Seeds that train together share it, as its members.

`run.json` is replaced last in every save, and names the segments and the checkpoint that count.
A reader therefore sees a whole state whenever a writer is at work, or was killed.
"""

import dataclasses
import hashlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from research.config import RunConfig
from research.errors import InputError
from research.records import Track
from research.store import arrays

FORMAT_VERSION = 1
MANIFEST = "run.json"


def identity(config: RunConfig, data_digest: str, code_digest: str) -> str:
    """Equal for two runs exactly when one can stand for the other."""
    text = json.dumps([config.flat(), data_digest, code_digest], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    content = json.loads(path.read_text(encoding="utf-8"))
    if content["format"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {content['format']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade dynamics-lab to open it."
        )
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(json.dumps({**content, "format": FORMAT_VERSION}))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


class Folder:
    def __init__(self, path: Path, manifest: dict[str, Any] | None = None) -> None:
        self.path = path
        self.manifest = manifest or read_json(path / MANIFEST)
        self.configs = [RunConfig.from_dict(fields) for fields in self.manifest["configs"]]
        self._series: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    @classmethod
    def create(cls, path: Path, configs: Sequence[RunConfig], **facts: Any) -> "Folder":
        manifest = {
            "configs": [dataclasses.asdict(config) for config in configs],
            **facts,
            "provenance": [],
            "step": 0,
            "done": False,
            "diverged_at": [None] * len(configs),
            "checkpoint": None,
            "segments": {},  # The name of each, and the tracks that it holds.
            "tracks": {},  # The name of each, with the names and sizes of its axes.
        }
        path.mkdir(exist_ok=True)
        write_json(path / MANIFEST, manifest)
        return cls(path, manifest)

    def identities(self) -> list[str]:
        # Not stored, so that a field added in a later release does not orphan old runs.
        data, code = self.manifest["data"]["digest"], self.manifest["code_digest"]
        return [identity(config, data, code) for config in self.configs]

    def append(
        self, tracks: Mapping[str, Track], state: Mapping[str, np.ndarray], **progress: Any
    ) -> None:
        """Saves what was measured since the last call, and the state to go on from."""
        number = f"{len(self.manifest['segments']):06d}"
        checkpoint = f"checkpoint_{number}"
        arrays.save(self.path / checkpoint, state)
        self.add_segment(f"segment_{number}", tracks, checkpoint=checkpoint, **progress)
        for stale in self.path.glob("checkpoint_*"):
            if stale.name != checkpoint:
                shutil.rmtree(stale)

    def add_segment(self, name: str, tracks: Mapping[str, Track], **changes: Any) -> None:
        content, axes = {}, {}
        for key, track in tracks.items():
            # Flat, so that a chunk holds whole rows of a kernel, and equal units compress.
            content[f"{key}/values"] = track.values.reshape(*track.values.shape[:2], -1)
            content[f"{key}/steps"] = track.steps
            axes[key] = {"dims": track.dims, "shape": track.values.shape[2:]}
        if content:
            arrays.save(self.path / name, content)
        self.update(
            segments={**self.manifest["segments"], name: list(tracks)},
            tracks={**self.manifest["tracks"], **axes},
            **changes,
        )

    def update(self, **changes: Any) -> None:
        manifest = {**self.manifest, **changes}
        write_json(self.path / MANIFEST, manifest)
        self.manifest = manifest
        self._series.clear()

    def restore(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        return {name: arrays.read(self.path / self.manifest["checkpoint"], name) for name in names}

    def open_track(self, key: str, part: str) -> list[Any]:
        """The "steps" or the "values" of a track in each segment that has it, all unread."""
        segments = [name for name, keys in self.manifest["segments"].items() if key in keys]
        opening = [arrays.open_array(self.path / name, f"{key}/{part}") for name in segments]
        return [future.result() for future in opening]

    def read_track(self, key: str, part: str) -> np.ndarray:
        reading = [store.read() for store in self.open_track(key, part)]
        return np.concatenate([future.result() for future in reading])

    def series(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Steps and (step, member, value) values, read once for all members."""
        if key not in self._series:
            self._series[key] = self.read_track(key, "steps"), self.read_track(key, "values")
        return self._series[key]

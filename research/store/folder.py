"""One run folder. Seeds that train together share it, and each of them is called a member.

A track is one quantity at several steps. A segment holds what the tracks gained between two saves.
`run.json` is replaced last in every save, and names the segments and the checkpoint that count.
A reader therefore sees a whole state whenever a writer is at work, or was killed.
"""

import contextlib
import dataclasses
import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tensorstore as ts

from research.config import RECORDED, RunConfig, is_mirrored
from research.errors import InputError
from research.store import journal
from research.store.reader import open_array
from research.store.records import OPTIMIZER, WEIGHTS, Track

FORMAT_VERSION = 3
MANIFEST = "run.json"


def identity(config: RunConfig, data_digest: str) -> str:
    """Equal for two runs exactly when they have the same config and data."""
    # The digest already says how the data was read, whether that was stated or evident.
    fields = config.flat() | {"data.targets": None, "data.inputs": None}
    text = json.dumps([fields, data_digest], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    """Reads one of the store's JSON files, and refuses a format that is newer than ours."""
    content = json.loads(path.read_text(encoding="utf-8"))
    if content["format"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {content['format']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade dynamics-lab to open it."
        )
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Replaces one of the store's JSON files in one step, so that it is never half written."""
    draft = path.with_suffix(".draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(json.dumps({"format": FORMAT_VERSION, **content}))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def check_path(directory: Path) -> None:
    """Refuses a path that TensorStore would take for another, since it reads `\\` as `/`."""
    if any("\\" in part for part in directory.resolve().parts[1:]):
        raise InputError(f"Runs cannot be stored in {directory.resolve()}. Avoid the backslash.")


@contextlib.contextmanager
def exclusive(directory: Path, patience: float = 0) -> Iterator[None]:
    """Creates a directory, and keeps other writers out. Waits `patience` seconds for its turn."""
    check_path(directory)
    # The system frees a lock when its holder is killed. A marker file would stay in the way.
    lock = filelock.FileLock(directory / ".lock", timeout=patience, fallback_to_soft=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another launch is using {directory}. Wait for it, or choose another --workdir."
        ) from None
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise InputError(
                f"The file system of {directory} has no locks (flock), so two launches could spoil "
                "each other's runs. Choose a --workdir on another, or mount it with locks."
            ) from None
        raise InputError(
            f"Cannot write to {directory}: {error.strerror}. Choose another --workdir."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _read_folder(path: Path) -> tuple[dict[str, Any], dict[str, Track]]:
    """The manifest, brought up to date by a recorded loop's journal, and the journal's tracks."""
    manifest = read_json(path / MANIFEST)
    if "journal" not in manifest:
        return manifest, {}
    files = [file for number, file in journal.files(path).items() if number >= manifest["journal"]]
    entries = [entry for file in files for entry in journal.read(file)]
    if read_json(path / MANIFEST)["journal"] != manifest["journal"]:
        return _read_folder(path)  # Its writer has moved the journal into a segment meanwhile.
    tracks = journal.join(tracks for tracks, _ in entries)
    if entries and entries[-1][1]["step"] > manifest["step"]:
        manifest |= entries[-1][1]
    for key, track in tracks.items():
        manifest["tracks"][key] = {"dims": track.dims, "shape": track.values.shape[2:]}
    return manifest, tracks


def _without_defaults(config: RunConfig) -> RunConfig:
    """Format 2 gave a recorded loop the default of each field that its user had not stated."""
    default = RunConfig().set(learning_rate=0, steps=1, batch_size=None)
    stated = {path: value for path, value in config.flat().items() if value != default.get(path)}
    return RunConfig.of_a_loop().set(stated | {"steps": config.train.steps})


def _with_flips(config: RunConfig) -> RunConfig:
    """Formats 1 and 2 mirrored the images of any data that they augmented."""
    is_unusual = config.data.augment and not is_mirrored(config.data.name)
    return config.set(flip=True) if is_unusual else config


class Folder:
    """Reads and writes the files of one run folder.

    Attributes:
      path: The folder.
      manifest: The content of `run.json`, as it was last read or written.
      configs: The config of each member.
    """

    def __init__(self, path: Path, manifest: dict[str, Any] | None = None) -> None:
        self.path = path
        self.manifest, self._journal = (manifest, {}) if manifest else _read_folder(path)
        self.configs = [RunConfig.from_dict(fields) for fields in self.manifest["configs"]]
        if self.manifest["format"] < 3 and self.configs[0].model.name == RECORDED:
            self.configs = [_without_defaults(self.configs[0])]
        if self.manifest["format"] < 3:
            self.configs = [_with_flips(config) for config in self.configs]
        self._series: dict[str, list[np.ndarray]] = {}
        # Keeps each segment's index, which every array in it would otherwise read again.
        self._cache = ts.Context({"cache_pool": {"total_bytes_limit": 2**18}})

    @classmethod
    def create(cls, path: Path, configs: Sequence[RunConfig], **facts: Any) -> "Folder":
        """Starts a folder with nothing measured yet. The `facts` go into its manifest."""
        manifest = {
            "format": FORMAT_VERSION,  # A folder keeps the version that it was created with.
            "configs": [dataclasses.asdict(config) for config in configs],
            "provenance": [],
            "step": 0,
            "done": False,
            "diverged_at": [None] * len(configs),
            "checkpoint": None,
            "segments": {},  # The name of each, and the tracks that it holds.
            "tracks": {},  # The name of each, with the names and sizes of its axes.
            **facts,
        }
        path.mkdir(exist_ok=True)
        write_json(path / MANIFEST, manifest)
        return cls(path, manifest)

    def identities(self) -> list[str]:
        """The `identity` of each member."""
        # Not stored, so that a field added in a later release does not orphan old runs.
        return [identity(config, self.manifest["data"]["digest"]) for config in self.configs]

    def append(
        self, tracks: Mapping[str, Track], state: Mapping[str, np.ndarray], **progress: Any
    ) -> None:
        """Saves what was measured since the last call, and the state to go on from."""
        checkpoint = f"checkpoint_{len(self.manifest['segments']):06d}" if state else None
        progress |= {"checkpoint": checkpoint, "checkpoint_sizes": self._save(checkpoint, state)}
        self._add_segment(tracks, error=None, **progress)
        for stale in self.path.glob("checkpoint_*"):
            if stale.name != checkpoint:
                shutil.rmtree(stale)
        for number, file in journal.files(self.path).items():
            if number < self.manifest["journal"]:
                file.unlink()

    def update(self, **changes: Any) -> None:
        """Changes these keys of the manifest, on disk too."""
        manifest = self.manifest | changes
        write_json(self.path / MANIFEST, manifest)
        self.manifest = manifest
        self._series.clear()

    def check_whole(self, to_resume: bool) -> None:
        """Raises `OSError` if a file is missing or cut short, as after an interrupted copy.

        A mere reader must leave the checkpoint alone, since a writer may be replacing it.
        """
        parts = [name for name, tracks in self.manifest["segments"].items() if tracks]
        sizes = self.manifest.get("sizes", {})
        if to_resume and self.manifest["checkpoint"] and not self.manifest["done"]:
            parts.append(self.manifest["checkpoint"])
            sizes = sizes | self.manifest.get("checkpoint_sizes", {})
        for name in parts:
            (self.path / name).stat()
        for name, size in sizes.items():
            if (self.path / name).stat().st_size != size:
                raise OSError(f"{name} is not of the size that was written")

    def set_findings(self, member: int, findings: Mapping[int, list[dict[str, str]]]) -> None:
        """Stores a finished member's findings by step, in place of any that it had."""
        with self._amending():
            by_step = {str(step): found for step, found in findings.items()}
            self.update(findings={**self.manifest.get("findings", {}), str(member): by_step})

    def set_for_member(
        self, probe: str, member: int, stamp: str, measure: Callable[[], Mapping[str, Track]]
    ) -> None:
        """Adds a probe's results to a finished member, in place of any that were added before.

        `stamp` stands for the probe's code and options. If it is as last time, nothing is done.
        """
        if self.manifest.get("stamps", {}).get(f"{probe}@{member}") == stamp:
            return
        tracks = {f"{key}@{member}": track for key, track in measure().items()}
        with self._amending():
            own = (key for key in self.manifest["tracks"] if key.endswith(f"@{member}"))
            for key in [key for key in own if key.startswith(f"{probe}/")]:
                del self.manifest["tracks"][key]
                next(keys for keys in self.manifest["segments"].values() if key in keys).remove(key)
            stamps = {**self.manifest.get("stamps", {}), f"{probe}@{member}": stamp}
            self._add_segment(tracks, stamps=stamps)

    @contextlib.contextmanager
    def _amending(self) -> Iterator[None]:
        with exclusive(self.path, patience=10):
            self.manifest = read_json(self.path / MANIFEST)
            if not self.manifest["done"]:  # Its trainer would overwrite the manifest.
                raise InputError(f"{self.path} is unfinished. Launch it again to finish it first.")
            yield

    def _save(self, name: str | None, content: Mapping[str, np.ndarray]) -> dict[str, int]:
        """Returns the sizes of the files that hold the arrays."""
        from research.store import checkpoint  # Reading runs needs no orbax.

        if not (name and content):
            return {}
        checkpoint.save(self.path / name, content)
        files = [self.path / name / "manifest.ocdbt", *self.path.glob(f"{name}/**/d/*")]
        return {file.relative_to(self.path).as_posix(): file.stat().st_size for file in files}

    def _add_segment(self, tracks: Mapping[str, Track], **changes: Any) -> None:
        name, content, axes = f"segment_{len(self.manifest['segments']):06d}", {}, {}
        for key, track in tracks.items():
            # Flat, so that a chunk holds whole rows of a kernel, and equal units compress.
            content[f"{key}/values"] = track.values.reshape(*track.values.shape[:2], -1)
            content[f"{key}/steps"] = track.steps
            axes[key] = {"dims": track.dims, "shape": track.values.shape[2:]}
        sizes = self._save(name, content)
        self.update(
            **changes,
            segments={**self.manifest["segments"], name: list(tracks)},
            tracks={**self.manifest["tracks"], **axes},
            sizes={**self.manifest.get("sizes", {}), **sizes},
        )

    def restore(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Reads these arrays of the state to resume from."""
        path = self.path / self.manifest["checkpoint"]
        return {name: np.asarray(open_array(path, name).result()) for name in names}

    @property
    def state_tracks(self) -> list[str]:
        """The tracks that hold weights or the optimizer's state, and so are not series."""
        shared = (key for key in self.manifest["tracks"] if "@" not in key)
        return [key for key in shared if key.startswith((WEIGHTS, OPTIMIZER))]

    def tracks(self, member: int) -> dict[str, Any]:
        """The axes of each track that a member has, be it shared or its own."""
        own = f"@{member}"
        found = self.manifest["tracks"].items()
        return {k.removesuffix(own): axes for k, axes in found if k.endswith(own) or "@" not in k}

    def open_track(self, key: str, part: str) -> ts.TensorStore:
        """The "steps" or the "values" of a track, joined over all segments and still unread."""
        segments = [name for name, keys in self.manifest["segments"].items() if key in keys]
        opening = [open_array(self.path / name, f"{key}/{part}", self._cache) for name in segments]
        stores = [future.result() for future in opening]
        if recent := self._journal.get(key):
            values = recent.values.reshape(*recent.values.shape[:2], -1)
            stores.append(ts.array(recent.steps if part == "steps" else values))
        # A logged number may be whole in one segment, and not in the next.
        dtype = np.result_type(*{store.dtype.numpy_dtype for store in stores})
        return ts.concat([store.astype(dtype) for store in stores], axis=0)

    def read_track(self, key: str, part: str) -> np.ndarray:
        """Reads all the "steps" or all the "values" of a track."""
        return self.open_track(key, part).read().result()

    def series(self, key: str, member: int) -> tuple[np.ndarray, np.ndarray]:
        """One member's steps in order, and its (step, value) values."""
        parts = []
        for track, column in ((key, member), (f"{key}@{member}", 0)):
            # A shared track has no "@". With one, it is the own track of another name.
            if track in self.manifest["tracks"] and (track != key or "@" not in key):
                if track not in self._series:  # What members share is read once for all.
                    self._series[track] = [self.read_track(track, p) for p in ("steps", "values")]
                parts.append((self._series[track][0], self._series[track][1][:, column]))
        if (
            key == "train/loss"
        ):  # A loop's own loss replaces the recorder's, and never mixes with it.
            parts = parts[-1:]
        steps, values = map(np.concatenate, zip(*parts, strict=True))
        # If a number was logged twice at one step, the later one counts.
        steps, last = np.unique(steps[::-1], return_index=True)
        return steps, values[::-1][last]

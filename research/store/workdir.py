"""The work directory: its run folders, and its record of the last launch."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from research.config import RECORDED, RunConfig
from research.errors import InputError
from research.store.folder import MANIFEST, Folder, read_json, write_json
from research.store.runs import Run, Runs

LAUNCH = "launch.json"
Directory = str | os.PathLike[str]


class Launched(NamedTuple):
    """One study of a launch."""

    name: str  # The study's name.
    config: str | None  # What --config would name; None for a launch from Python.
    runs: Sequence[Sequence[Any]]  # The folder's name and the member of each run.
    scale: str  # The value of --scale.
    overrides: list[str]  # Each --set, as it was typed.
    swept: list[str]  # The fields that --sweep varied.


def load(workdir: Directory | Iterable[Directory], *, latest: bool = False) -> Runs:
    """The runs in a work directory, in one run folder, or in a list of either.

    No series or weights are read yet. In each directory, the runs of the last launch come first,
    in its order. `latest=True` leaves out all others.
    """
    if not isinstance(workdir, str | os.PathLike):
        runs = [run for each in workdir for run in load(each, latest=latest)]
        if not runs:
            raise InputError("The list of directories is empty. Give the --workdir of a launch.")
        return Runs({(run.path.resolve(), run.member): run for run in runs}.values())
    path = Path(workdir).expanduser()
    found = {folder.path.name: folder for folder in folders(path)}
    if not found:
        raise InputError(f"There are no runs in {path}. Give the --workdir of a launch.")
    places = [tuple(place) for study in last_launch(path) for place in study.runs]
    if not (latest and places):
        places += [(name, i) for name, folder in found.items() for i in range(len(folder.configs))]
    return _runs_at(dict.fromkeys(places), found)


def launched_runs(workdir: Path) -> list[tuple[Launched, Runs]]:
    """Each study of the last launch, with its runs."""
    found = {folder.path.name: folder for folder in folders(workdir)}
    return [(study, _runs_at(study.runs, found)) for study in last_launch(workdir)]


def _runs_at(places: Iterable[Sequence[Any]], found: Mapping[str, Folder]) -> Runs:
    return Runs(Run(found[name], member) for name, member in places if name in found)


def folders(workdir: Path, to_resume: bool = False) -> Iterator[Folder]:
    """Every run folder that opens. A damaged one is named in a warning."""
    patterns = MANIFEST, f"*/{MANIFEST}", "*/segment_000000"
    for path in sorted({found.parent for pattern in patterns for found in workdir.glob(pattern)}):
        try:
            folder = Folder(path)
            folder.check_whole(to_resume)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            message = f"Skipping the damaged run folder {path}: {error}"
            warnings.warn(message, stacklevel=2)
        else:
            yield folder


def last_launch(workdir: Path) -> list[Launched]:
    """The studies of the last launch, or none if the work directory has no sound record of it."""
    path = workdir / LAUNCH
    try:
        return [Launched(**study) for study in read_json(path)["studies"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        warnings.warn(f"Ignoring the damaged {path}: {error}", stacklevel=2)
        return []


def record_launch(workdir: Path, studies: Sequence[Launched]) -> None:
    """Makes these studies the last launch. The report stays until a new one replaces it."""
    write_json(workdir / LAUNCH, {"studies": [study._asdict() for study in studies]})


def record_loop(workdir: Path, folder: Folder, is_done: bool) -> None:
    """Adds a recorded run to the last launch. Once done, it replaces any other with its labels."""

    def labels(config: RunConfig) -> RunConfig:
        return config.set(steps=1, probes={})

    own = labels(folder.configs[0])
    earlier = [run for run in load(workdir, latest=True) if run.config.model.name == RECORDED]
    kept = [
        r for r in earlier if labels(r.config) != own or (not is_done and r.status != "unfinished")
    ]
    names = [run.path.name for run in kept]
    places = [(name, 0) for name in (*names, folder.path.name)]
    loops = Launched(workdir.resolve().name, None, places, RECORDED, [], [])
    record_launch(workdir, [*(s for s in last_launch(workdir) if s.scale != RECORDED), loops])

"""Finds and verifies official files that are already on disk. Writes nothing."""

import gzip
import hashlib
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from research.data.sources import SOURCES, Source
from research.errors import InputError

REPAIR = "Replace it, or remove this copy of the data set to have it downloaded again."


def find_files(source: Source, data_dir: Path) -> dict[str, bytes]:
    """The uncompressed files of the first sound copy under `data_dir`; empty if there is no copy.

    A damaged copy is an error, not a reason to download: the files are the user's to replace.
    """
    problems = []
    for folder in _folders(source, data_dir):
        try:
            if files := _read_copy(source, folder, own=folder == data_dir / source.name):
                return files
        except InputError as problem:
            problems.append(problem)
    if problems:
        raise problems[0]
    return {}


def _folders(source: Source, folder: Path, depth: int = 2) -> Iterator[Path]:
    """`folder`, and those below it named after the set, such as torchvision's `MNIST/raw`."""
    yield folder
    names = {_plain(name) for name in (source.name, *source.aliases, "raw")}
    with suppress(OSError):  # It may not exist yet. If it is unreadable, reading it will say so.
        for child in sorted(folder.iterdir()):
            if depth and _plain(child.name) in names:
                yield from _folders(source, child, depth - 1)


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _read_copy(source: Source, folder: Path, own: bool) -> dict[str, bytes]:
    """The set's files in one folder. `own` marks the folder that a download would overwrite."""
    files, problems, is_twins = {}, {}, False
    for name, path, content in _candidates(source, folder):
        md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
        if md5 == source.files[name]:
            files[name] = content
            if len(files) == len(source.files):
                return files
        # MNIST and Fashion-MNIST share their file names, so only content tells them apart.
        elif owner := next((s.name for s in SOURCES if s.files.get(name) == md5), None):
            problems[name] = f"{path} belongs to {owner}, not {source.name}. Move it away."
            is_twins = not own
        else:
            problems[name] = f"{path} is truncated or corrupt: its checksum fails. {REPAIR}"
    if not files and (is_twins or not problems):
        return {}  # The folder is another set's, or empty.
    missing = [name for name in source.files if name not in files]
    absent = f"The copy of {source.name} in {folder} is missing {', '.join(missing)}. {REPAIR}"
    raise InputError(next(filter(None, map(problems.get, missing)), absent))


def _candidates(source: Source, folder: Path) -> Iterator[tuple[str, Path, bytes]]:
    """The official name, path and content of each file there that may be one of the set's."""
    try:
        for suffix in ("", ".gz"):
            for name in source.files:
                for spelling in sorted({name, name.replace("-idx", ".idx")}):
                    if (path := folder / (spelling + suffix)).is_file():
                        yield name, path, _read_file(path)
        if source.archive and (path := folder / source.archive).is_file():
            yield from _read_archive(source, path)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or folder} ({error.strerror}). "
            "Check its permissions, or choose another --data_dir."
        ) from error


def _read_file(path: Path) -> bytes:
    content = path.read_bytes()
    try:
        # Go by the first bytes: some browsers unpack a download and leave its name alone.
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return content  # Its checksum will fail.


def _read_archive(source: Source, path: Path) -> Iterator[tuple[str, Path, bytes]]:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = Path(member.name).name
                if name in source.files and member.isfile():
                    file = archive.extractfile(member)
                    yield name, path / member.name, file.read() if file else b""
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is truncated or corrupt. {REPAIR}") from error

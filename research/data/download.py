"""Fetches official files from the addresses that tensorflow-datasets registers.

Its download manager is not used: that has no timeout, and no public way to be given checksums.
The imports are local because most runs download nothing.
"""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from research.data.sources import Source
from research.errors import InputError

if TYPE_CHECKING:
    from requests import Response

CONNECT_SECONDS = 5
SILENCE_SECONDS = 30  # Between bytes, so a slow transfer may take as long as it needs.


class NetworkError(Exception):
    """The network or the server is at fault, not the disk."""


def download(source: Source, data_dir: Path) -> None:
    """Puts the set's files, under their official names, in a folder of its own in `data_dir`."""
    folder = data_dir / source.name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Files move into place only when all have passed, so a failure leaves no partial copy.
        with tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as staging:
            for name, sha256 in source.downloads.items():
                _fetch(f"{source.url}/{name}", sha256, Path(staging, name))
            for name in source.downloads:
                Path(staging, name).replace(folder / name)
    except NetworkError as failure:
        urls = " ".join(f"{source.url}/{name}" for name in source.downloads)
        raise InputError(
            f"{source.name} is not in {data_dir}, and the download failed: {failure}. Check the "
            f"network and try again, point --data_dir at a copy, or put these in {folder}: {urls}"
        ) from None
    except OSError as error:
        raise InputError(
            f"{source.name} is not in {data_dir}, and a download cannot be written there "
            f"({error.strerror}). Point --data_dir at a copy, or at a writable folder."
        ) from error


@contextmanager
def connect(url: str) -> Iterator["Response"]:
    """The server's answer, its body still unread. Failures while reading it are translated too."""
    import requests

    problem = "the server cannot be reached"
    try:
        with requests.get(url, stream=True, timeout=(CONNECT_SECONDS, SILENCE_SECONDS)) as response:
            problem = "the transfer stalled or was interrupted"
            yield response
    except requests.exceptions.SSLError as error:
        raise NetworkError("the secure connection failed (see REQUESTS_CA_BUNDLE)") from error
    except requests.RequestException as error:
        raise NetworkError(problem) from error


def _fetch(url: str, sha256: str, path: Path) -> None:
    from rich.console import Console
    from rich.progress import Progress

    console, checksum = Console(stderr=True), hashlib.sha256()
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with connect(url) as response, path.open("wb") as output, progress:
        if not response.ok:
            raise NetworkError(f"the server answered {response.status_code} {response.reason}")
        size = response.raw.length_remaining  # None if the server does not say.
        task = progress.add_task(f"Downloading {path.name}", total=size)
        for block in response.iter_content(2**16):
            checksum.update(block)
            progress.advance(task, output.write(block))
    if checksum.hexdigest() != sha256:
        raise NetworkError("a file arrived with the wrong checksum")

"""Fetches official files with tensorflow-datasets' download manager, and no TensorFlow.

No builder is made, since it is builders that look things up in the cloud. The imports are
local because they take seconds, and most runs download nothing.
"""

import sys
import tempfile
from pathlib import Path

from research.data.sources import Source
from research.errors import InputError

TIMEOUT_SECONDS = 5


def download(source: Source, data_dir: Path) -> None:
    """Put the set's files, under their official names, in a folder of its own in `data_dir`."""
    folder = data_dir / source.name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Files move into place only when all have passed, so a failure leaves no partial copy.
        with tempfile.TemporaryDirectory(
            prefix=".download-", dir=folder, ignore_cleanup_errors=True
        ) as staging:
            for filename, path in _fetch(source, Path(staging)).items():
                path.replace(folder / filename)
    except _Failed as failure:
        urls = " ".join(file.url for file in source.downloads)
        raise InputError(
            f"{source.name} is not in {data_dir}, and the download failed: {failure}. Check the "
            f"network and try again, point --data_dir at a copy, or put these in {folder}: {urls}"
        ) from None
    except OSError as error:
        raise InputError(
            f"{source.name} is not in {data_dir}, and a download cannot be written there "
            f"({error.strerror}). Point --data_dir at a copy, or at a writable folder."
        ) from error


class _Failed(Exception):
    """The network or the server is at fault, not the disk."""


def _fetch(source: Source, staging: Path) -> dict[str, Path]:
    for file in source.downloads:
        _check_reachable(file.url)

    import requests
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import checksums, download_manager

    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    manager = tfds.download.DownloadManager(
        download_dir=staging,
        url_infos={
            file.url: checksums.UrlInfo(tfds.core.utils.Size(file.size), file.sha256, file.filename)
            for file in source.downloads
        },
        force_checksums_validation=True,
    )
    try:
        # One at a time, so that after a failure no thread is still writing to `staging`.
        return {file.filename: Path(manager.download(file.url)) for file in source.downloads}
    except download_manager.NonMatchingChecksumError as error:
        raise _Failed("a file arrived with the wrong checksum") from error
    except (requests.RequestException, tfds.download.DownloadError) as error:
        raise _Failed("the transfer was interrupted") from error


def _check_reachable(url: str) -> None:
    """Fail in seconds where the download manager would retry for minutes."""
    import requests

    try:
        with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response:
            if not response.ok:
                raise _Failed(f"the server answered {response.status_code} {response.reason}")
    except requests.exceptions.SSLError as error:
        raise _Failed("no secure connection could be made (see REQUESTS_CA_BUNDLE)") from error
    except requests.RequestException as error:
        raise _Failed("the server cannot be reached") from error

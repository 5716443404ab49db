"""Finds the folder of a prepared tensorflow-datasets set, or has TFDS download and prepare it."""

import os
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import tensorflow_datasets as tfds
from filelock import FileLock

from research.data.dataset import check_size
from research.data.download import NetworkError, connect
from research.data.tfds.examples import image_and_label
from research.data.tfds.names import Name, catalogue
from research.errors import InputError, unknown

BuilderClass = type[tfds.core.DatasetBuilder]


def prepared_folder(name: Name, data_dir: Path) -> Path:
    """The folder of the newest prepared version. If there is none, it is prepared in `data_dir`."""
    builder_class = tfds.builder_cls(name.set) if name.set in catalogue() else None
    if builder_class and builder_class.BUILDER_CONFIGS and not name.config:
        name = name._replace(config=builder_class.default_builder_config.name)
    tfds_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    if folder := _newest_version(name, data_dir) or _newest_version(name, tfds_dir):
        return folder
    if builder_class is None:
        raise InputError(
            f"TFDS has no such set, and none is prepared in {data_dir} or {tfds_dir}. "
            "Check the name, config and version, or point --data_dir at it."
        )

    manual_dir = data_dir / "downloads" / "manual"
    _check_config(builder_class, name)
    _check_sources(builder_class, manual_dir)
    if find_spec("tensorflow") is None:
        raise InputError(
            f"It is not prepared in {data_dir} or {tfds_dir}, and preparing it needs TensorFlow. "
            'Run `pip install ".[tfds]"` in your clone of dynamics-lab.'
        )
    try:
        builder = builder_class(data_dir=data_dir, config=name.config, version=name.version)
    except AssertionError as error:  # So TFDS refuses a version, and lists those that it has.
        raise InputError(str(error)) from error
    image_and_label(builder.info)
    _prepare(builder, data_dir, manual_dir)
    return Path(builder.data_dir)


def _newest_version(name: Name, root: Path) -> Path | None:
    infos = Path(root, name.set, name.config or "").glob(f"{name.version or '*'}/dataset_info.json")
    # The pattern leaves out the folder of a preparation that has not finished.
    folders = [info.parent for info in infos if re.fullmatch(r"\d+\.\d+\.\d+", info.parent.name)]
    return max(folders, key=lambda folder: tfds.core.Version(folder.name), default=None)


def _check_config(builder_class: BuilderClass, name: Name) -> None:
    configs = [config.name for config in builder_class.BUILDER_CONFIGS]
    if name.config and not configs:
        raise InputError(f"{name.set} has no configs. Leave out /{name.config}.")
    if name.config and name.config not in configs:
        raise unknown("config", name.config, configs)


def _check_sources(builder_class: BuilderClass, manual_dir: Path) -> None:
    # Merely making one of these builders reads a cloud bucket.
    if builder_class.__module__.startswith("tensorflow_datasets.robotics."):
        raise InputError("It holds robotics data. Choose an image classification set.")
    # Offline, TFDS knows the files' sizes, but neither the examples' count nor a config's files.
    sizes = [file.size for file in (builder_class.url_infos or {}).values()]
    check_size(
        min(sizes, default=0) if len(builder_class.BUILDER_CONFIGS) > 1 else sum(sizes),
        "Its downloads alone",
        "If smaller images will do, prepare it with `tfds build` and add a side such as @32.",
    )
    if builder_class.MANUAL_DOWNLOAD_INSTRUCTIONS and not any(manual_dir.glob("*")):
        instructions = " ".join(builder_class.MANUAL_DOWNLOAD_INSTRUCTIONS.split())
        raise InputError(f"Download its files by hand into {manual_dir}. TFDS says: {instructions}")


def _prepare(builder: tfds.core.DatasetBuilder, data_dir: Path, manual_dir: Path) -> None:
    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    config = tfds.download.DownloadConfig(manual_dir=manual_dir, try_download_gcs=False)
    try:
        _check_reachable(builder, manual_dir)
        import tensorflow as tf

        with suppress(RuntimeError):  # The user's own code has already started TensorFlow.
            tf.config.set_visible_devices([], "GPU")  # It would take the memory that JAX needs.
        with FileLock(data_dir / "downloads" / f"{builder.name}.lock"):
            builder.download_and_prepare(file_format="array_record", download_config=config)
    except ImportError:
        raise
    except Exception as error:  # Each set runs code of its own, which may raise anything.
        raise InputError(
            f"Preparing it in {data_dir} failed: {str(error).rstrip('.')}. Check the network and "
            f"that the folder is writable, or put the set's files in {manual_dir}."
        ) from error


def _check_reachable(builder: tfds.core.DatasetBuilder, manual_dir: Path) -> None:
    """Fails in seconds where TFDS would retry for minutes."""
    files = builder.url_infos or {}
    if any(file.filename and (manual_dir / file.filename).exists() for file in files.values()):
        return
    one_per_host = {urlsplit(url).netloc: url for url in files if url.startswith("http")}
    failure = None
    for url in one_per_host.values():
        try:
            with connect(url):
                return
        except NetworkError as error:
            failure = NetworkError(f"{error} ({url})")
    if failure:
        raise failure

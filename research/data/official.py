"""MNIST, Fashion-MNIST and CIFAR-10, decoded from their official files."""

from pathlib import Path

import numpy as np

from research.data import sources
from research.data.dataset import Dataset
from research.data.download import download
from research.data.local import find_files
from research.data.sources import Source


def mnist(data_dir: Path) -> Dataset:
    """70,000 handwritten digits of 28 x 28, downloaded unless `data_dir` has them."""
    return _from_idx(sources.MNIST, data_dir)


def fashion_mnist(data_dir: Path) -> Dataset:
    """70,000 grey pictures of clothes of 28 x 28, downloaded unless `data_dir` has them."""
    return _from_idx(sources.FASHION_MNIST, data_dir)


def cifar10(data_dir: Path) -> Dataset:
    """60,000 colour photographs of 32 x 32, downloaded unless `data_dir` has them."""
    source = sources.CIFAR10
    files = _files(source, data_dir)
    train = _cifar_records(b"".join(files.pop(f"data_batch_{i}.bin") for i in range(1, 6)))
    test = _cifar_records(files["test_batch.bin"])
    return Dataset(source.name, *train, *test, classes=10, credit=source.credit)


def _files(source: Source, data_dir: Path) -> dict[str, bytes]:
    """The content of each file. It has passed its checksum, so decoding need check nothing."""
    if not (files := find_files(source, data_dir)):
        download(source, data_dir)
    return files or find_files(source, data_dir)


def _from_idx(source: Source, data_dir: Path) -> Dataset:
    files = _files(source, data_dir)

    def split(prefix: str) -> tuple[np.ndarray, np.ndarray]:
        # An IDX header is four bytes of type, then four for each axis.
        images = np.frombuffer(files[f"{prefix}-images-idx3-ubyte"], np.uint8, offset=16)
        labels = np.frombuffer(files[f"{prefix}-labels-idx1-ubyte"], np.uint8, offset=8)
        return images.reshape(-1, 28, 28, 1).copy(), labels.astype(np.int32)

    return Dataset(source.name, *split("train"), *split("t10k"), classes=10, credit=source.credit)


def _cifar_records(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Each record is a label, then a red, a green and a blue plane."""
    records = np.frombuffer(content, [("label", np.uint8), ("planes", np.uint8, (3, 32, 32))])
    return np.moveaxis(records["planes"], 1, -1).copy(), records["label"].astype(np.int32)

"""The files of tensorflow-datasets and TensorBoard: a length, a record, and so on, each checked.

The first reads them only with TensorFlow, and the second computes its checksums in pure Python.
"""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import google_crc32c

_LENGTH = struct.Struct("<Q")


def read(path: Path) -> Iterator[bytes]:
    """Yields each record, and raises `ValueError` at one that is damaged."""
    with path.open("rb") as file:

        def read_checked(size: int) -> bytes:
            content = file.read(size)
            if file.read(4) != _checksum(content):
                raise ValueError(f"{path.name} fails its checksum")
            return content

        while file.peek(1):
            yield read_checked(*_LENGTH.unpack(read_checked(_LENGTH.size)))


def encode(records: Iterable[bytes]) -> bytes:
    """Returns the records as the content of a file, or as what to append to one."""
    parts = (part for record in records for part in (_LENGTH.pack(len(record)), record))
    return b"".join(part + _checksum(part) for part in parts)


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

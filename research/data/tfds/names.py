"""Names of tensorflow-datasets sets: name[/config][:version][@side]."""

import re
from typing import NamedTuple

# Narrower than TFDS's own grammar, whose `namespace:name` form looks sets up in the cloud.
GRAMMAR = re.compile(
    r"([a-z][a-z0-9_]*)(?:/(\w[\w+.-]*))?(?::((?:\d+|\*)(?:\.(?:\d+|\*)){2}))?(?:@([1-9]\d*))?"
)


class Name(NamedTuple):
    """The parts of a name. Those that it leaves out are None."""

    set: str  # Such as "emnist".
    config: str | None  # Such as "letters".
    version: str | None  # Such as "3.0.1" or "3.*.*".
    side: int | None  # The side of the square that images are resized to.


def parse(text: str) -> Name | None:
    """Splits a name into its parts, or returns None if it does not have this form."""
    if match := GRAMMAR.fullmatch(text):
        return Name(match[1], match[2], match[3], int(match[4]) if match[4] else None)
    return None


def catalogue() -> list[str]:
    """The sets that the installed TFDS has code for. Takes half a second, and no network."""
    import tensorflow_datasets as tfds

    return tfds.list_builders(with_community_datasets=False)

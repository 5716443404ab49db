"""Checks the names and the numbers that a user's loop logs."""

import numbers
from collections.abc import Collection, Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx

from research.errors import InputError
from research.store.loop_writer import LOSS
from research.store.reader import array_key
from research.store.records import WEIGHTS

MAX_NAME_LENGTH = 200


class Names:
    """The names that a recorded run has in use, given its probes and its weights' paths."""

    def __init__(self, probes: Collection[str], paths: Iterable[str]) -> None:
        self._probes = probes
        self._names = {array_key(LOSS): LOSS} | {array_key(WEIGHTS + path): "" for path in paths}

    def track_for(self, name: str) -> str:
        """The track that holds what is logged under a name. It refuses one that is taken."""
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
            raise InputError(
                f"recorder.log takes names of 1 to {MAX_NAME_LENGTH} printable characters, "
                f"and {name!r:.60} is not one."
            )
        probe, slash, _ = name.partition("/")
        if slash and probe in self._probes:
            raise InputError(f"Names that start with {probe}/ are that probe's. Rename {name!r}.")
        if (other := self._names.setdefault(array_key(name), name)) != name:
            owner = f"{other!r}, which differs only in / and ." if other else "a saved weight."
            raise InputError(f"The name {name!r} would be stored as {owner} Rename it.")
        # As the member's own track, any name is free, even "optimizer/rate" or "recall@5".
        return f"{name}@0"


def own_copy(name: str, value: Any) -> Any:
    """A logged number, in a copy that the loop cannot change or donate."""
    value = value[...] if isinstance(value, nnx.Variable) else value
    if isinstance(value, jax.core.Tracer):
        raise InputError("recorder.log writes files. Call it outside your jitted step.")
    if isinstance(value, jax.Array):
        # Its part on this process, since the others may not be logging.
        part = value.addressable_data(0) if value.size == 1 else None
        copy: Any = value if part is None else jax.device_put(part, part.sharding, may_alias=False)
    else:
        copy = np.array(value)
        if copy.dtype == object and isinstance(value, numbers.Real):  # A fraction, or a huge int.
            copy = np.array(float(value))
    if (
        copy.size != 1
        or np.ma.is_masked(value)
        or not np.can_cast(copy.dtype, np.float64, "same_kind")
    ):
        raise InputError(f"recorder.log takes single numbers, and {name!r} is not one.")
    return copy

"""What it means for units to be dead, saturated or distinct, in every probe and in `diagnose`.

Each function takes JAX or NumPy arrays, with one column for each unit.
"""

from typing import Any

from research.cpu.hashing import mix

FLAT_SLOPE = 0.01  # A non-linearity counts as flat where its slope is smaller than this.


def dead_and_saturated(activated: Any, slope: Any) -> tuple[Any, Any]:
    """The share of units that are dead, and the share of values that are saturated.

    A unit is off where the non-linearity is flat and its output is 0 or a little below, as GELU's
    and SiLU's are. It is dead if it is off on every example. A value is saturated where the
    non-linearity is flat, except on the off side of a rectifier.

    >>> import numpy as np
    >>> x = np.array([[-1.0, -1.0], [-1.0, 1.0]])
    >>> [float(share) for share in dead_and_saturated(np.maximum(x, 0), 1.0 * (x > 0))]
    [0.5, 0.0]

    Args:
      activated: The non-linearity's output, with one row for each example.
      slope: Its derivative at the same points.
    """
    flat = abs(slope) < FLAT_SLOPE
    off = flat & (activated <= 0) & (activated > -0.1)
    # A function that is also flat at its top, as a hard sigmoid is, is no rectifier.
    has_ceiling = (flat & (activated > 0.5)).any()
    return off.all(0).mean(), (flat & (has_ceiling | ~off)).mean()


def count_distinct_units(kernel: Any) -> Any:
    """How many units differ. Two are the same only if all their incoming weights are equal.

    The comparison is exact, since units that differ by one bit can grow apart. It uses a 64-bit
    hash of each column, because sorting whole columns is slow.

    Args:
      kernel: The incoming weights as a matrix, in at least float32.
    """
    xp = kernel.__array_namespace__()
    # Each weight is one or two 32-bit words, on a new last axis. -0 is 0.
    words = xp.where(kernel == 0, 0, kernel)[..., None].view(xp.uint32)
    rows, _, width = words.shape
    places = mix(xp.arange(1, rows * width + 1, dtype=xp.uint32)).reshape(rows, 1, width)
    hashes = xp.stack([mix(words + salt).sum((0, 2), xp.uint32) for salt in (places, mix(places))])
    return 1 + xp.diff(hashes[:, xp.lexsort(hashes)]).any(0).sum()

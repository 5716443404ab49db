"""A fault, in words."""

from collections.abc import Iterable
from typing import NamedTuple

KINDS = (
    "non_finite",
    "symmetric_units",
    "dead_units",
    "saturated_units",
    "exploding_gradient",
    "vanishing_gradient",
    "no_gradient",
    "step_too_large",
)
MAX_LISTED = 4


class Finding(NamedTuple):
    """One kind of fault, in all the layers that have it.

    Attributes:
        kind: One of `KINDS`.
        layer: The first layer at fault.
        message: The evidence, followed by a remedy.
        layers: Every layer with this fault, starting with `layer`.
    """

    kind: str
    layer: str
    message: str
    layers: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.kind} in {self.layer}: {self.message}"


def finding(kind: str, layers: Iterable[str], evidence: str, remedy: str) -> Finding:
    """One finding for all the layers that share a fault. The evidence is about the first."""
    first, *others = dict.fromkeys(layers)
    also = f" The fault is also in {listing(others)}." if others else ""
    return Finding(kind, first, f"{evidence}{also} {remedy}", (first, *others))


def listing(names: Iterable[str]) -> str:
    """The names as "a, b and c", with a count in place of any beyond the first few."""
    shown = list(dict.fromkeys(names))
    if len(shown) > MAX_LISTED:
        shown[MAX_LISTED - 1 :] = [f"{len(shown) - MAX_LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))

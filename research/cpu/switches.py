"""The names of the speed rewrites, and the switch that turns them off."""

import os
from contextlib import AbstractContextManager
from typing import Any

import jax

from research.errors import unknown

ON_ANY_DEVICE = ("linear_head", "staged_drift")
REWRITES = ("convolutions", "examples_last", "pooling", "tiny_products", "winograd", *ON_ANY_DEVICE)


def _checked(names: Any) -> frozenset[str]:
    for name in set(names) - {"all", *REWRITES}:
        raise unknown("rewrite", name, ["all", *REWRITES])
    return frozenset(REWRITES if "all" in names else names)


# This is part of `jax.jit`'s key, so a program is never reused under another setting.
_off = jax.make_user_context(
    _checked(os.environ.get("RESEARCH_WITHOUT_REWRITES", "").replace(",", " ").split())
)


def without_rewrites(*names: str) -> AbstractContextManager[Any]:
    """Switches off the named rewrites, or all of them, for what this thread traces inside it.

    The environment variable RESEARCH_WITHOUT_REWRITES does the same for a whole process. It holds
    names with commas between them, or "all".

    >>> with without_rewrites():
    ...     active_rewrites()
    ()
    """
    return _off(_off.value | _checked(names or ["all"]))


def active_rewrites() -> tuple[str, ...]:
    """The sorted names of the rewrites that are on, and that suit the default device."""
    suitable = REWRITES if jax.default_backend() == "cpu" else ON_ANY_DEVICE
    return tuple(sorted(set(suitable) - _off.value))


def is_active(name: str) -> bool:
    """Whether the rewrite of this name is on."""
    return name in active_rewrites()

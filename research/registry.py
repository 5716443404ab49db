"""Name-to-part dicts, and the digest of a part that a user has added to one."""

import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import jax
import numpy as np

from research.errors import is_users_file

T = TypeVar("T")
_PLAIN = str | bytes | int | float | complex | range | slice | Path | re.Pattern | np.dtype | None


class Registry(dict[str, T]):
    """A plain dict that remembers which entries it started with."""

    def __init__(self, parts: Mapping[str, T]) -> None:
        super().__init__(parts)
        self._built_in = dict(parts)

    def is_users(self, name: str) -> bool:
        return self[name] is not self._built_in.get(name)


def code_digest(part: object) -> str:
    """Changes with a part's code, and with every function and value of the user's that it reads.

    Comments, line numbers and unrelated code in the same file do not count.
    """
    return hashlib.sha256("\n".join(_describe(part, {})).encode()).hexdigest()


def _describe(thing: Any, seen: dict[int, Any]) -> Iterator[str]:
    if isinstance(thing, _PLAIN):
        yield repr(thing)
    elif isinstance(thing, logging.Logger):  # It leads to every other logger in the process.
        yield thing.name
    elif hasattr(thing, "__array__") and not isinstance(thing, type):
        is_key = isinstance(thing, jax.Array) and jax.dtypes.issubdtype(
            thing.dtype, jax.dtypes.prng_key
        )
        array = np.asarray(jax.random.key_data(thing) if is_key else thing)
        yield f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
    elif id(thing) in seen:
        yield f"again {seen[id(thing)][0]}"
    else:
        if not isinstance(thing, tuple | frozenset):  # Whether equal ones are one is up to Python.
            seen[id(thing)] = len(seen), thing  # Kept, so that its id is not given to another.
        yield type(thing).__name__
        for inner in _contents(thing):
            yield from _describe(inner, seen)


def _contents(thing: Any) -> list[Any]:
    match thing:
        case tuple() | list():
            return list(thing)
        case set() | frozenset():
            return sorted(thing, key=repr)
        case Mapping():
            return list(thing.items())
        case functools.partial():
            return [thing.func, thing.args, thing.keywords]
        case MethodType():
            return [thing.__func__, thing.__self__]
        case property():
            return [thing.fget]
        case CodeType():
            return [thing.co_code, thing.co_names, thing.co_consts]
        case FunctionType():
            # A library's closure holds the user's arguments, as in variance_scaling(3, ...).
            given = [
                inspect.getclosurevars(thing).nonlocals,
                thing.__defaults__,
                thing.__kwdefaults__,
            ]
            if not is_users_file(thing.__code__.co_filename):
                return [thing.__module__, thing.__qualname__, *given]
            return [thing.__code__, *given, *_read_by(thing.__code__, thing.__globals__)]
        case ModuleType() | type():
            home = vars(inspect.getmodule(thing) or thing)
            is_users = is_users_file(home.get("__file__")) or home.get("__name__") == "__main__"
            own = {k: v for k, v in vars(thing).items() if k[:2] != "__" or inspect.isfunction(v)}
            # A library's class may extend the user's, as `linen.remat(Block)` does.
            return [thing.__name__, own if is_users else None, getattr(thing, "__bases__", ())]
    if hasattr(thing, "__wrapped__"):  # By jax.jit, a custom derivative or a cache.
        return [thing.__wrapped__, *(vars(thing).get(rule) for rule in ("jvp", "fwd", "bwd"))]
    return [type(thing), getattr(thing, "__name__", None), object.__getstate__(thing)]


def _read_by(code: CodeType, scope: Mapping[str, Any]) -> Iterator[Any]:
    """The globals that `code` loads, and the user's modules that it imports."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield scope.get(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            # The instruction does not say whether the import is relative.
            for name in (instruction.argval, f"{scope.get('__package__')}.{instruction.argval}"):
                with contextlib.suppress(ImportError, ValueError):
                    spec = importlib.util.find_spec(name.rstrip("."))
                    if spec and spec.has_location and is_users_file(spec.origin):
                        yield importlib.import_module(spec.name)
        elif isinstance(instruction.argval, CodeType):
            yield from _read_by(instruction.argval, scope)

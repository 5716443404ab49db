"""Turns values as people type them, or as JSON stores them, into a field's declared type."""

import ast
import dataclasses
import functools
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

from research.errors import InputError, unknown

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_EXPECTED = {int: "a whole number", float: "a finite number", bool: "true or false", str: "a name"}
_field_types: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


@dataclasses.dataclass(frozen=True)
class Section:
    """A dataclass whose fields take their declared types, and are checked, on construction."""

    section: ClassVar[str] = ""

    def __post_init__(self) -> None:
        kinds = _field_types(type(self))
        for name, value in vars(self).items():
            if value is not None or not self.section:  # None may mean unknown: see `require_known`.
                object.__setattr__(self, name, conform(value, kinds[name], self._path(name)))
        self._check()

    def require_known(self) -> None:
        """Raises `InputError` for a field that is None though its type does not allow that."""
        for name, value in vars(self).items():
            if value is None:
                conform(None, _field_types(type(self))[name], self._path(name))

    def _check(self) -> None:
        """Raises `InputError` for a value of the right type that is out of range."""

    def require(self, names: str, holds: Callable[[Any], Any], expected: str) -> None:
        """Refuses each of the named fields that is not None and of which `holds` is false."""
        for name in names.split():
            value = getattr(self, name)
            if value is not None and not holds(value):
                raise InputError(f"{self._path(name)} must be {expected}, but is {value}.")

    def _path(self, name: str) -> str:
        return f"{self.section}.{name}" if self.section else name


def conform(value: Any, kind: Any, path: str) -> Any:
    """`value` as a `kind`, so that "1e3", 1000.0 and 1000 all define the same run."""
    if type(value) is kind and kind is not float:
        return value
    if kind is Any:
        return _as_given(value, path)
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        if value not in options:
            raise unknown(path, value, options)
        return value
    if origin in (types.UnionType, typing.Union):
        errors = []
        for option in options:
            try:
                return conform(value, option, path)
            except InputError as error:
                errors.append(error)
        raise errors[0]
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, str):
        value = literal(value)
    if origin is tuple:
        items = value if isinstance(value, list | tuple | range) else [value]
        return tuple(conform(item, options[0], path) for item in items)
    if origin is Mapping and isinstance(value, Mapping):
        return {key: conform(value[key], options[1], f"{path}.{key}") for key in sorted(value)}
    if isinstance(kind, type) and issubclass(kind, Section) and isinstance(value, Mapping):
        return kind(**value)
    if (kind is types.NoneType and value is None) or (kind is bool and value in (0, 1)):
        return value if value is None else bool(value)
    if getattr(value, "shape", None) == ():  # A scalar of NumPy's or JAX's.
        value = value.item()
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if kind in (int, float) and is_number and abs(value) < 1e300 and kind(value) == value:
        return kind(value)
    expected = _EXPECTED.get(kind, "a mapping, set one key at a time as in probes.drift=50")
    raise InputError(f"{path} must be {expected}, but is {value!r}.")


def _as_given(value: Any, path: str) -> Any:
    """A value that keeps its own type, which must be one that the store can keep."""
    if isinstance(value, list | tuple):
        return tuple(_as_given(item, path) for item in value)
    value = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(value, bool | int | float | str | os.PathLike | None) or value != value:
        raise InputError(f"{path} must be a number, a name, none or a list, but is {value!r}.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def literal(text: str) -> Any:
    """The value that a flag's text stands for: a number, a list, true, false, none, or the text."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text or "()")
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text

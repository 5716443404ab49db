"""Notices, in microseconds, that something which a function reads has been given a new value.

It follows the function's globals and closure into the user's other functions and objects. It only
says when to trace again. What it cannot see, such as a file, is left to a trace now and then.
"""

import dataclasses
import dis
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from research.errors import is_users_file

# These bound the cost of a look, for a function that closes over a whole data set.
MAX_VALUES = 500
MAX_ITEMS = 64
MAX_ARRAY_BYTES = 2**18

Getter = Callable[[Any], Any]


def watch(function: Callable[..., Any]) -> Callable[[], bool]:
    """Returns a test of whether anything that `function` reads has changed since now.

    >>> settings = {"scale": 1.0}
    >>> has_changed = watch(lambda x: settings["scale"] * x)
    >>> before, settings["scale"] = has_changed(), 2.0
    >>> before, has_changed()
    (False, True)
    """
    # A method may name an attribute of an object that was met earlier, so the walk is repeated.
    names, count = {"__call__", "__wrapped__"}, 0
    while count < len(names):
        count, is_same = len(names), _remember(function, names, {})

    def has_changed() -> bool:
        try:
            return not is_same(function)
        except (AttributeError, LookupError, ValueError):  # Something has been deleted.
            return True

    return has_changed


def _remember(value: Any, names: set[str], seen: dict[int, Any]) -> Callable[[Any], bool]:
    """Returns a test of whether a value is still this one, in all the parts that may be read."""
    kind = type(value)
    if kind in (bool, int, float, str, bytes):
        return lambda new: new is value or (type(new) is kind and new == value)
    if id(value) in seen or len(seen) >= MAX_VALUES:
        return lambda new: new is value
    if isinstance(value, dict | list | tuple) and len(value) > MAX_ITEMS:
        items = _items(value)
        return lambda new: (
            type(new) is kind
            and len(new) == len(items)
            and all(map(operator.is_, _items(new), items))
        )
    seen[id(value)] = value
    parts = [(get, _remember(get(value), names, seen)) for get in _getters(value, names, seen)]
    # A loop replaces its train state at each step, while the loss may read only its `apply_fn`.
    is_container = isinstance(value, dict | list | tuple) or _is_pytree_dataclass(value)
    kept = None if is_container and parts else value

    def is_same(new: Any) -> bool:
        if type(new) is not kind or (kept is not None and new is not kept):
            return False
        return all(holds(get(new)) for get, holds in parts)

    return is_same


def _getters(value: Any, names: set[str], seen: dict[int, Any]) -> Iterator[Getter]:
    """Yields a function that fetches each part. It adds the names in any code to `names`."""
    if isinstance(value, types.FunctionType):
        if len(seen) == 1 or _is_users(value.__code__.co_filename):
            yield from _of_function(value, names)
        elif hasattr(value, "__wrapped__"):
            yield operator.attrgetter("__wrapped__")
    elif isinstance(value, functools.partial):
        yield from map(operator.attrgetter, ("func", "args", "keywords"))
    elif isinstance(value, types.MethodType):
        yield from map(operator.attrgetter, ("__func__", "__self__"))
    elif isinstance(value, dict | list | tuple):
        yield len
        yield from map(operator.itemgetter, value if isinstance(value, dict) else range(len(value)))
    elif isinstance(value, np.ndarray):
        is_small = value.nbytes <= MAX_ARRAY_BYTES
        yield np.ndarray.tobytes if is_small else lambda x: x.flat[:: x.size // 997 | 1].tobytes()
    elif isinstance(value, nnx.Variable):
        yield nnx.Variable.get_raw_value
    elif not isinstance(value, jax.Array):
        if isinstance(value, types.ModuleType) and not _is_users(vars(value).get("__file__")):
            return
        for name in list(getattr(value, "__dict__", ())):
            if name in names or (isinstance(value, nnx.Module) and not name.startswith("_")):
                yield lambda owner, name=name: vars(owner)[name]  # type: ignore[misc]
        if not isinstance(value, type):
            slots = (
                name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())
            )
            yield from (operator.attrgetter(n) for n in slots if n in names and hasattr(value, n))
            yield type


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _of_function(function: types.FunctionType, names: set[str]) -> Iterator[Getter]:
    codes, read = [function.__code__], dict[str, None]()
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        names.update(code.co_names, (x for x in code.co_consts if isinstance(x, str)))  # getattr
        loads = (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
        read |= dict.fromkeys(filter(function.__globals__.__contains__, loads))
    for name in read:
        yield lambda f, name=name: f.__globals__[name]  # type: ignore[misc]
    for index in range(len(function.__closure__ or ())):
        yield functools.partial(_in_cell, index)
    yield from map(operator.attrgetter, ("__defaults__", "__kwdefaults__"))


def _in_cell(index: int, function: Any) -> Any:
    try:
        return function.__closure__[index].cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _is_users(file: str | None) -> bool:
    """Code that was typed at a prompt has a name such as "<stdin>"."""
    return bool(file and (is_users_file(file) or file.startswith(("<std", "<str", "<ipy", "<py"))))


def _is_pytree_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not jax.tree_util.all_leaves([value])

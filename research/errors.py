"""The errors that users see as one message, with no traceback."""

import contextlib
import difflib
import errno
import inspect
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LIBRARIES = (Path(__file__).parent, Path(sysconfig.get_path("stdlib")))


class InputError(ValueError):
    """Something that the user gave is wrong. The message names the cause and the fix."""


class MissingRuns(LookupError):
    """The stored runs cannot answer a question; a claim that meets this is inconclusive."""


class NoUpdate(Exception):
    """A probe needs the update of a recorded loop's last step, which the loop never took."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, with the nearest one suggested."""
    names = list(choices)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    fix = f"Choose from: {', '.join(names)}." if names else "Register it in your config file."
    return InputError(f"Unknown {kind} {name!r}.{hint} {fix}")


def lookup(kind: str, name: str, registry: Mapping[str, T]) -> T:
    """The entry of that name, or else the error that lists the choices."""
    if name not in registry:
        raise unknown(kind, name, registry)
    return registry[name]


def is_users_file(file: str) -> bool:
    """Whether a source file is the user's own, and not a library's or this package's."""
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return not (
        installed or file.startswith("<") or any(map(Path(file).is_relative_to, _LIBRARIES))
    )


def check_call(function: Callable[..., Any], expected: str, /, *args: Any, **kwargs: Any) -> None:
    """Refuses a user's function that does not take these arguments. `expected` says what must."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        name = getattr(function, "__name__", "The function")
        raise InputError(f"{name}() cannot be called: {error}. {expected}") from None
    except ValueError:  # A function written in C may have no signature.
        pass


def customary(function: Callable[..., Any], /, **offered: Any) -> dict[str, Any]:
    """Those of the offered arguments that a user's function asks for by name."""
    wanted = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in wanted}


def is_out_of_room(error: BaseException) -> bool:
    """Whether the disk or the quota is full."""
    return isinstance(error, OSError) and error.errno in OUT_OF_ROOM


def explain(error: BaseException) -> str:
    """The error in a few words, with the last line of the user's own code that led to it."""
    if is_out_of_room(error):
        return f"{error}. What was saved before is whole. Make room, and launch again to go on."
    own_words = isinstance(error, InputError | OSError)
    cause = str(error) if own_words else f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    users = [f for f in frames if is_users_file(f.filename)]
    return f"{cause} ({users[-1].filename}, line {users[-1].lineno})" if users else cause


@contextlib.contextmanager
def blamed_on(culprit: object) -> Iterator[None]:
    """For running the user's code: whatever it raises is bad input."""
    try:
        yield
    except Exception as error:
        raise InputError(f"{culprit}: {explain(error)}") from error

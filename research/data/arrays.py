"""Arrays as people have them -> a checked `Dataset`."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from research.data.dataset import Dataset, check_size
from research.errors import InputError

NUMBERS, STRINGS = "biuf", "SU"  # NumPy's dtype kinds
REGRESSION_HINT = "If these are regression targets, set train.loss=squared_error."


def from_arrays(
    x_train: ArrayLike,
    y_train: ArrayLike,
    x_test: ArrayLike | None = None,
    y_test: ArrayLike | None = None,
    *,
    name: str = "arrays",
    regression: bool | None = None,
    images: bool | None = None,
    credit: str = "",
) -> Dataset:
    """Checks the arrays, and brings them to `Dataset`'s form. Equivalent forms give one digest.

    Labels may be integers from any start, whole floats, a column, one-hot rows or strings.
    Images may be grey or colour, with the channel axis last, first or absent.

    Args:
      regression: Whether the targets are amounts, and not classes. If it is not stated here, the
        run's loss or its `data.targets` decides.
      images: Whether inputs with three or four axes are images. If it is not stated here, the
        run's model or its `data.inputs` decides.
    """
    given = {"x_train": x_train, "y_train": y_train}
    if x_test is not None and y_test is not None:
        given |= {"x_test": x_test, "y_test": y_test}
    elif x_test is not None or y_test is not None:
        missing = "x_test" if x_test is None else "y_test"
        raise InputError(f"{missing} is missing. Give both x_test and y_test, or neither.")
    arrays = {key: _array(key, values) for key, values in given.items()}
    check_size(sum(array.nbytes for array in arrays.values()), "The arrays")
    for key, array in arrays.items():
        _check_finite(key, array, "NaN or infinite values")

    stated = {"name": name, "regression": regression, "images": images, "credit": credit}
    try:
        parts = _read(arrays, bool(regression), images is not False)
    except InputError:
        if regression is not None or arrays["y_train"].dtype.kind in STRINGS:
            raise
        parts = _read(arrays, True, images is not False)
    return Dataset(name, *parts, credit=credit, given=arrays | stated)


def _read(
    arrays: dict[str, np.ndarray], regression: bool, images: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | None, int | None]:
    """The inputs and targets of both splits, and the number of classes."""
    x, y = _split("train", arrays, regression, images)
    test_x = test_y = classes = None
    if "x_test" in arrays:
        test_x, test_y = _split("test", arrays, regression, images)
        _check_alike("x", x, test_x)
        if regression:
            _check_alike("y", y, test_y)

    if not regression:
        names = np.unique(y)
        classes = len(names)
        if classes < 2:
            raise InputError(f"Every label in y_train is {names[0]}. Give two classes or more.")
        y = _number("y_train", y, names)
        test_y = None if test_y is None else _number("y_test", test_y, names)
    return x, y, test_x, test_y, classes


def from_examples(train: Any, test: Any = None, *, name: str = "examples") -> Dataset:
    """Data for a loss of your own. A batch is the same pytree, with some of the rows.

    Args:
      train: An array, or dicts and tuples of arrays, each with one row for each example.
      test: Held-out examples in the same form.
    """
    import jax

    train, test = jax.tree.map(np.asarray, (train, test), is_leaf=_is_list_of_numbers)
    check_size(sum(array.nbytes for array in jax.tree.leaves((train, test))), "The examples")
    for split in filter(None, map(jax.tree.leaves, (train, test))):
        if len({a.shape[:1] for a in split}) > 1 or not split[0].ndim or not split[0].size:
            shapes = ", ".join(str(array.shape) for array in split)
            raise InputError(f"Each array needs one row an example, but the shapes are {shapes}.")
        for array in split:
            if array.dtype.kind in "OSUT":
                raise InputError("The examples hold strings or objects. Convert them to numbers.")
            if (
                array.dtype.kind in "iu"
                and (array.astype(jax.numpy.result_type(array)) != array).any()
            ):
                raise InputError("The examples hold integers too large for 32 bits. Renumber them.")
    return Dataset(name, train, x_test=test)


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and not any(hasattr(item, "shape") for item in node)


def from_function(draw: Callable[..., Any], *, name: str = "generated") -> Dataset:
    """Data that is drawn afresh at each step, for a loss of your own.

    Args:
      draw: `draw(key, size)` returns a batch of `size` examples, as any pytree. It is traced by
        JAX, so it must take all its randomness from the key. It may also take `step`.
    """
    return Dataset(name, None, draw=draw)


def _split(
    split: str, arrays: dict[str, np.ndarray], regression: bool, images: bool
) -> tuple[np.ndarray, np.ndarray]:
    x_key, y_key = f"x_{split}", f"y_{split}"
    x, y = arrays[x_key], arrays[y_key]
    if len(x) != len(y):
        raise InputError(
            f"{x_key} has {len(x):,} examples but {y_key} has {len(y):,}. "
            "Their first axes must have the same length."
        )
    targets = _float32(y_key, y).reshape(len(y), -1) if regression else _labels(y_key, y)
    return _inputs(x_key, x) if images or x.ndim == 1 else _float32(x_key, x), targets


def _array(key: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
        # How pandas hands over strings, mixed columns, and a column of images.
        if array.dtype.kind in "OT" and len({isinstance(v, str | bytes) for v in array.flat}) == 1:
            array = np.array(array.tolist())
    except ValueError as error:
        raise InputError(f"The examples in {key} differ in shape. Pad or crop them.") from error
    if array.dtype.kind == "O" and array.ndim == 0:
        raise InputError(f"{key} is a {type(values).__name__}. Convert it to a dense NumPy array.")
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"{key} has shape {array.shape}, so it holds no examples.")
    if array.dtype.kind == "O":
        raise InputError(f"{key} has missing values, or values of mixed types. Replace them.")
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # JAX's bfloat16
        array = array.astype(np.float32)
    if array.dtype.kind not in NUMBERS + STRINGS:
        raise InputError(f"{key} has dtype {array.dtype}. Convert it to real numbers.")
    return array


def _inputs(key: str, x: np.ndarray) -> np.ndarray:
    if x.ndim in (1, 3):  # a single feature, or grey images
        x = x[..., None]
    elif x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:  # PyTorch's (N, C, H, W)
        x = np.moveaxis(x, 1, -1)
    return np.ascontiguousarray(x) if x.ndim == 4 and x.dtype == np.uint8 else _float32(key, x)


def _labels(key: str, y: np.ndarray) -> np.ndarray:
    """One integer or string for each example."""
    rows = y.reshape(len(y), -1)
    if rows.shape[1] > 1:
        hot = rows != 0
        if y.dtype.kind in STRINGS or (hot.sum(axis=1) != 1).any() or (rows[hot] != 1).any():
            raise InputError(
                f"{key} has shape {y.shape}, but its rows are not one-hot. "
                f"Give one label for each example. {REGRESSION_HINT}"
            )
        return hot.argmax(axis=1)

    y = rows[:, 0]
    if y.dtype.kind in STRINGS:
        with suppress(ValueError, OverflowError):
            return y.astype(np.int64)  # so that "10" comes after "9"
        return np.strings.decode(y, "utf-8", "backslashreplace") if y.dtype.kind == "S" else y
    if y.dtype.kind == "f" and (fractions := y[y != np.round(y)]).size:
        raise InputError(
            f"{key} holds {fractions[0]:g}, but class labels are whole numbers. {REGRESSION_HINT}"
        )
    return y


def _number(key: str, labels: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Each label's position among the sorted class `names`."""
    comparable = (labels.dtype.kind in STRINGS) == (names.dtype.kind in STRINGS)
    strangers = np.setdiff1d(labels, names) if comparable else labels
    if strangers.size:
        raise InputError(
            f"{key} has the label {strangers[0].item()!r}, which y_train never has. "
            f"Label both in the same way. {REGRESSION_HINT}"
        )
    return np.searchsorted(names, labels).astype(np.int32)


def _float32(key: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in STRINGS:
        raise InputError(f"{key} holds strings. Convert it to numbers.")
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, dtype=np.float32)
    _check_finite(key, array, "values too large for float32")
    return array


def _check_finite(key: str, array: np.ndarray, what: str) -> None:
    if array.dtype.kind != "f":
        return
    bad = np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1))
    if bad.size:
        raise InputError(
            f"{key} has {what} in {bad.size:,} of its {len(array):,} examples, "
            f"first at index {bad[0]}. Remove or replace them."
        )


def _check_alike(letter: str, train: np.ndarray, test: np.ndarray) -> None:
    # The dtype matters: uint8 images are scaled by 1/255, and floats are not.
    if (train.dtype, train.shape[1:]) != (test.dtype, test.shape[1:]):
        raise InputError(
            f"Examples are {train.dtype} {train.shape[1:]} in {letter}_train but "
            f"{test.dtype} {test.shape[1:]} in {letter}_test. Prepare both in the same way."
        )

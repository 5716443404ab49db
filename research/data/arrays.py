"""Arrays as people have them -> a checked `Dataset`."""

from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from research.data.dataset import Dataset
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
    regression: bool = False,
    credit: str = "",
) -> Dataset:
    """Check the arrays and bring them to `Dataset`'s form; equivalent forms give one digest.

    Labels may be integers from any start, whole floats, a column, one-hot rows or strings.
    Images may be grey or colour, with the channel axis last, first or absent.
    """
    x, y = _split("train", x_train, y_train, regression)
    test_x = test_y = classes = None
    if x_test is not None and y_test is not None:
        test_x, test_y = _split("test", x_test, y_test, regression)
        _check_alike("x", x, test_x)
        if regression:
            _check_alike("y", y, test_y)
    elif x_test is not None or y_test is not None:
        missing = "x_test" if x_test is None else "y_test"
        raise InputError(f"{missing} is missing. Give both x_test and y_test, or neither.")

    if not regression:
        names = np.unique(y)
        classes = len(names)
        if classes < 2:
            raise InputError(f"Every label in y_train is {names[0]}. Give two classes or more.")
        y = _number("y_train", y, names)
        test_y = None if test_y is None else _number("y_test", test_y, names)
    return Dataset(name, x, y, test_x, test_y, classes, credit)


def _split(
    split: str, x: ArrayLike, y: ArrayLike, regression: bool
) -> tuple[np.ndarray, np.ndarray]:
    x_key, y_key = f"x_{split}", f"y_{split}"
    x, y = _array(x_key, x), _array(y_key, y)
    if len(x) != len(y):
        raise InputError(
            f"{x_key} has {len(x):,} examples but {y_key} has {len(y):,}. "
            "Their first axes must have the same length."
        )
    targets = _float32(y_key, y).reshape(len(y), -1) if regression else _labels(y_key, y)
    return _inputs(x_key, x), targets


def _array(key: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"The examples in {key} differ in shape. Pad or crop them.") from error
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"{key} has shape {array.shape}, so it holds no examples.")
    if array.dtype.kind in "OT" and all(isinstance(value, str) for value in array.flat):
        array = np.array(array.tolist())  # how pandas hands over strings
    if array.dtype.kind not in NUMBERS + STRINGS:
        raise InputError(f"{key} has dtype {array.dtype}. Convert it to real numbers.")
    _check_finite(key, array, "NaN or infinite values")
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

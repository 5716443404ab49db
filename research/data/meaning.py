"""Settles what a user's arrays mean: classes or numbers, and images or sequences.

The arrays alone cannot always tell. A wrong guess would train on the wrong task without a word, so
where the guess matters and nothing settles it, the run is refused.
"""

import numpy as np

from research.config import RunConfig
from research.data.arrays import from_arrays
from research.data.dataset import Dataset
from research.errors import InputError


def settle(dataset: Dataset, config: RunConfig, needs_classes: bool | None) -> dict[str, bool]:
    """The `regression` and `images` to read the arrays with, where they were read otherwise.

    Args:
      dataset: The data, in its default reading.
      config: The run that is to use it.
      needs_classes: Whether the loss takes only classes. It is None for a loss of the user's own.
    """
    given, stated = dataset.given, config.data
    now = {"regression": dataset.classes is None, "images": np.ndim(dataset.x_train) == 4}
    wanted = {
        "regression": {"classes": False, "numbers": True}.get(stated.targets),
        "images": {"images": True, "sequences": False}.get(stated.inputs),
    }
    is_open = {key: bool(given) and given[key] is None for key in now}
    if any(wanted[key] not in (None, now[key]) and not is_open[key] for key in now):
        raise InputError(f"{dataset.name} says what it holds. Leave data.targets and data.inputs.")
    if wanted["regression"] is None and is_open["regression"]:
        wanted["regression"] = not needs_classes and _are_numbers(dataset, needs_classes is None)
    if wanted["images"] is None and is_open["images"] and given["x_train"].ndim == 3:
        _check_are_images(given["x_train"], config)
    if stated.inputs == "sequences" and stated.augment:
        raise InputError("data.augment needs images. Set it to false.")
    return {key: value for key, value in wanted.items() if value not in (None, now[key])}


def reread(dataset: Dataset, **meaning: bool) -> Dataset:
    """The same arrays, with the meaning that `settle` found."""
    return from_arrays(**{**dataset.given, **meaning}) if meaning else dataset


def _are_numbers(dataset: Dataset, own_loss: bool) -> bool:
    y = dataset.given["y_train"]
    if y.dtype.kind not in "iuf" or y.size > len(y) or (y != np.round(y)).any():
        return dataset.classes is None  # Only one reading is possible.
    values, counts = np.unique(y, return_counts=True)
    is_numbered = y.dtype.kind != "f" and np.array_equal(values, range(dataset.classes or 0))
    # Counts run from 0 too, but their largest values are rare. A user's loss gets either unchanged.
    if is_numbered and (own_loss or counts.min() >= max(2, counts.mean() / 4)):
        return False
    raise InputError(
        f"The targets of {dataset.name} are {len(values)} whole numbers from {values[0]:g} to "
        f"{values[-1]:g}, which may be classes or amounts. Set data.targets=classes or numbers."
    )


def _check_are_images(x: np.ndarray, config: RunConfig) -> None:
    is_bytes, model, data = x.dtype == np.uint8, config.model, config.data
    is_plain = not (is_bytes or model.name or data.augment or data.scaling == "standard")
    looks_like_pixels = is_bytes and x.max() > 127 and min(x.shape[1:]) >= 8
    # A built-in net either convolves, which says that they are images, or flattens them anyway.
    if not (looks_like_pixels or is_plain or (model.conv and not model.name)):
        raise InputError(
            f"Inputs of shape {x.shape} may be grey images or sequences, which are scaled and "
            "augmented differently. Set data.inputs=images or sequences."
        )

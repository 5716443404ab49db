"""Decodes a prepared set's records into arrays of images of one size."""

import io
import itertools
import statistics

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image, ImageOps

from research.data.dataset import check_size
from research.data.tfds.examples import image_and_label, labelled_examples
from research.errors import InputError

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}  # Pillow's, by the number of channels.
TEST_SPLITS = ("test", "validation", "valid", "val")
SIZE_SAMPLE = 1000  # The first images stand for all, since TFDS has shuffled them.


def decode(
    builder: tfds.core.DatasetBuilder, side: int | None
) -> tuple[dict[str, np.ndarray], str]:
    """The arguments of `from_arrays`, and a note of the choices made, for the report."""
    splits = builder.info.splits

    def has_labels(split: str) -> bool:
        return split in splits and any(labelled_examples(builder, split))

    if not has_labels("train"):
        raise InputError(
            f"It has no labelled train split; its splits are {', '.join(splits)}. "
            "Choose another set, or save the arrays that you want in an .npz file."
        )
    test = next(filter(has_labels, TEST_SPLITS), "")
    shape, resized = _shape(builder, side)
    count = sum(splits[name].num_examples for name in ("train", test) if name)
    check_size(
        count * shape[0] * shape[1] * shape[2],
        f"Its {count:,} images of {shape[0]} x {shape[1]}",
        "Choose a smaller config, or end the name with a smaller side, such as @32.",
    )

    note = f" Resized and centre-cropped to {shape[0]} x {shape[1]}." if resized else ""
    x, y = _decode_split(builder, "train", shape)
    arrays = {"x_train": x, "y_train": y}
    if test:
        x_test, y_test = _decode_split(builder, test, shape)
        known = np.isin(y_test, y)  # Few-shot sets test on classes that training never sees.
        if known.any():
            arrays |= {"x_test": x_test[known], "y_test": y_test[known]}
            total = splits[test].num_examples
            note += f" Tested on {known.sum():,} of the {total:,} examples of its {test} split."
    return arrays, note


def _shape(builder: tfds.core.DatasetBuilder, side: int | None) -> tuple[tuple[int, ...], bool]:
    """The height, width and channels of the result, and whether images are resized to get it."""
    channels = builder.info.features[image_and_label(builder.info)[0]].shape[-1] or 3
    sample = itertools.islice(labelled_examples(builder, "train"), SIZE_SAMPLE)
    sizes = [Image.open(io.BytesIO(encoded)).size[::-1] for encoded, _ in sample]
    if side is None and len(set(sizes)) == 1:
        return (*sizes[0], channels), False
    side = side or statistics.median_low(map(min, sizes))
    return (side, side, channels), set(sizes) != {(side, side)}


def _decode_split(
    builder: tfds.core.DatasetBuilder, split: str, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    height, width, channels = shape
    x, y = np.empty((builder.info.splits[split].num_examples, *shape), np.uint8), list[int]()
    for encoded, label in labelled_examples(builder, split):
        # Not TFDS's decoder: its pixels depend on whether OpenCV is installed.
        image = Image.open(io.BytesIO(encoded)).convert(MODES[channels])
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
        x[len(y)] = np.asarray(image).reshape(shape)
        y.append(label)
    return x[: len(y)], np.array(y)

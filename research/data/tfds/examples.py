"""A prepared set's encoded images and their labels, read without TensorFlow."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

from research.data import tfrecord
from research.errors import InputError


def image_and_label(info: tfds.core.DatasetInfo) -> tuple[str, str]:
    """The keys of the two features: the supervised pair if it fits, or else the evident one."""
    features = info.features if isinstance(info.features, tfds.features.FeaturesDict) else {}
    preferred = [*(info.supervised_keys or ()), "image", "label"]

    def find(kind: type) -> str | None:
        keys = [key for key, feature in features.items() if isinstance(feature, kind)]
        return next((key for key in preferred if key in keys), keys[0] if len(keys) == 1 else None)

    image, label = find(tfds.features.Image), find(tfds.features.ClassLabel)
    if image is None or label is None:
        raise InputError(
            f"It does not have one image and one class label for each example; its features are "
            f"{', '.join(features.keys()) or 'unnamed'}. Choose an image classification set, or "
            "save the arrays that you want in an .npz file."
        )
    if features[image].np_dtype != np.uint8:
        raise InputError("Its images have more than 8 bits a channel. Save them in an .npz file.")
    return image, label


def labelled_examples(builder: tfds.core.DatasetBuilder, split: str) -> Iterator[tuple[bytes, int]]:
    """Yields the encoded image and the label of each example that has a label."""
    image, label = keys = image_and_label(builder.info)
    wanted = tfds.features.FeaturesDict({key: builder.info.features[key] for key in keys})
    decoders = {key: tfds.decode.SkipDecoding() for key in keys}
    count, expected = 0, builder.info.splits[split].num_examples
    for record in _records(builder, split):
        count += 1
        example = wanted.deserialize_example_np(record, decoders=decoders)
        if example[label] >= 0:  # TFDS gives -1 for a label that is withheld.
            yield example[image], example[label]
    if count != expected:
        raise ValueError(f"{split} has {count:,} of its {expected:,} examples")


def _records(builder: tfds.core.DatasetBuilder, split: str) -> Iterator[bytes]:
    if builder.info.file_format in tfds.core.FileFormat.with_random_access():
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        yield from builder.as_data_source(split, deserialize_method=raw)
    else:
        for shard in builder.info.splits[split].filepaths:
            yield from tfrecord.read(Path(shard))

"""tensorflow-datasets sets, without TensorFlow or a network: each test writes its own tiny one."""

import io
import re
import socket
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorflow_datasets.core.utils import gcs_utils

from research.data import check_name, from_arrays, load
from research.data.download import NetworkError
from research.data.tfds import decode as tfds_decode
from research.data.tfds import prepare as tfds_prepare
from research.data.tfds import sets as tfds_sets
from research.errors import InputError

IMAGES = np.random.default_rng(0).integers(256, size=(8, 6, 5, 3), dtype=np.uint8)
LABELS = np.arange(8) % 3 + 1
CLEAN = from_arrays(IMAGES[:5], LABELS[:5], IMAGES[5:], LABELS[5:])
CITATION = r"""@article{key,
  booktitle = {Not this}, author = {M{\"u}ller, A. and Kim, B.},
  title = "Tiny {I}mages",
  year = {2020}
}"""


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def examples(images, labels):
    return [{"image": png(x), "label": int(y)} for x, y in zip(images, labels, strict=True)]


TRAIN, TEST = examples(IMAGES[:5], LABELS[:5]), examples(IMAGES[5:], LABELS[5:])
UNLABELLED = examples(IMAGES[:2], [-1, -1])


def write(root, splits=None, where="kmnist/3.0.1", form="array_record", features=None, keys=None):
    """Lays a set out as TFDS does, with two shards in each split."""
    name, *_, version = where.split("/")
    folder = root / where
    folder.mkdir(parents=True, exist_ok=True)
    features = tfds.features.FeaturesDict(
        features
        or {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=9)}
    )
    infos = []
    for split, rows in (splits or {"train": TRAIN, "test": TEST}).items():
        for index, shard in enumerate([rows[:1], rows[1:]]):
            path = str(folder / f"{name}-{split}.{form}-0000{index}-of-00002")
            writer = (
                RecordWriter(Path(path).open("wb"))  # noqa: SIM115
                if form == "tfrecord"
                else ArrayRecordWriter(path, "group_size:1")
            )
            for row in shard:
                writer.write(features.serialize_example(row))
            writer.close()
        infos.append(tfds.core.SplitInfo(split, [1, len(rows) - 1], num_bytes=0))
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version(version), str(folder), "tests")
    info = tfds.core.DatasetInfo(
        builder=identity, features=features, supervised_keys=keys, citation=CITATION
    )
    info.set_file_format(form)
    info.set_splits(tfds.core.SplitDict(infos))
    info.write_to_directory(folder)
    return folder


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    # TFDS has no public switch for its bucket. The pinned release never looks; others do.
    assert gcs_utils._is_gcs_disabled
    look_up = mock.Mock(side_effect=OSError("no network in tests"))
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TFDS_DATA_DIR", raising=False)
    monkeypatch.setattr(tfds_prepare, "find_spec", lambda name: None)
    yield
    look_up.assert_not_called()


@pytest.mark.parametrize("form", ["array_record", "tfrecord"])
def test_a_prepared_set_gives_the_same_data_as_its_arrays(tmp_path, form, capfd):
    write(tmp_path, form=form)
    data = load("kmnist", tmp_path, regression=True)
    assert (data.digest, data.classes, data.name) == (CLEAN.digest, 3, "kmnist")
    assert data.credit.startswith("Muller, A. and Kim, B., Tiny Images, 2020. From tensorflow-da")
    assert capfd.readouterr() == ("", "")


def test_configs_and_versions(tmp_path):
    write(tmp_path, where="emnist/byclass/3.10.0")
    for where in ("byclass/3.9.0", "letters/3.1.0"):
        write(tmp_path, {"train": TRAIN}, f"emnist/{where}")
    write(tmp_path, where="emnist/letters/4.0.0").rename(tmp_path / "emnist/letters/incomplete.4")
    for name in ("emnist", "emnist/byclass", "emnist:3.*.*"):
        assert load(name, tmp_path).digest == CLEAN.digest
    for name in ("emnist/letters", "emnist/byclass:3.9.0"):
        assert load(name, tmp_path).x_test is None


def test_a_set_of_ones_own_is_found_in_tfds_folders(tmp_path, monkeypatch):
    write(tmp_path / "home/tensorflow_datasets", where="mine/1.0.0")
    assert load("mine:1.0.0", tmp_path).digest == CLEAN.digest
    write(tmp_path / "other", {"train": TRAIN}, "mine/1.0.0")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "other"))
    assert load("mine:1.0.0", tmp_path).x_test is None


def test_the_supervised_keys_choose_among_features(tmp_path):
    label = tfds.features.ClassLabel(num_classes=9)
    features = {"photo": tfds.features.Image(), "label": label, "fine": label}
    rows = [{"photo": row["image"], "label": 0, "fine": row["label"]} for row in TRAIN]
    write(tmp_path, {"train": rows}, features=features, keys=("photo", "fine"))
    assert load("kmnist", tmp_path).digest == from_arrays(IMAGES[:5], LABELS[:5]).digest


@pytest.mark.parametrize(
    ("splits", "note"),
    [
        ({"train": TRAIN, "test": UNLABELLED, "validation": TEST}, "3 of the 3 .* validation"),
        ({"train": TRAIN, "test": TEST, "validation": TRAIN}, "3 of the 3 .* test"),
        ({"train": UNLABELLED + TRAIN, "test": TEST + UNLABELLED}, "3 of the 5"),
        ({"train": TRAIN, "test": TEST + examples(IMAGES[:1], [7])}, "3 of the 4"),
    ],
)
def test_only_examples_with_known_labels_are_used(tmp_path, splits, note):
    write(tmp_path, splits)
    data = load("kmnist", tmp_path)
    assert data.digest == CLEAN.digest
    assert re.search(note, data.credit)


def test_images_of_differing_sizes_are_cropped_about_the_centre(tmp_path):
    wide = np.pad(np.full((4, 4), 200, np.uint8), ((0, 0), (3, 3)))
    images = [wide, wide.T, np.full((16, 16, 3), 200, np.uint8)]
    write(tmp_path, {"train": examples(images, [0, 1, 0])})
    data = load("kmnist", tmp_path)
    np.testing.assert_array_equal(data.x_train, np.full((3, 4, 4, 3), 200, np.uint8), strict=True)
    assert "centre-cropped to 4 x 4" in data.credit
    assert load("kmnist@2", tmp_path).x_train.shape == (3, 2, 2, 3)


def test_the_size_limit_is_checked_before_decoding(tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.setattr(tfds_decode, "_decode_split", lambda *args: pytest.fail("decoded"))
    with pytest.raises(InputError, match=r"8 images of 20000 x 20000 take 8\.9 GiB.*@32"):
        load("kmnist@20000", tmp_path)


def test_a_set_is_decoded_once_until_it_changes(tmp_path, monkeypatch):
    decode = mock.Mock(wraps=tfds_sets.decode)
    monkeypatch.setattr(tfds_sets, "decode", decode)
    write(tmp_path)
    first, second = load("kmnist", tmp_path), load("kmnist", tmp_path)
    assert (second.digest, second.credit, decode.call_count) == (first.digest, first.credit, 1)

    (kept,) = (tmp_path / "decoded").iterdir()
    kept.write_bytes(kept.read_bytes()[:300])
    assert load("kmnist", tmp_path).digest == first.digest

    write(tmp_path, {"train": TEST, "test": TRAIN})
    assert len(load("kmnist", tmp_path).x_train) == 3


def test_a_folder_that_cannot_keep_the_arrays_still_loads(tmp_path):
    write(tmp_path)
    (tmp_path / "decoded").touch()  # unlike a permission, this stops root too
    assert load("kmnist", tmp_path).digest == CLEAN.digest


@pytest.mark.parametrize("form", ["array_record", "tfrecord"])
@pytest.mark.parametrize("keep", [0, 100, None])
def test_a_damaged_shard_is_refused(tmp_path, form, keep):
    shard = write(tmp_path, form=form) / f"kmnist-train.{form}-00001-of-00002"
    if keep is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"Cannot read .*3\.0\.1"):
        load("kmnist", tmp_path)


def test_a_set_with_nothing_to_train_on(tmp_path):
    write(tmp_path, {"test": TEST})
    with pytest.raises(InputError, match="no labelled train split; its splits are test"):
        load("kmnist", tmp_path)
    write(tmp_path, {"train": [{"text": "a"}] * 2}, "mine/1.0.0", features={"text": np.str_})
    with pytest.raises(InputError, match=r"one image and one class label.* features are text"):
        load("mine:1.0.0", tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("svhn_cropped", r'needs TensorFlow\. Run `pip install "\.\[tfds\]"`'),
        ("imagenette/160px", "needs TensorFlow"),
        ("emnist/leters", "Did you mean 'letters'"),
        ("kmnist/letters", "has no configs"),
        ("mine:1.0.0", "no such set"),
        ("resisc45", "by hand into .*manual. TFDS says: .*OneDrive"),
        ("places365_small", "downloads alone take .* limit is 4 GiB"),
    ],
)
def test_what_cannot_be_prepared_is_refused_before_any_download(tmp_path, name, message, capfd):
    with pytest.raises(InputError, match=f"^{name}: .*{message}"):
        load(name, tmp_path)
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "message"),
    [("kmnist:9.0.0", r"only: 3\.0\.1"), ("binarized_mnist", "one image and one class label")],
)
def test_a_builder_is_checked_before_it_downloads(tmp_path, monkeypatch, name, message):
    monkeypatch.setattr(tfds_prepare, "find_spec", lambda name: True)
    monkeypatch.setattr(tfds_prepare, "_prepare", lambda *args: pytest.fail("tried to download"))
    with pytest.raises(InputError, match=message):
        load(name, tmp_path)


def test_a_server_that_is_down_is_reported_before_tfds_retries(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds_prepare, "find_spec", lambda name: True)
    monkeypatch.setattr(tfds_prepare, "connect", mock.Mock(side_effect=NetworkError("it is down")))
    with pytest.raises(InputError, match=r"it is down \(http.*downloads/manual"):
        load("kmnist", tmp_path)


def test_a_builder_that_would_read_a_bucket_is_never_made(tmp_path, monkeypatch):
    builder_class = mock.Mock(BUILDER_CONFIGS=[], __module__="tensorflow_datasets.robotics.rtx")
    monkeypatch.setattr(tfds, "builder_cls", lambda name: builder_class)
    with pytest.raises(InputError, match="robotics"):
        load("kmnist", tmp_path)
    builder_class.assert_not_called()


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("cifar-10", "cifar10"),
        ("mnsit", "mnist"),
        ("cifar-100", "cifar100"),
        ("svhn", "svhn_cropped"),
        ("imagenete/160px", "imagenette"),
        ("kmnist:3", "kmnist"),
    ],
)
def test_a_typo_gets_the_nearest_name(typo, meant):
    with pytest.raises(InputError, match=f"Did you mean '{meant}'"):
        check_name(typo)


@pytest.mark.parametrize("name", ["huggingface:mnist", "kmnist/..", "kmnist/a=b", "kmnist@0"])
def test_other_forms_of_name_are_refused(name):
    with pytest.raises(InputError, match="Unknown data set"):
        check_name(name)

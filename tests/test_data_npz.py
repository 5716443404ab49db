"""The user's own arrays and .npz files."""

import zipfile
from contextlib import suppress

import ml_dtypes
import numpy as np
import pandas as pd
import pytest

from research.data import from_arrays, load
from research.errors import InputError

GREY = np.random.default_rng(0).integers(256, size=(24, 6, 5, 1), dtype=np.uint8)
COLOUR = np.random.default_rng(1).integers(256, size=(24, 6, 5, 3), dtype=np.uint8)
LABELS = np.arange(24, dtype=np.int32) % 12


@pytest.fixture
def load_with(tmp_path):
    """Loads a clean file in which some arrays are replaced or, given None, left out."""

    def save_and_load(regression=False, **changes):
        arrays = {"x_train": GREY, "y_train": LABELS, "x_test": GREY[:5], "y_test": LABELS[:5]}
        kept = {key: value for key, value in (arrays | changes).items() if value is not None}
        np.savez(tmp_path / "mine.npz", **kept)
        return load(str(tmp_path / "mine.npz"), regression=regression)

    return save_and_load


def test_a_clean_file_is_unchanged(load_with):
    data = load_with()
    np.testing.assert_array_equal(data.x_train, GREY, strict=True)
    np.testing.assert_array_equal(data.y_train, LABELS, strict=True)
    np.testing.assert_array_equal(data.y_test, LABELS[:5], strict=True)
    assert (data.name, data.classes) == ("mine", 12)
    assert load_with(x_test=None, y_test=None).x_test is None


LABEL_FORMS = {
    "from one": LABELS + 1,
    "negative, with gaps": 2 * LABELS - 7,
    "whole floats": LABELS.astype(float),
    "column": LABELS[:, None],
    "one-hot": np.eye(12)[LABELS],
    "boolean one-hot": np.eye(12, dtype=bool)[LABELS],
    "strings": np.array(list("abcdefghijkl"))[LABELS],
    "bytes": np.array(list("abcdefghijkl"), dtype="S")[LABELS],
    "numerals": LABELS.astype(str),
    "big-endian": LABELS.astype(">i8"),
}


@pytest.mark.parametrize("y", LABEL_FORMS.values(), ids=LABEL_FORMS)
def test_every_label_form_gives_the_clean_data(load_with, y):
    assert load_with(y_train=y, y_test=y[:5]).digest == load_with().digest


@pytest.mark.parametrize(
    ("x", "clean"),
    [
        (GREY[..., 0], GREY),
        (np.moveaxis(GREY, -1, 1), GREY),
        (np.moveaxis(COLOUR, -1, 1), COLOUR),
        (np.asfortranarray(COLOUR), COLOUR),
        (GREY[..., 0] / 255, (GREY / 255).astype(np.float32)),
        (GREY.reshape(24, -1), GREY.reshape(24, -1).astype(np.float32)),
    ],
)
def test_every_input_form_gives_the_clean_data(load_with, x, clean):
    np.testing.assert_array_equal(load_with(x_train=x, x_test=x[:5]).x_train, clean, strict=True)


def test_keys_may_be_capitalised_and_others_are_never_read(load_with):
    data = load_with(x_test=None, X_test=GREY[:5], notes=np.array([{}]))
    assert data.digest == load_with().digest


def test_regression_targets_are_kept_as_columns(load_with):
    data = load_with(regression=True, y_train=LABELS / 2 + 1)
    assert data.classes is None
    np.testing.assert_array_equal(data.y_train, np.float32(LABELS[:, None] / 2 + 1), strict=True)


def test_arrays_from_python():
    labels = np.array(["dog", "cat", "dog"], dtype=object)
    assert from_arrays([1, 2, 3], labels).y_train.tolist() == [1, 0, 1]
    with pytest.raises(InputError, match="differ in shape"):
        from_arrays([[1], [2, 3]], [0, 1])
    with pytest.raises(InputError, match="y_train has missing values"):
        from_arrays([1, 2, 3], pd.Series(["dog", None, "cat"]))
    with pytest.raises(InputError, match="x_train is a generator"):
        from_arrays((image for image in GREY), LABELS)
    with pytest.raises(InputError, match=r"6\.0 GiB, and the limit is 4 GiB"):
        from_arrays(np.broadcast_to(np.float32(0), (24, 2**26)), LABELS)


@pytest.mark.parametrize(
    ("x", "clean"),
    [
        (pd.Series(list(GREY)), GREY),
        (pd.DataFrame({"a": LABELS / 2, "b": LABELS > 3}), np.c_[LABELS / 2, LABELS > 3]),
        (GREY.astype(ml_dtypes.bfloat16), GREY.astype(float)),
    ],
)
def test_pandas_and_jax_forms_give_the_clean_data(x, clean):
    assert from_arrays(x, LABELS.astype(object)).digest == from_arrays(clean, LABELS).digest


def test_paths_as_people_write_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "my data.NPZ"
    with path.open("wb") as file:
        np.savez(file, x_train=GREY, y_train=LABELS)
    assert load("~/my data.NPZ").digest == load(path).digest == from_arrays(GREY, LABELS).digest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_train": np.where(LABELS == 3, np.nan, 0)}, "x_train has NaN.* 2 of .* index 3"),
        ({"y_test": np.full(5, np.inf)}, "y_test has NaN or infinite"),
        ({"x_train": GREY * 1e300}, "too large for float32"),
        ({"y_train": LABELS[:-1]}, "x_train has 24 examples but y_train has 23"),
        ({"y_train": None, "labels": LABELS}, "no y_train; it holds .*labels"),
        ({"y_test": None}, "y_test is missing"),
        ({"y_train": LABELS.astype(object)}, "y_train holds pickled"),
        ({"x_train": GREY[:0]}, "no examples"),
        ({"y_train": 3}, "no examples"),
        ({"x_train": GREY * 1j}, "complex128"),
        ({"x_train": LABELS.astype(str)}, "x_train holds strings"),
        ({"y_train": LABELS / 2}, "holds 0.5.*regression"),
        ({"y_train": np.ones((24, 3))}, "not one-hot"),
        ({"y_train": np.zeros(24)}, "two classes"),
        ({"y_test": LABELS[:5] + 8}, "label 12, which y_train never has"),
        ({"y_test": np.array(list("abcde"))}, "label 'a'"),
        ({"x_test": COLOUR[:5]}, r"\(6, 5, 3\) in x_test"),
        ({"x_test": GREY[:5] / 255}, "uint8 .* in x_train but float32"),
        ({"regression": True, "y_test": np.ones((5, 2))}, r"\(2,\) in y_test"),
    ],
)
def test_bad_arrays_get_a_message_that_names_the_cause(load_with, changes, message):
    with pytest.raises(InputError, match=f"mine.npz: .*{message}"):
        load_with(**changes)


def test_the_size_limit_is_checked_from_the_headers(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (2**30,)}
    with zipfile.ZipFile(tmp_path / "big.npz", "w") as archive:
        for key in ("x_train", "y_train"):
            with archive.open(f"{key}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match=r"8\.0 GiB, and the limit is 4 GiB"):
        load(str(tmp_path / "big.npz"))


def test_a_missing_or_truncated_file(tmp_path):
    path = tmp_path / "mine.npz"
    with pytest.raises(InputError, match="No such file"):
        load(str(path))
    np.savez(path, x_train=GREY, y_train=LABELS)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="truncated"):
        load(str(path))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_any_flipped_byte_is_refused_or_harmless(tmp_path, save):
    path = tmp_path / "mine.npz"
    save(path, x_train=GREY[:2], y_train=LABELS[:2], x_test=GREY[:1], y_test=LABELS[:1])
    content, digest = path.read_bytes(), load(str(path)).digest
    for index in range(len(content)):
        damaged = bytearray(content)
        damaged[index] ^= 0xFF
        path.write_bytes(damaged)
        with suppress(InputError):
            assert load(str(path)).digest == digest

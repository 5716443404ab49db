"""Names, and the sets that need no download."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from research.data import DATASETS, check_name, default_data_dir, from_arrays, load
from research.errors import InputError


def test_xor():
    data = load("xor")
    assert (data.x_train.shape, data.x_train.dtype) == ((4, 2), np.float32)
    np.testing.assert_array_equal(data.y_train, data.x_train[:, 0] != data.x_train[:, 1])
    assert (data.classes, data.y_train.dtype) == (2, np.int32)
    assert data.x_test is None and data.y_test is None


def test_linear_targets_come_from_a_uniform_matrix():
    data = load("linear")
    assert data.x_train.shape == data.y_train.shape == (1000, 10)
    assert (data.classes, data.y_train.dtype) == (None, np.float32)
    assert data.x_train.std() == pytest.approx(1, abs=0.05)
    a, residuals, *_ = np.linalg.lstsq(data.x_train, data.y_train)
    assert residuals.max() < 1e-6
    assert 0 < a.min() < 0.1 and 0.9 < a.max() < 1


def test_mnist_5k_is_shuffled_before_it_is_split():
    data = load("mnist_5k")
    assert (data.x_train.shape, data.x_train.dtype) == ((4000, 28, 28, 1), np.uint8)
    assert data.x_test.shape == (1000, 28, 28, 1)
    assert np.bincount(data.y_test, minlength=10).min() > 70


@pytest.mark.parametrize(
    ("name", "digest"), [("xor", "56386dad"), ("linear", "592bc1ed"), ("mnist_5k", "f9a1eb6f")]
)
def test_digests_stay_fixed_because_stored_runs_depend_on_them(name, digest):
    assert load(name).digest.startswith(digest)


def test_the_digest_follows_the_content_alone():
    data = load("xor")
    assert (
        replace(data, name="other", x_train=np.asfortranarray(data.x_train)).digest == data.digest
    )
    assert replace(data, y_train=1 - data.y_train).digest != data.digest
    assert replace(data, x_test=data.x_train, y_test=data.y_train).digest != data.digest


def test_a_named_set_ignores_the_regression_flag():
    assert load("xor", regression=True).classes == 2


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'cifar10'"):
        check_name("CIFAR-10")
    check_name("not/there/yet.npz")


def test_a_user_can_register_a_loader(monkeypatch, tmp_path):
    monkeypatch.setitem(DATASETS, "mine", lambda d: from_arrays([1, 2], ["a", "b"], name=d.name))
    assert load("mine", tmp_path).name == tmp_path.name
    monkeypatch.setitem(DATASETS, "mine", lambda d: ([1, 2], [0, 1]))
    with pytest.raises(InputError, match="returned a tuple"):
        load("mine")


def test_the_default_directory_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert default_data_dir() == tmp_path / "dynamics-lab/data"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert default_data_dir() == Path.home() / ".cache/dynamics-lab/data"


def test_loading_imports_nothing_slow():
    script = "import sys, research.data; research.data.load('mnist_5k'); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    assert not {"jax", "mlxtend", "requests", "tensorflow_datasets"} & set(output.decode().split())

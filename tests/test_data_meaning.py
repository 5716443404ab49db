"""Classes or numbers, and images or sequences: stated or evident, and the same by every route."""

import jax
import numpy as np
import pytest

import research
from research import data
from research.losses import LOSSES
from research.models.own import MODELS
from research.training.plan import Planner

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
LABELS = np.arange(60) % 3
BASE = research.RunConfig().set(batch_size=None)


@pytest.fixture(params=["file", "from_arrays"])
def task(request, tmp_path):
    def plan(x, y, **fields):
        np.savez(tmp_path / "mine.npz", x_train=x, y_train=y)
        data.DATASETS["mine"] = lambda _: data.from_arrays(x, y, name="mine")
        name = tmp_path / "mine.npz" if request.param == "file" else "mine"
        return Planner().plan([BASE.set({"data.name": name}).set(fields)])[0].task

    return plan


def first_batch(task):
    return task.batch(task.source.train, None, 0, 0)


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (LABELS, 3),
        (LABELS > 0, 2),
        (np.array(["a", "b", "c"])[LABELS], 3),
        (np.eye(3)[LABELS], 3),
        (X[:, 0], None),
        (np.round(10 * X), None),
    ],
)
def test_evident_targets_need_no_field(task, y, classes):
    assert task(X, y, loss="squared_error").source.dataset.classes == classes


@pytest.mark.parametrize(
    "y",
    [
        np.round(10 * X[:, 0] + 50),
        LABELS + 1,
        LABELS - 1,
        1.0 * LABELS,
        np.repeat(range(5), [22, 22, 11, 4, 1]),
        np.arange(60),
    ],
    ids=["rounded", "ratings", "signed", "floats", "counts", "ranks"],
)
def test_whole_numbers_must_be_stated_to_be_classes_or_amounts(task, y):
    with pytest.raises(research.InputError, match=r"data\.targets=classes or numbers"):
        task(X, y, loss="squared_error")
    amounts = task(X, y, loss="squared_error", targets="numbers")
    np.testing.assert_array_equal(first_batch(amounts)[1], y[:, None])
    for fields in ({"loss": "squared_error", "targets": "classes"}, {"loss": "cross_entropy"}):
        assert task(X, y, **fields).source.dataset.classes == len(set(y))


def test_a_users_loss_never_gets_renumbered_targets_unasked(task):
    LOSSES["mine"] = lambda model, batch: (model(batch[0])[:, 0] - batch[1]).var()
    np.testing.assert_array_equal(first_batch(task(X, np.arange(60), loss="mine"))[1], range(60))
    with pytest.raises(research.InputError, match=r"data\.targets"):
        task(X, LABELS + 5, loss="mine")


def test_fractions_are_no_classes_and_a_named_set_knows_its_own(task):
    with pytest.raises(research.InputError, match="class labels are whole numbers"):
        task(X, X[:, 0])
    with pytest.raises(research.InputError, match=r"Leave data\.targets"):
        Planner().plan([BASE.set({"data.name": "xor"}, targets="numbers", loss="squared_error")])


FEATURES = RNG.normal(size=(60, 6, 3)) * [1, 1000, 0.001]
TOKENS = RNG.integers(20, size=(60, 12, 12), dtype=np.uint8)


@pytest.mark.parametrize(
    ("x", "fields"),
    [
        (FEATURES, {"scaling": "standard"}),
        (FEATURES, {"augment": True}),
        (FEATURES, {"model.name": "mine"}),
        (TOKENS, {}),
    ],
)
def test_three_axes_must_be_stated_where_it_matters(task, x, fields):
    MODELS["mine"] = None
    with pytest.raises(research.InputError, match=r"data\.inputs=images or sequences"):
        task(x, LABELS, **fields)


def test_sequences_are_kept_and_standardized_by_feature(task):
    np.testing.assert_array_equal(first_batch(task(TOKENS, LABELS, inputs="sequences"))[0], TOKENS)
    x, _ = first_batch(task(FEATURES, LABELS, inputs="sequences", scaling="standard"))
    np.testing.assert_allclose(
        x, (FEATURES - FEATURES.mean((0, 1))) / FEATURES.std((0, 1)), atol=1e-5
    )
    with pytest.raises(research.InputError, match="needs images"):
        task(FEATURES[..., None], LABELS, inputs="sequences", augment=True)


@pytest.mark.parametrize(
    ("x", "fields"), [(13 * TOKENS, {}), (TOKENS, {"conv": (4,)}), (TOKENS, {"inputs": "images"})]
)
def test_evident_images_are_scaled_and_get_a_channel(task, x, fields):
    np.testing.assert_allclose(first_batch(task(x, LABELS, **fields))[0], x[..., None] / 255, 1e-6)


@pytest.mark.parametrize(
    ("name", "flip", "is_mirrored"),
    [
        ("mnist", None, False),
        ("svhn_cropped", None, False),
        ("cifar10", None, True),
        ("mnist", True, True),
        ("cifar10", False, False),
    ],
)
def test_only_sets_whose_classes_survive_a_mirror_are_flipped(name, flip, is_mirrored):
    images = np.zeros((60, 20, 20, 1), np.float32)
    images[:, :, 4] = 1
    data.DATASETS["mine"] = lambda _: data.from_arrays(images, LABELS, name=name)
    (run,) = Planner().plan([BASE.set({"data.name": "mine"}, augment=True, flip=flip)])
    assert jax.device_get(first_batch(run.task)[0])[:, :, 10:].any() == is_mirrored

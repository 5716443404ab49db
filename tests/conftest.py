import contextlib
import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from research.analysis import theorem  # noqa: F401 (Its probe is registered once, for all tests.)

from research.config import RunConfig
from research.data import DATASETS
from research.registry import REGISTRIES, registry

# Nearly all the tests' time is compilation. This skips LLVM's optimizer, and none of XLA's passes.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps compiled programs and data out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_parts_are_forgotten():
    with contextlib.ExitStack() as restoring:
        for parts in (DATASETS, *map(registry, REGISTRIES)):
            restoring.enter_context(mock.patch.dict(parts))
        yield


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """An .npz of 6 x 5 colour images, whose mean brightness gives away one of three classes."""
    rng = np.random.default_rng(0)
    y = np.arange(90) % 3
    x = (rng.integers(0, 150, (90, 6, 5, 3)) + 50 * y[:, None, None, None]).astype(np.uint8)
    path = tmp_path_factory.mktemp("data") / "pictures.npz"
    np.savez(path, x_train=x[:60], y_train=y[:60], x_test=x[60:], y_test=y[60:])
    return path


@pytest.fixture(scope="session")
def small(pictures):
    """A run that takes a moment, and is too large to share a folder with other seeds."""
    return RunConfig().set(
        {"data.name": pictures}, hidden=(24,), batch_size=16, steps=20, checkpoint_every=0
    )

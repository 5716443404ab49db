"""A batch is a function of the seed and the step, so arms pair up and runs resume exactly."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from research.config import DataConfig, is_mirrored
from research.data.dataset import Dataset
from research.errors import InputError, check_call, customary
from research.tracing.program import digest, portable, trace

CROP_PADDING = 4


class Split(NamedTuple):
    """The training or the test examples as they were read."""

    x: PyTree  # The inputs, or whole examples where there is no `y`.
    y: Any  # The targets.
    mean: Any  # Of each channel over the training set, where `data.scaling` needs it.
    std: Any  # Likewise.

    @property
    def size(self) -> int:
        """The number of examples, which is 0 for data that is drawn at each step."""
        return max(map(len, jax.tree.leaves(self.x)), default=0)


class Source:
    """A data set as the runs of one `DataConfig` use it."""

    def __init__(self, dataset: Dataset, config: DataConfig) -> None:
        self.dataset, self.config = dataset, config
        x, y = jax.tree.map(lambda a: a[: config.examples], (dataset.x_train, dataset.y_train))
        moments = channel_statistics(x) if config.scaling == "standard" and y is not None else ()
        self.train = Split(x, y, *moments or (0.0, 1.0))
        tested = self.train._replace(x=dataset.x_test, y=dataset.y_test)
        self.test = tested if tested.size else None
        self.on = functools.cache(functools.partial(jax.device_put, (self.train, self.test)))
        """Both splits on a device, to which they are copied once."""

    def check(self, batch_size: int) -> None:
        """Refuses a config or a batch size that does not fit the data."""
        config, examples = self.config, self.train.size
        for path, asked in ("data.examples", config.examples), ("train.batch_size", batch_size):
            if examples and (asked or 0) > examples:
                raise InputError(
                    f"{path} is {asked}, but there are only {examples} training examples. "
                    "Lower it, or set it to none for all of them."
                )
        if self.train.y is None and (config.augment or config.scaling != "unit"):
            raise InputError("It reaches the loss as it is. Leave data.scaling and data.augment.")
        if config.augment and self.train.x.ndim != 4:
            raise InputError("data.augment needs images. Set it to false.")
        if self.dataset.draw:
            first, again = (
                trace(lambda key, step: self.draw(key, batch_size or 1, step), jax.random.key(0), 0)
                for _ in range(2)
            )
            traced = first.code.jaxpr
            read = [atom for equation in traced.eqns for atom in equation.invars]
            uses_key = any(atom is v for atom in read for v in traced.invars)
            # What NumPy draws would be drawn once, for all steps, and makes two traces differ.
            if not batch_size or not uses_key or portable(digest(first)) != portable(digest(again)):
                raise InputError(
                    "It needs a train.batch_size, and must draw only with jax.random, from the "
                    "key that it is given. For fixed examples, use from_examples."
                )

    def batch(self, split: Split, rows: Any, key: Array | None = None) -> PyTree:
        """These rows, or all for None. Given a key, it is augmented if the config asks for that."""
        x, y = jax.tree.map(lambda a: a if rows is None else a[rows], (split.x, split.y))
        if y is None:
            return x
        x = scale_inputs(x, split, self.config.scaling)
        if not self.config.augment or key is None:
            return x, y
        flip = self.config.flip
        return augment(x, key, is_mirrored(self.dataset.name) if flip is None else flip), y

    def draw(self, key: Array, size: int, step: Any) -> PyTree:
        """A batch from the data set's own function."""
        draw: Any = self.dataset.draw
        extra = customary(draw, step=step)
        check_call(draw, "It is called as draw(key, size).", key, size, **extra)
        return draw(key, size, **extra)


def batch_indices(seed: int, steps: range, examples: int, batch_size: int) -> np.ndarray:
    """(step, example) indices. Each epoch is a fresh shuffle, less what does not fill a batch."""
    places = (divmod(step, examples // batch_size) for step in steps)
    return np.stack(
        [_shuffle(seed, epoch, examples)[i * batch_size :][:batch_size] for epoch, i in places]
    )


@functools.lru_cache(maxsize=8)
def _shuffle(seed: int, epoch: int, examples: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(examples).astype(np.int32)


def channel_statistics(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation along the last axis, in the units of `scale_inputs`."""
    blocks = np.array_split(x.reshape(-1, x.shape[-1]), 1 + x.size // 2**22)
    count = x.size // x.shape[-1]
    mean = sum(np.einsum("ij->j", block, dtype=np.float64) for block in blocks) / count
    deviations = (block - mean for block in blocks)
    std = np.sqrt(sum(np.einsum("ij,ij->j", d, d) for d in deviations) / count)
    unit = 255 if x.dtype == np.uint8 else 1
    return (mean / unit).astype(np.float32), np.where(std > 0, std / unit, 1).astype(np.float32)


def scale_inputs(x: Array, split: Split, scaling: str) -> Array:
    """Maps bytes to [0, 1], and then standardizes as `data.scaling` says."""
    x = x.astype(float) / (255 if x.dtype == jnp.uint8 else 1)
    if scaling == "contrast":
        axes = tuple(range(1, x.ndim))
        return (x - x.mean(axes, keepdims=True)) / jnp.maximum(x.std(axes, keepdims=True), 1e-8)
    return (x - split.mean) / split.std if scaling == "standard" else x


def augment(images: Array, key: Array, flip: bool) -> Array:
    """Shifts each image by up to `CROP_PADDING` pixels each way. With `flip`, half are mirrored."""
    flip_key, shift_key = jax.random.split(key)
    flips = flip & jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1))
    corners = jax.random.randint(shift_key, (len(images), 2), 0, 2 * CROP_PADDING + 1)
    margin = (CROP_PADDING, CROP_PADDING)
    padded = jnp.pad(jnp.where(flips, images[:, :, ::-1], images), ((0, 0), margin, margin, (0, 0)))

    def crop(image: Array, corner: Array) -> Array:
        start = (*corner, jnp.zeros_like(corner[0]))
        return jax.lax.dynamic_slice(image, start, images.shape[1:])

    return jax.vmap(crop)(padded, corners)

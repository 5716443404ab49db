"""A batch is a function of the seed and the step, so arms pair up and runs resume exactly."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

CROP_PADDING = 4


class Split(NamedTuple):
    """Examples as they were read, with the training set's channel statistics."""

    x: Array
    y: Array
    mean: Array
    std: Array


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
    x = x.astype(float) / (255 if x.dtype == jnp.uint8 else 1)
    if scaling == "contrast":
        axes = tuple(range(1, x.ndim))
        return (x - x.mean(axes, keepdims=True)) / jnp.maximum(x.std(axes, keepdims=True), 1e-8)
    return (x - split.mean) / split.std if scaling == "standard" else x


def augment(images: Array, key: Array) -> Array:
    """Flips each image at random, and shifts it by up to `CROP_PADDING` pixels each way."""
    flip_key, shift_key = jax.random.split(key)
    flips = jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1))
    corners = jax.random.randint(shift_key, (len(images), 2), 0, 2 * CROP_PADDING + 1)
    margin = (CROP_PADDING, CROP_PADDING)
    padded = jnp.pad(jnp.where(flips, images[:, :, ::-1], images), ((0, 0), margin, margin, (0, 0)))

    def crop(image: Array, corner: Array) -> Array:
        start = (*corner, jnp.zeros_like(corner[0]))
        return jax.lax.dynamic_slice(image, start, images.shape[1:])

    return jax.vmap(crop)(padded, corners)

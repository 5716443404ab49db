"""Winograd's 3 x 3 convolution, which takes a quarter of the multiplications.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial.polynomial import polyfromroots, polyval, polyvander

from research.cpu.convolution_algorithms import materialize


class Scheme(NamedTuple):
    """A 3-tap filter g over one padded tile d, as `output.T @ ((kernel @ g) * (data @ d))`."""

    data: Any
    kernel: Any
    output: Any


def _scheme(side: int) -> Scheme:
    # A side of 1 or 2 is one tile between zeros, which takes only 1 or 3 products.
    if side == 1:
        return Scheme([[0, 1, 0]], [[0, 1, 0]], [[1]])
    if side == 2:
        data = [[0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0]]
        return Scheme(data, [[0, 1, 0], [0, -1, 1], [1, -1, 0]], [[1, 1], [1, 0], [0, 1]])
    # Tiles of four take 6 products for 12, by interpolation at these points and at infinity.
    points = np.array([0, 1, -1, 2, -2])
    lagrange = np.array([[*polyfromroots(points[points != point]), 0] for point in points])
    kernel = polyvander(points, 2) / polyval(points, lagrange.T, tensor=False)[:, None]
    output = [*polyvander(points, 3), [0, 0, 0, 1]]
    return Scheme([*lagrange, polyfromroots(points)], [*kernel, [0, 0, 1]], output)


def winograd(x: Array, kernel: Array) -> Array:
    """Convolves maps of (height, width, example, channel), with stride 1 and SAME padding.

    Each side is padded, cut into tiles and transformed by one banded matrix. Multiplying by its
    zeros is no slower than gathering the tiles at the sizes of CIFAR-10, and needs no scatter in
    the backward pass.
    """
    height, width, batch, channels = x.shape
    rows, columns = _along(height), _along(width, tiles_last=True)
    spectrum = _transform(rows.data, columns.data, materialize(x))
    # The tiles of one row are adjacent, so they share a kernel like further examples.
    kernels = jnp.array(np.kron(rows.kernel, columns.kernel), kernel.dtype) @ kernel.reshape(9, -1)
    products = spectrum.reshape(len(kernels), -1, channels) @ kernels.reshape(-1, *kernel.shape[2:])
    y = _transform(rows.output.T, columns.output.T, products.reshape(*spectrum.shape[:2], -1))
    return materialize(y.reshape(height, width, batch, -1))


def _along(side: int, tiles_last: bool = False) -> Scheme:
    """The scheme for a whole side. With `tiles_last`, the kernel's rows are not repeated."""
    data, kernel, output = map(np.array, _scheme(side))
    size = output.shape[1]
    starts = range(0, side, size)

    def banded(matrix: np.ndarray, padding: int) -> np.ndarray:
        tiles = [matrix @ np.eye(matrix.shape[1], side, start - padding) for start in starts]
        return np.stack(tiles, axis=int(tiles_last)).reshape(-1, side)

    repeats = 1 if tiles_last else len(starts)
    return Scheme(banded(data, 1), np.tile(kernel, (repeats, 1)), banded(output, 0))


def _transform(rows: np.ndarray, columns: np.ndarray, x: Array) -> Array:
    """Multiplies the first two axes of `x` by a matrix each, and flattens the others."""
    left, right = jnp.array(rows, x.dtype), jnp.array(columns, x.dtype)
    x = (left @ x.reshape(len(x), -1)).reshape(len(left), x.shape[1], -1)
    # Unless `right` has the batch axis too, XLA transposes `x` to make this one product.
    return jnp.broadcast_to(right, (len(x), *right.shape)) @ x

"""Convolution and pooling of feature maps laid out as (height, width, batch, channel).

On CPU, XLA's convolution is slow on small maps, and its gradient is up to a hundred times slower
inside a loop. Matrix products have neither fault, and in this layout they need no transposes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

Matrix = list[list[float]]

# With fewer input channels, Winograd's transforms cost more than the products that they save.
MIN_WINOGRAD_CHANNELS = 8


def convolve(x: Array, kernel: Array) -> Array:
    """A 3x3 convolution with stride 1 and SAME padding; `kernel` is (3, 3, in, out)."""
    if jax.default_backend() != "cpu":
        return native(x, kernel)
    return im2col(x, kernel) if x.shape[-1] < MIN_WINOGRAD_CHANNELS else winograd(x, kernel)


def native(x: Array, kernel: Array) -> Array:
    """XLA's own convolution."""
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("HWNC", "HWIO", "HWNC")
    )


def im2col(x: Array, kernel: Array) -> Array:
    """One matrix product over each position's nine neighbours."""
    height, width = x.shape[:2]
    x = jnp.pad(x, ((1, 1), (1, 1), (0, 0), (0, 0)))
    # One axis at a time, so that most of the copying moves longer runs of memory.
    x = jnp.concatenate([x[:, j : j + width] for j in range(3)], axis=-1)
    x = jnp.concatenate([x[i : i + height] for i in range(3)], axis=-1)
    # Unless this is a product of plain matrices, XLA transposes the gradient of the output.
    y = x.reshape(-1, x.shape[-1]) @ kernel.reshape(x.shape[-1], -1)
    return y.reshape(*x.shape[:-1], -1)


class Scheme(NamedTuple):
    """A 3-tap filter g over one padded tile d, as `output @ ((kernel @ g) * (data @ d))`."""

    data: Matrix
    kernel: Matrix
    output: Matrix


# F(4, 3) of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks": 6 products for 12.
TILES_OF_FOUR = Scheme(
    data=[
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    kernel=[
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
    output=[[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
)
# A side of 1 or 2 is one tile between zeros, which takes only 1 or 3 products.
SHORT_SIDES = {
    1: Scheme(data=[[0, 1, 0]], kernel=[[0, 1, 0]], output=[[1]]),
    2: Scheme(
        data=[[0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0]],
        kernel=[[0, 1, 0], [0, -1, 1], [1, -1, 0]],
        output=[[1, 1, 0], [1, 0, 1]],
    ),
}


@jax.jit
def winograd(x: Array, kernel: Array) -> Array:
    """Winograd's convolution, with a quarter of the multiplications.

    Each side is padded, cut into tiles and transformed by one banded matrix. Multiplying by its
    zeros is no slower than gathering the tiles at the sizes of CIFAR-10, and needs no scatter in
    the backward pass.
    """
    height, width, batch, channels = x.shape
    rows, columns = _along(height), _along(width, tiles_last=True)
    spectrum = _transform(rows.data, columns.data, _materialize(x))
    # The tiles of one row are adjacent, so they share a kernel like further examples.
    per_point = [[r * c for r in row for c in col] for row in rows.kernel for col in columns.kernel]
    kernels = jnp.array(per_point, kernel.dtype) @ kernel.reshape(9, -1)
    products = spectrum.reshape(len(kernels), -1, channels) @ kernels.reshape(-1, *kernel.shape[2:])
    y = _transform(rows.output, columns.output, products.reshape(*spectrum.shape[:2], -1))
    return _materialize(y.reshape(height, width, batch, -1))


def _along(side: int, tiles_last: bool = False) -> Scheme:
    """The scheme for a whole side. With `tiles_last`, the kernel's rows are not repeated."""
    data, kernel, output = SHORT_SIDES.get(side, TILES_OF_FOUR)
    size = len(output)
    order = [(tile, point) for tile in range(-(-side // size)) for point in range(len(data))]
    if tiles_last:
        order.sort(key=lambda pair: pair[1])

    def shifted(row: list[float], start: int) -> list[float]:
        return [row[i - start] if 0 <= i - start < len(row) else 0 for i in range(side)]

    return Scheme(
        data=[shifted(data[point], tile * size - 1) for tile, point in order],
        kernel=kernel if tiles_last else [kernel[point] for _, point in order],
        output=[
            [output[i % size][point] * (tile == i // size) for tile, point in order]
            for i in range(side)
        ],
    )


def _transform(rows: Matrix, columns: Matrix, x: Array) -> Array:
    """Multiplies the first two axes of `x` by a matrix each, and flattens the others."""
    left, right = jnp.array(rows, x.dtype), jnp.array(columns, x.dtype)
    x = (left @ x.reshape(len(x), -1)).reshape(len(left), x.shape[1], -1)
    # Unless `right` has the batch axis too, XLA transposes `x` to make this one product.
    return jnp.broadcast_to(right, (len(x), *right.shape)) @ x


def _materialize(x: Array) -> Array:
    """The identity, which XLA cannot fuse across, in the backward pass either.

    Fused with a reshape that hides the channel axis, a neighbouring norm or pool is not vectorized
    and takes several times as long. The CPU compiler drops `lax.optimization_barrier` before it
    fuses, but keeps this scatter, which runs in place and writes nothing.
    """
    beyond = jnp.array([len(x), len(x) + 1])
    return x.at[beyond, 0, 0, 0].set(0, mode="drop", unique_indices=True)


def max_pool(x: Array) -> Array:
    """The maximum of each 2x2 window, with stride 2. Odd sizes are rounded up.

    As in PyTorch, a window's whole gradient goes to its first maximum.
    """
    height, width, *rest = x.shape
    x = jnp.pad(x, ((0, height % 2), (0, width % 2), (0, 0), (0, 0)), constant_values=-jnp.inf)
    return _window_max(x.reshape(len(x) // 2, 2, -1, 2, *rest))


def _corners(windows: Array) -> list[Array]:
    return [windows[:, i, :, j] for i in range(2) for j in range(2)]


@jax.custom_jvp
def _window_max(windows: Array) -> Array:
    a, b, c, d = _corners(windows)
    return jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))


@_window_max.defjvp
def _window_max_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # This transposes to one broadcast and select; autodiff would pad and add four full maps.
    a, b, c, d = _corners(*primals)
    in_top_row = jnp.maximum(a, b) >= jnp.maximum(c, d)
    first = jnp.where(in_top_row, jnp.where(a >= b, 0, 1), jnp.where(c >= d, 2, 3))
    chosen = first[:, None, :, None] == jnp.arange(4).reshape(2, 1, 2, 1, 1)
    return _window_max(*primals), jnp.where(chosen, *tangents, 0).sum((1, 3))

"""Ways to convolve that stay fast on CPU: in loops, on small maps and under differentiation.

Unless a function says otherwise, maps are (example, *position, channel), and kernels are
(*tap, in, out).
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

MAX_COPIES = 5  # Of a map, one for each tap along a side, up to which copying is cheap.


class Side(NamedTuple):
    """How a kernel moves along one axis of a map."""

    stride: int = 1
    before: int = 0  # Padding, which crops if it is negative.
    after: int = 0
    input_dilation: int = 1
    kernel_dilation: int = 1


Sides = tuple[Side, ...]


def patches(x: Array, kernel: Array, sides: Sides, first_axis: int) -> Array:
    """One matrix product over each position's neighbours. Positions start at `first_axis`."""
    x = materialize(x)  # Or whatever made it is computed again for each tap.
    # One axis at a time, so that most of the copying moves longer runs of memory.
    for i in reversed(range(len(sides))):
        x = _side_by_side(_taps(x, first_axis + i, kernel.shape[i], sides[i]))
    # Unless this is a product of plain matrices, XLA transposes the gradient of the output.
    y = x.reshape(-1, x.shape[-1]) @ kernel.reshape(x.shape[-1], -1)
    return y.reshape(*x.shape[:-1], -1)


def product_by_tap(x: Array, kernel: Array) -> Array:
    """3 x 3 and SAME, on maps of (height, width, example, channel). It multiplies no padding."""
    height, width, _, channels = x.shape
    x, terms = materialize(x), []
    for i, j in itertools.product((-1, 0, 1), repeat=2):
        read = x[max(i, 0) : height + min(i, 0), max(j, 0) : width + min(j, 0)]
        y = read.reshape(-1, channels) @ kernel[1 + i, 1 + j]
        place = tuple(Side(before=max(-shift, 0), after=max(shift, 0)) for shift in (i, j))
        terms.append(_pad(y.reshape(*read.shape[:-1], kernel.shape[-1]), place, 0))
    return materialize(functools.reduce(jnp.add, terms))


def depthwise(x: Array, kernel: Array, sides: Sides) -> Array:
    """Each output reads one input channel, so this is a sum of shifted and scaled maps."""
    shifted = [_pad(jnp.repeat(x, kernel.shape[-1] // x.shape[-1], axis=-1), sides, 1)]
    for i, side in enumerate(sides):
        inside = Side(side.stride, kernel_dilation=side.kernel_dilation)
        shifted = [tap for x in shifted for tap in _taps(x, 1 + i, kernel.shape[i], inside)]
    weights = kernel.reshape(len(shifted), *[1] * (x.ndim - 1), -1)
    return functools.reduce(jnp.add, map(jnp.multiply, shifted, weights))


def _pad(x: Array, sides: Sides, first_axis: int) -> Array:
    widths = [(0, 0, 0)] * x.ndim
    for axis, side in enumerate(sides, first_axis):
        widths[axis] = side.before, side.after, side.input_dilation - 1
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def _taps(x: Array, axis: int, count: int, side: Side) -> list[Array]:
    """What each of a kernel's `count` taps reads along one axis."""
    starts = range(0, count * side.kernel_dilation, side.kernel_dilation)
    x = _pad(x, (side,), axis)
    length = x.shape[axis] - starts[-1]
    return [lax.slice_in_dim(x, start, start + length, side.stride, axis) for start in starts]


def _side_by_side(maps: Sequence[Array]) -> Array:
    """Joins the channels. XLA adds up a few padded maps in a third of a concatenation's time."""
    if len(maps) > MAX_COPIES:
        return jnp.concatenate(maps, axis=-1)
    width = maps[0].shape[-1]
    places = (Side(before=i * width, after=(len(maps) - 1 - i) * width) for i in range(len(maps)))
    padded = (_pad(x, (place,), x.ndim - 1) for x, place in zip(maps, places, strict=True))
    return materialize(functools.reduce(jnp.add, padded))


def canonical(x: Array, kernel: Array, sides: Sides) -> Array:
    """XLA's own convolution, with every derivative in the one layout that has a fast kernel.

    JAX differentiates a convolution by relabelling its axes. XLA moves them back into place
    outside loops only, and falls back on scalar code inside.
    """
    return _canonical.bind(x, kernel, sides=sides)


@functools.partial(jax.jit, static_argnames="sides")
def native(x: Array, kernel: Array, *, sides: Sides) -> Array:
    """XLA's own convolution, with JAX's own derivatives."""
    if any(s.input_dilation > 1 and kernel.shape[i] > x.shape[1 + i] for i, s in enumerate(sides)):
        # Given a window larger than the undilated map, XLA swaps the two and loses its fast kernel.
        x = lax.optimization_barrier(_pad(x, sides, 1))
        sides = tuple(Side(side.stride, kernel_dilation=side.kernel_dilation) for side in sides)
    strides, before, after, *dilations = zip(*sides, strict=True)
    maps = (0, x.ndim - 1, *range(1, x.ndim - 1))
    axes = lax.ConvDimensionNumbers(maps, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), maps)
    padding = list(zip(before, after, strict=True))
    return lax.conv_general_dilated(x, kernel, strides, padding, dilations[0], dilations[1], axes)


def _result_type(x: Any, kernel: Any, *, sides: Sides) -> Any:
    return x.update(shape=native.eval_shape(x, kernel, sides=sides).shape)


def _transpose(cotangent: Any, x: Any, kernel: Any, *, sides: Sides) -> list[Array | None]:
    """The gradient of whichever operand is unknown, in a form that is as fast."""
    cotangent = ad.instantiate_zeros(cotangent)
    x_shape, taps = ((a.aval if ad.is_undefined_primal(a) else a).shape for a in (x, kernel))
    for_x, for_kernel = [], []
    for i, (stride, before, _, x_dilation, kernel_dilation) in enumerate(sides):
        # The distances from the first entry to the last, once dilated.
        x_span, kernel_span = (x_shape[1 + i] - 1) * x_dilation, (taps[i] - 1) * kernel_dilation
        y_span = (cotangent.shape[1 + i] - 1) * stride
        unread = x_span + before - y_span
        for_x.append(Side(x_dilation, kernel_span - before, unread, stride, kernel_dilation))
        for_kernel.append(Side(kernel_dilation, before, kernel_span - unread, x_dilation, stride))
    if ad.is_undefined_primal(x):
        flipped = jnp.flip(kernel, range(len(sides))).swapaxes(-1, -2)
        return [canonical(cotangent, flipped, tuple(for_x)), None]
    if len(sides) == 2 and max(taps[:2]) <= MAX_COPIES and sides[0].stride == 1:
        return [None, _kernel_gradient(x, cotangent, taps, for_x[0], sides[1])]
    y = canonical(x.swapaxes(0, -1), jnp.moveaxis(cotangent, 0, -2), tuple(for_kernel))
    return [None, jnp.moveaxis(y, 0, -2)]


def _kernel_gradient(x: Array, dy: Array, shape: Sequence[int], rows: Side, columns: Side) -> Array:
    """One product of the input's shifts along a row with the output's shifts along a column."""
    x = _side_by_side(_taps(x, 2, shape[1], columns))
    dy = _side_by_side(_taps(dy, 1, shape[0], rows)[::-1])
    product = x.reshape(-1, x.shape[-1]).T @ dy.reshape(-1, dy.shape[-1])
    return jnp.moveaxis(product.reshape(*shape[1:3], shape[0], -1), 2, 0)


def _vectorize(_: Any, operands: Any, axes: Any, *, sides: Sides) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return canonical(operands[0], operands[1], sides), None
    x, kernel = jax.vmap(lambda *pair: pair, tuple(axes))(*operands)
    if axes[1] is not None:
        return lax.map(lambda pair: canonical(pair[0], pair[1], sides), (x, kernel)), 0
    y = canonical(x.reshape(-1, *x.shape[2:]), operands[1], sides)
    return y.reshape(*x.shape[:2], *y.shape[1:]), 0


_canonical = Primitive("canonical_convolution")
_canonical.def_impl(native)
_canonical.def_abstract_eval(_result_type)
mlir.register_lowering(_canonical, mlir.lower_fun(native, multiple_results=False))
ad.defjvp(
    _canonical,
    lambda tangent, _, kernel, sides: canonical(tangent, kernel, sides),
    lambda tangent, x, _, sides: canonical(x, tangent, sides),
)
ad.primitive_transposes[_canonical] = _transpose
batching.fancy_primitive_batchers[_canonical] = _vectorize


def long_rows(x: Array, kernel: Array, sides: Sides) -> Array:
    """On maps of (height, width, example, channel), with no stride or gaps along the width.

    XLA multiplies one row of a map at a time, and a short row leaves all cores but one idle. Here
    a row holds every example, so that a position's neighbours lie a batch apart.
    """
    height, _, batch, channels = x.shape
    _, before, after, _, dilation = sides[1]
    spread = Side(before=before * batch, after=after * batch, kernel_dilation=dilation * batch)
    y = canonical(materialize(x).reshape(1, height, -1, channels), kernel, (sides[0], spread))
    return materialize(y.reshape(y.shape[1], -1, batch, y.shape[-1]))


def materialize(x: Array) -> Array:
    """The identity, which XLA cannot fuse across, in the backward pass either.

    Fused with a reshape that hides the channel axis, a neighbouring norm or pool is not vectorized
    and takes several times as long. The CPU compiler drops `lax.optimization_barrier` before it
    fuses, but keeps this scatter, which runs in place and writes nothing.
    """
    beyond = jnp.array([len(x), len(x) + 1])
    return jnp.asarray(x).at[beyond, *[0] * (x.ndim - 1)].set(0, mode="drop", unique_indices=True)

"""Chooses, for any convolution, the algorithm that is fastest on CPU at its shape."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from research.cpu import convolution_algorithms as algorithms
from research.cpu.convolution_algorithms import MAX_COPIES, Side, Sides
from research.cpu.switches import is_active
from research.cpu.winograd import winograd
from research.tracing.graph import Node
from research.tracing.rewriting import Function

FEW_CHANNELS = 8  # With fewer input channels, one product over patches beats every other way.
SMALL_MAP = 16  # Up to this many positions, XLA's own set-up costs more than the work.
MAX_SLICES = 64  # Each slice of a map is compiled on its own.
SAME_3X3 = (Side(before=1, after=1),) * 2


def fast_convolution(node: Node) -> Function | None:
    """The rule that replaces `lax.conv_general_dilated`."""
    if node.name != "conv_general_dilated":
        return None
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    by_axis = zip(*(node.params[name] for name in names), strict=True)
    sides = tuple(Side(stride, *padding, *dilations) for stride, padding, *dilations in by_axis)
    groups = node.params["feature_group_count"], node.params["batch_group_count"]
    options = sides, groups, node.params["dimension_numbers"], node.outputs[0].dtype
    is_shared = any(value.sharding for value in node.inputs)
    return lambda x, kernel: [_convolve(x, kernel, *options, is_shared)]


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _convolve(
    x: Array, kernel: Array, sides: Sides, counts: Any, axes: Any, dtype: Any, is_shared: bool
) -> Array:
    """The sums are taken in at least float32, since Winograd's transforms need the digits."""
    (examples, channels, *positions), (outputs, inputs, *taps), result_axes = axes
    wide = jnp.result_type(x, dtype, jnp.float32)
    x = x.transpose(examples, *positions, channels).astype(wide)
    kernel = kernel.transpose(*taps, inputs, outputs).astype(wide)
    (feature_groups, batch_groups), groups = counts, math.prod(counts)
    dense = functools.partial(_dense, sides=sides, examples_first=result_axes[0] == 0)
    if is_shared:  # The other ways join the examples or the channels to another axis.
        dense = functools.partial(algorithms.canonical, sides=sides)
    if groups == 1:
        y = dense(x, kernel)
    elif feature_groups == x.shape[-1] > 1 and math.prod(kernel.shape[:-2]) <= MAX_SLICES:
        y = algorithms.depthwise(x, kernel, sides)
    else:
        x = _by_group(x, 0 if batch_groups > 1 else x.ndim - 1, groups)
        y = jax.vmap(dense, out_axes=-2)(x, _by_group(kernel, kernel.ndim - 1, groups))
        y = y.reshape(*y.shape[:-2], -1)
    return jnp.moveaxis(y, -1, 1).transpose(np.argsort(result_axes)).astype(dtype)


def _by_group(x: Array, axis: int, groups: int) -> Array:
    return jnp.moveaxis(x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :]), axis, 0)


def _dense(x: Array, kernel: Array, sides: Sides, examples_first: bool) -> Array:
    """Takes whichever way measured fastest at such a shape, forward and backward together."""

    def positions_first(algorithm: Function, *options: Any) -> Array:
        return jnp.moveaxis(algorithm(jnp.moveaxis(x, 0, -2), kernel, *options), -2, 0)

    positions, (*taps, inputs, outputs) = x.shape[1:-1], kernel.shape
    # What Winograd saves grows with inputs x outputs, and its cost with their sum and the side.
    is_wide = inputs * outputs > (inputs + outputs) * (max(positions) + FEW_CHANNELS)
    suits_winograd = inputs >= FEW_CHANNELS and (is_wide or math.prod(positions) <= SMALL_MAP)
    if taps == [3, 3] and sides == SAME_3X3 and suits_winograd and is_active("winograd"):
        return positions_first(_with_winograd_derivatives)
    results, window = algorithms.native.eval_shape(x, kernel, sides=sides).shape, math.prod(taps)
    # XLA has no fast kernel for a map, or for its gradient, that is smaller than the window.
    small = min(math.prod(positions), math.prod(results[1:-1])) <= max(SMALL_MAP, window)
    # A window as large as a map comes from a kernel's gradient, which XLA does well.
    cheap_to_copy = window <= MAX_SLICES and (small or window == 1)
    if cheap_to_copy or (inputs < FEW_CHANNELS and sum(taps) <= MAX_SLICES):
        if examples_first:
            return algorithms.patches(x, kernel, sides, 1)
        return positions_first(algorithms.patches, sides, 0)
    is_gapless = len(sides) == 2 and sides[1].stride == sides[1].input_dilation == 1
    if is_gapless and max(taps) <= MAX_COPIES:
        return positions_first(algorithms.long_rows, sides)
    return algorithms.canonical(x, kernel, sides)


@jax.custom_jvp
def _with_winograd_derivatives(x: Array, kernel: Array) -> Array:
    """A 3 x 3 convolution whose value is a direct sum, and whose derivatives are Winograd's.

    Winograd's rounding mixes neighbouring positions. In a value, it would turn exact zeros and ties
    into noise, which then decides a ReLU or a pooling, and it would spread an infinity over the
    map. A derivative only passes through linear steps, so its rounding stays rounding.
    """
    if math.prod(x.shape[:2]) <= SMALL_MAP:
        return algorithms.product_by_tap(x, kernel)
    return algorithms.long_rows(x, kernel, SAME_3X3)


@functools.partial(_with_winograd_derivatives.defjvp, symbolic_zeros=True)
def _winograd_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, kernel), (dx, dkernel) = primals, tangents
    pairs = [(dx, kernel), (x, dkernel)]
    terms = [winograd(*pair) for pair in pairs if SymbolicZero not in map(type, pair)]
    return _with_winograd_derivatives(x, kernel), functools.reduce(jnp.add, terms)

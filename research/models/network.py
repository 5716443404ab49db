"""The one network class: MLPs, deep linear networks and conv nets differ only in their layers."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from research.models.activations import ACTIVATIONS
from research.models.architecture import LayerSpec
from research.models.convolution import plain_convolution
from research.models.noise import add_noise, dropout
from research.models.norms import NORMS, normalize

# As in PyTorch. Flax's 0.99 leaves short runs with stale test statistics.
STATISTICS_MOMENTUM = 0.9
HALVING = (2, 2, 1, 1)  # The window and the stride of a pooling.


class Layer(nnx.Module):
    """Maps are (height, width, example, channel), and dense values (example, unit)."""

    def __init__(self, spec: LayerSpec, kernel: Array) -> None:
        self.spec = spec
        self.kernel = nnx.Param(kernel)
        zeros, ones = (jnp.full(kernel.shape[-1], value, kernel.dtype) for value in (0, 1))
        norm = NORMS[spec.norm]
        if norm.moments is not None:
            self.scale, self.offset = nnx.Param(ones), nnx.Param(zeros)
            if not norm.per_example:
                self.centre, self.spread = nnx.BatchStat(zeros), nnx.BatchStat(ones)
        elif spec.bias:
            self.bias = nnx.Param(zeros)

    def __call__(self, x: Array, key: Array | None) -> Array:
        """The layer's output: in training mode given a noise key, else in evaluation mode."""
        dropout_key, noise_key = (None, None) if key is None else jax.random.split(key)
        y = self.affine(dropout(x, self.spec.dropout, dropout_key))
        y = self._normalize(y, training=key is not None)
        if NORMS[self.spec.norm].noisy:
            y = add_noise(y, noise_key)
        y = ACTIVATIONS[self.spec.activation](y, self.spec.pieces)
        if self.spec.pool == "global":
            return y.max((0, 1), keepdims=True)
        if self.spec.pool == "half":
            return jax.lax.reduce_window(y, -jnp.inf, jax.lax.max, HALVING, HALVING, "SAME")
        return y

    def affine(self, x: Array) -> Array:
        """The product with the kernel, plus any bias."""
        kernel = self.kernel[...]
        if kernel.ndim == 4:
            y = plain_convolution(x, kernel)
        else:
            y = jnp.moveaxis(x, -2, 0).reshape(x.shape[-2], -1) @ kernel
        return y + self.bias[...] if hasattr(self, "bias") else y

    def _normalize(self, y: Array, training: bool) -> Array:
        if not hasattr(self, "scale"):
            return y
        tracked = (self.centre, self.spread) if hasattr(self, "centre") else ()
        running = (self.centre[...], self.spread[...]) if tracked and not training else None
        y, moments = normalize(NORMS[self.spec.norm], y, self.scale[...], self.offset[...], running)
        if training:
            for average, latest in zip(tracked, moments, strict=False):
                kept = average.get_value()
                average.set_value(kept + (1 - STATISTICS_MOMENTUM) * (latest - kept))
        return y


class Network(nnx.Module):
    """The layers in order, named `layer_1`, `layer_2` and so on."""

    def __init__(self, specs: Mapping[str, LayerSpec], kernels: Mapping[str, Array]) -> None:
        self.names = tuple(specs)
        self.noise_key = nnx.data(None)  # Training sets it at each step. None means evaluation.
        for name, spec in specs.items():
            setattr(self, name, Layer(spec, kernels[name]))

    @property
    def layers(self) -> list[Layer]:
        """From the input to the output."""
        return [getattr(self, name) for name in self.names]

    def __call__(self, x: Array) -> Array:
        """The outputs for a batch."""
        x, key = self.arrange(x), self.noise_key
        for depth, layer in enumerate(self.layers):
            x = layer(x, None if key is None else jax.random.fold_in(key, depth))
        return x

    def arrange(self, x: Array) -> Array:
        """A batch, examples first, in the layout of the first layer."""
        return x.transpose(1, 2, 0, 3) if self.layers[0].kernel.ndim == 4 else x.reshape(len(x), -1)

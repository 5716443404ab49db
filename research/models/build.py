"""The builder of the built-in networks, which draws their initial weights."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from research.config import ModelConfig
from research.errors import InputError, lookup
from research.models.architecture import LayerSpec, layer_specs
from research.models.initializers import INITIALIZERS, Initializer
from research.models.network import Network


def build_network(
    config: ModelConfig,
    input_shape: tuple[int, ...],
    outputs: int | None,
    rngs: nnx.Rngs,
    example_batch: Callable[[], Any],
    **options: Any,
) -> Network:
    """The MLP or conv net that `config` describes. It is registered as a user's model is."""
    if options:
        raise InputError("model.options are for a model of your own. Also set model.name.")
    if outputs is None:
        raise InputError("The built-in nets need labelled data. Name your own in model.name.")
    specs = layer_specs(config, input_shape, outputs)
    for name in config.layer_init:
        lookup("layer in model.layer_init", name, specs)
    chosen = [INITIALIZERS[config.layer_init.get(name, config.init)] for name in specs]
    kernels = _draw_kernels(specs, chosen, rngs.default.key[...], config.init_scale)
    if any(initializer.fit for initializer in chosen):
        kernels = _fit_kernels(specs, chosen, kernels, example_batch()[0], config.init_scale)
    return Network(specs, kernels)


def _draw_kernels(
    specs: Mapping[str, LayerSpec], chosen: list[Initializer], key: Array, scale: float
) -> dict[str, Array]:
    """Each layer and piece has its own key, so that arms share draws wherever shapes allow."""

    def draw(kind: Any, depth: Array) -> Array:
        initializer, shape, pieces = kind
        keys = [jax.random.fold_in(jax.random.fold_in(key, depth), i) for i in range(pieces)]
        return scale * jnp.concatenate([initializer.draw(key, shape) for key in keys], axis=-1)

    # Like layers are drawn together, since each draw takes long to compile.
    alike: dict[Any, dict[str, int]] = {}
    for depth, (name, spec) in enumerate(specs.items()):
        alike.setdefault((chosen[depth], spec.kernel_shape, spec.pieces), {})[name] = depth
    kernels: dict[str, Array] = {}
    for kind, depths in alike.items():
        drawn = jax.vmap(functools.partial(draw, kind))(jnp.array([*depths.values()]))
        kernels.update(zip(depths, drawn, strict=True))
    return kernels


def _fit_kernels(
    specs: Mapping[str, LayerSpec],
    chosen: list[Initializer],
    kernels: Mapping[str, Array],
    x: Array,
    scale: float,
) -> dict[str, Array]:
    # Without dropout, so that the fit is to the signal; norms use the batch, as in training.
    network = Network({name: spec._replace(dropout=0.0) for name, spec in specs.items()}, kernels)
    x = network.arrange(x)
    for depth, (layer, initializer) in enumerate(zip(network.layers, chosen, strict=True)):
        if initializer.fit:
            layer.kernel[...] = scale * initializer.fit(layer.kernel[...], layer.affine(x))
        x = layer(x, jax.random.key(depth))
    return {name: getattr(network, name).kernel[...] for name in specs}

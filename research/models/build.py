"""The built-in networks as pure functions, and their initial weights."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from research.config import ModelConfig
from research.models.architecture import LayerSpec
from research.models.initializers import INITIALIZERS
from research.models.network import Network, Tap, untapped


class BuiltIn:
    def __init__(self, specs: Mapping[str, LayerSpec]) -> None:
        self.specs, self.layers = specs, list(specs)
        self.parameters = sum(spec.parameters for spec in specs.values())
        # In one example's forward pass.
        self.multiplications = sum(spec.parameters * spec.positions for spec in specs.values())

    def init(self, model: ModelConfig, key: Array, inputs: Callable[[], Array]) -> tuple[Any, Any]:
        """The parameters, and the norms' running statistics."""
        network = build_network(model, self.specs, key, inputs)
        return _variables(network, nnx.Param), _variables(network, nnx.BatchStat)

    def apply(
        self,
        params: PyTree,
        statistics: PyTree,
        x: Array,
        key: Array | None = None,
        tap: Tap = untapped,
    ) -> tuple[Array, PyTree]:
        """The outputs and the new statistics: in training mode given a key, else in evaluation."""
        # A copy, or a probe's pass would write the run's running statistics.
        network = nnx.merge(self._graph, params, statistics, copy=True)
        return network(x, key, tap), _variables(network, nnx.BatchStat)

    @functools.cached_property
    def _graph(self) -> nnx.GraphDef:
        kernels = {
            name: jax.ShapeDtypeStruct((*spec.kernel_shape[:-1], spec.width), jnp.float32)
            for name, spec in self.specs.items()
        }
        abstract = nnx.eval_shape(lambda kernels: Network(self.specs, kernels), kernels)
        return nnx.split(abstract, nnx.Param, nnx.BatchStat)[0]


def _variables(network: Network, kind: type[nnx.Variable]) -> PyTree:
    return nnx.to_pure_dict(nnx.state(network, kind))


def build_network(
    model: ModelConfig, specs: Mapping[str, LayerSpec], key: Array, inputs: Callable[[], Array]
) -> Network:
    """Each layer and piece has its own key, so that arms share draws wherever shapes allow.

    `inputs()` gives a batch, and is only called for an initializer that is fitted to data.
    """
    chosen = {name: INITIALIZERS[model.layer_init.get(name, model.init)] for name in specs}
    kernels = {
        name: _draw(chosen[name].draw, spec.kernel_shape, spec.pieces, key, depth, model.init_scale)
        for depth, (name, spec) in enumerate(specs.items())
    }
    if any(initializer.fit for initializer in chosen.values()):
        fits = tuple(initializer.fit for initializer in chosen.values())
        kernels = _fit(tuple(specs.items()), fits, kernels, inputs(), model.init_scale)
    return Network(specs, kernels)


# Compiled layer by layer, so that the many layers of one shape share a program, and unoptimized,
# since optimizing a random draw takes seconds.
@functools.partial(
    jax.jit, static_argnums=(0, 1, 2), compiler_options={"xla_backend_optimization_level": 0}
)
def _draw(
    draw: Callable[..., Array],
    shape: tuple[int, ...],
    pieces: int,
    key: Array,
    depth: int,
    scale: float,
) -> Array:
    keys = [jax.random.fold_in(jax.random.fold_in(key, depth), piece) for piece in range(pieces)]
    return scale * jnp.concatenate([draw(key, shape) for key in keys], axis=-1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fit(
    specs: tuple[tuple[str, LayerSpec], ...],
    fits: tuple[Callable[[Array, Array], Array] | None, ...],
    kernels: Mapping[str, Array],
    x: Array,
    scale: float,
) -> dict[str, Array]:
    # Without dropout, so that the fit is to the signal; norms use the batch, as in training.
    network = Network({name: spec._replace(dropout=0.0) for name, spec in specs}, kernels)
    x = network.arrange(x)
    for depth, (layer, fit) in enumerate(zip(network.layers, fits, strict=True)):
        if fit:
            layer.kernel[...] = scale * fit(layer.kernel[...], layer.affine(x))
        x = layer(x, jax.random.key(depth))
    return {layer.name: layer.kernel[...] for layer in network.layers}

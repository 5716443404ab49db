"""The user's own models: an NNX module, a Linen module, or parameters with a function."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jaxtyping import Array, PyTree

from research.config import ModelConfig
from research.errors import InputError, check_call
from research.models.network import Tap, untapped
from research.registry import Registry
from research.tracing.layers import layer_groups, leaf_paths

# Each is `build(config, input_shape, outputs, rngs, **options)`, with `config` a `ModelConfig`.
MODELS: Registry[Callable[..., Any]] = Registry({})
_CALL = (
    "It is called as build(config, input_shape, outputs, rngs, **options), so register, say, "
    "lambda config, input_shape, outputs, rngs: MyNet(outputs, rngs=rngs)."
)


class OwnModel:
    """Gives a user's model the `init` and `apply` of a built-in one."""

    def __init__(self, model: ModelConfig, input_shape: tuple[int, ...], outputs: int) -> None:
        self.config = _Watched(model)
        builder = MODELS[model.name]
        self._build = functools.partial(builder, self.config, input_shape, outputs, **model.options)
        check_call(self._build, _CALL, None)
        self._example, key = jnp.zeros((2, *input_shape)), jax.random.key(0)
        # Not under jit: the model may close over arrays that its builder makes.
        self._call, *arrays = self._take_apart(key)
        params, statistics, x = jax.eval_shape(lambda *given: given, *arrays, self._example)
        found = jax.eval_shape(self.apply, params, statistics, x)[0]
        if getattr(found, "shape", None) != (2, outputs):
            raise InputError(
                f"For 2 examples it must return one array of shape (2, {outputs}), "
                f"but returned {jax.tree.map(jnp.shape, found)}."
            )
        paths = leaf_paths(params)
        if not paths:
            raise InputError("It has no parameters to train.")

        def outputs_of(params: PyTree) -> Array:
            state, inputs = jax.tree.map(jnp.zeros_like, (statistics, x))
            return self._call(params, state, inputs, key)[0]

        groups = layer_groups(outputs_of, params)
        self.layers = {name: [paths[leaf] for leaf in leaves] for name, leaves in groups.items()}
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(params))
        self.multiplications = self.parameters  # At least.

    def init(self, _: ModelConfig, key: Array, inputs: Callable[[], Array]) -> tuple[Any, Any]:
        return self._take_apart(key)[1:]

    def apply(
        self,
        params: PyTree,
        statistics: PyTree,
        x: Array,
        key: Array | None = None,
        tap: Tap = untapped,
    ) -> tuple[Array, PyTree]:
        return self._call(params, statistics, x, key)

    def _take_apart(self, key: Array) -> tuple[Callable[..., Any], PyTree, PyTree]:
        """A function of (params, statistics, x, key), and its first two arguments."""
        model = self._build(nnx.Rngs(key))
        if isinstance(model, nnx.Module):
            graph, *states = nnx.split(model, nnx.Param, nnx.RngState, ...)
            params, streams, statistics = states
            shapes = jax.eval_shape(nnx.to_pure_dict, streams)
            call = functools.partial(_call_nnx, graph, shapes)
            return call, nnx.to_pure_dict(params), nnx.to_pure_dict(statistics)
        if isinstance(model, linen.Module):
            init = jax.jit(lambda key, x: model.init(key, x, **_mode(model.__call__, key)))
            variables = linen.meta.unbox(init(key, self._example))
            return functools.partial(_call_linen, model), variables.pop("params", {}), variables
        if isinstance(model, tuple) and len(model) == 2 and callable(model[1]):
            return functools.partial(_call_function, model[1]), model[0], {}
        raise InputError(
            f"Its builder returned {type(model).__name__}. Return an NNX module, a Linen module, "
            "or a pair of parameters and a function apply(params, x)."
        )


def _call_nnx(
    graph: nnx.GraphDef, streams: PyTree, params: PyTree, statistics: PyTree, x: Array, key: Any
) -> tuple[Array, PyTree]:
    # Every stream starts afresh from the step's key, so that a probe sees the step's own noise.
    rngs = nnx.Rngs(jax.random.key(0) if key is None else key)

    def fresh(leaf: jax.ShapeDtypeStruct) -> Array:
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.split(rngs(), leaf.shape) if is_key else jnp.zeros_like(leaf)

    model = nnx.merge(graph, params, jax.tree.map(fresh, streams), statistics, copy=True)
    model.eval() if key is None else model.train()
    outputs = model(x, **_mode(model.__call__, key, rngs=rngs))
    kept = nnx.split(model, nnx.Param, nnx.RngState, (nnx.Intermediate, nnx.Perturbation), ...)
    return outputs, nnx.to_pure_dict(kept[-1])


def _call_linen(
    module: linen.Module, params: PyTree, statistics: PyTree, x: Array, key: Any
) -> tuple[Array, PyTree]:
    # Linen draws from the "params" stream for any that it is not given.
    rngs = {"params": jax.random.key(0) if key is None else key}
    variables, mode = {"params": params, **statistics}, _mode(module.__call__, key)
    return module.apply(variables, x, rngs=rngs, mutable=list(statistics), **mode)


def _call_function(
    apply: Callable[..., Array], params: PyTree, statistics: PyTree, x: Array, key: Any
) -> tuple[Array, PyTree]:
    return apply(params, x, **_mode(apply, key, key=key)), statistics


def _mode(call: Callable[..., Any], key: Any, /, **offered: Any) -> dict[str, Any]:
    """Whichever of the customary arguments `call` takes. A key means training."""
    training = key is not None
    offered |= dict.fromkeys(("train", "training", "is_training"), training)
    offered |= dict.fromkeys(("deterministic", "use_running_average"), not training)
    return {name: offered[name] for name in inspect.signature(call).parameters if name in offered}


@dataclasses.dataclass(eq=False)
class _Watched:
    """A config that notes which fields are read, so that setting another can be refused."""

    config: ModelConfig
    read: set[str] = dataclasses.field(default_factory=lambda: {"name", "options"})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Looked up by copy, before there is a config.
            raise AttributeError(name)
        self.read.add(name)
        return getattr(self.config, name)

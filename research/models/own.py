"""The registry of models, and how a launch gives any of them its mode and its noise."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

from research.errors import customary
from research.models.build import build_network
from research.objective import Parts, parameters, path_name, take_apart

MODELS: dict[str, Callable[..., Any]] = {"": build_network}
"""Each is `build(config, input_shape, outputs, rngs, **options)`, with `config` a `ModelConfig`.

It returns an NNX module, an unbound Linen module, a pair `(params, apply)`, or just parameters.
"""


def trainable(built: Any, key: Array, use: Callable[[Any, dict[str, Any]], Any]) -> Parts:
    """What a builder returned, as its arrays and a function that makes the model of a step.

    That function is `rebuild(params, state, key, training)`. It gives the model, and the keywords
    to call it with. All the model's noise follows from the key, so a probe sees the step's own.

    Args:
      built: The builder's result.
      key: Draws a Linen module's parameters.
      use: `use(model, keywords)` calls the model as training will. Linen makes its parameters so.
    """
    if (
        isinstance(built, tuple)
        and len(built) == 2
        and callable(built[1])
        and not _modules(built[1])
    ):
        params, state, rebuild, _ = take_apart(built[0], all_parameters=True)
        return Parts(params, state, Partial(functools.partial(_function, built[1], rebuild)))
    if isinstance(built, linen.Module):
        built = built.clone(**_attributes(built, True))
        init = linen.init(lambda module: use(module, mode_keywords(module, True)), built)
        variables = linen.meta.unbox(jax.jit(init)(key))
        kept = {name: tree for name, tree in variables.items() if not _is_sown(name, tree)}
        params, state, rebuild, _ = take_apart(kept)
        return Parts(params, state, Partial(functools.partial(_linen, built, rebuild)))
    for module in _modules(built):  # A count that starts as a Python number is state too.
        nnx.update(module, jax.tree.map(_number_as_array, nnx.state(module)))
    params, state, rebuild, _ = take_apart(built, all_parameters=True)
    streams = {}
    if _modules(built):
        found = jax.tree.leaves_with_path(nnx.state(built, nnx.RngState))
        streams = {path_name(keys): jax.typeof(state.pop(path_name(keys))) for keys, _ in found}
    return Parts(params, state, Partial(functools.partial(_nnx, rebuild, streams)))


def mode_keywords(function: Any, training: bool, /, **offered: Any) -> dict[str, Any]:
    """Whichever of the customary arguments for the mode a function or a model takes."""
    return customary(function, **_flags(training), **offered) if callable(function) else {}


def evaluating_default(function: Any) -> str:
    """The name of its argument for the mode, if leaving that out means evaluation."""
    names = mode_keywords(function, False)
    defaults = {name: inspect.signature(function).parameters[name].default for name in names}
    return next((name for name in names if defaults[name] is names[name]), "")


def state_of(model: Any, before: dict[str, Any]) -> dict[str, Any]:
    """The arrays at the paths of `before`, as a call of the model has left them."""
    if not before or not (isinstance(model, linen.Module) or _modules(model)):  # It cannot write.
        return before
    after = take_apart(model).state
    return {path: after[path] for path in before}


def written(model: Any, before: PyTree) -> dict[str, Array]:
    """The parameters that a call has assigned to, such as those of a target network, by path."""
    if not _modules(model):
        return {}
    pairs = zip(jax.tree.leaves_with_path(parameters(model)), jax.tree.leaves(before), strict=True)
    return {path_name(keys): new for (keys, new), old in pairs if new is not old}


def _modules(model: Any) -> list[nnx.Module]:
    """The NNX modules that a model is, or holds as a dict or a tuple does."""
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Module))
    return [node for node in nodes if isinstance(node, nnx.Module)]


def _is_sown(name: str, collection: PyTree) -> bool:
    """Whether a Linen collection is the output of one call, and not state for the next."""
    nodes = jax.tree.leaves(collection, is_leaf=lambda node: isinstance(node, tuple))
    is_appended = all(type(node) is tuple for node in nodes)
    return name != "params" and (is_appended or name in ("losses", "metrics"))


def _number_as_array(leaf: Any) -> Any:
    return jnp.asarray(leaf, type(leaf)) if type(leaf) in (bool, int, float) else leaf


def _flags(training: bool) -> dict[str, bool]:
    """The customary names of an argument or an attribute that holds the mode, with their values."""
    on = dict.fromkeys(("train", "training", "is_train", "is_training"), training)
    off = ("deterministic", "use_running_average", "inference", "is_eval", "eval_mode")
    return on | dict.fromkeys(off, not training)


def _attributes(module: Any, training: bool) -> dict[str, Any]:
    """Those of the flags that a module keeps as attributes."""
    held, arguments = vars(module), mode_keywords(module, training)
    # Linen's custom is None for both an attribute and an argument, of which only one is set.
    is_open = isinstance(module, linen.Module)
    return {
        name: value
        for name, value in _flags(training).items()
        if isinstance(held.get(name), bool)
        or (is_open and held.get(name, True) is None and name not in arguments)
    }


def _function(
    apply: Any, rebuild: Any, params: PyTree, state: PyTree, key: Array, training: bool
) -> Any:
    keywords = mode_keywords(apply, training, key=key if training else None)
    return functools.partial(apply, rebuild(params, state)), keywords


def _linen(
    module: linen.Module, rebuild: Any, params: PyTree, state: PyTree, key: Array, training: bool
) -> Any:
    variables, module = rebuild(params, state), module.clone(**_attributes(module, training))
    # Linen draws from the "params" stream for any that it is not given.
    bound = module.bind(variables, rngs={"params": key}, mutable=linen.DenyList("params"))
    return bound, mode_keywords(module, training)


def _nnx(
    rebuild: Any, streams: dict[str, Any], params: PyTree, state: PyTree, key: Array, training: bool
) -> Any:
    rngs = nnx.Rngs(key)

    def fresh(like: Any) -> Array:
        is_key = jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key)
        return jax.random.split(rngs(), like.shape) if is_key else jnp.zeros(like.shape, like.dtype)

    model = rebuild(params, state | {path: fresh(like) for path, like in streams.items()})
    for outer in _modules(model):
        for _, module in nnx.iter_modules(outer):
            for name, value in _attributes(module, training).items():
                setattr(module, name, value)
            if hasattr(module, "noise_key"):
                module.noise_key = key if training else None
        (type(outer).train if training else type(outer).eval)(outer)  # An attribute may hide these.
    return model, mode_keywords(model, training, rngs=rngs)

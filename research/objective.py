"""A user's model and loss, as a pure function of the trainable arrays.

A model is an NNX module, a bound Linen module, Linen's variables, or any pytree of arrays.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jaxtyping import PyTree, Scalar

from research.errors import InputError, call_users

_CALL = (
    "The loss is called as loss(model, batch) given batch=, and else as loss(model). For more "
    "arguments, pass a tuple as the batch, with lambda model, batch: loss(model, *batch)."
)

_LINEN_KEYS = "random keys"  # Where they travel among the collections.


class Inputs(NamedTuple):
    """Every array that a pure loss reads besides the parameters."""

    examples: list[Any]  # The batch's leaves, with None for those that are not arrays.
    state: list[Any]  # The model's leaves, with None for those that are trained or not arrays.


class Objective(NamedTuple):
    loss: "PureLoss"
    params: PyTree
    batch: Inputs


def pure(loss: Callable[..., Any], model: Any, batch: Any = None) -> Objective:
    """`loss(model, batch)`, or `loss(model)` with no batch, as `result.loss(params, batch)`.

    Running statistics and random streams travel in the result's batch. Each evaluation rebuilds
    the model from them, so it draws the same noise and never writes to `model`.

    >>> objective = pure(lambda m, x: m["w"] * x ** m["n"], {"w": 2.0, "n": 2}, 3.0)
    >>> objective.params, float(objective.loss({"w": 1.0}, objective.batch))
    ({'w': 2.0}, 9.0)
    """
    if isinstance(loss, PureLoss) and isinstance(batch, Inputs):
        return Objective(loss, model, batch)
    if not callable(loss) or isinstance(loss, nnx.Module | linen.Module):
        raise InputError(
            f"The first argument must be a function loss(model, batch), not {type(loss).__name__}."
        )
    params, state, blueprint = _take_apart(model)
    leaves, structure = jax.tree.flatten(batch)
    # As in `jax.jit`, numbers are traced, so a new value needs no new program. Flags are not.
    traced = [_is_array(leaf) or type(leaf) in (int, float) for leaf in leaves]
    layout = None if batch is None else _Layout.of(structure, leaves, traced)
    inputs = Inputs(_only(leaves, traced), state)
    return Objective(PureLoss(_Constant(loss), blueprint, layout), params, inputs)


def parameters(model: Any) -> PyTree:
    """The trainable arrays, as nested dicts. A pytree that holds nothing else is itself."""
    return _take_apart(model)[0]


def parameters_of_other(model: Any, other: Any) -> PyTree:
    """The parameters of `other`, which must be a separate copy of `model` at another step."""
    if other is not model or _is_nnx_module(model):
        ours, theirs = _parameter_objects(model), _parameter_objects(other)
        if ours and ours == theirs:
            raise InputError(
                "Both models hold the very same parameters, which an NNX optimizer updates in "
                "place. Keep a copy with before = nnx.clone(model), ahead of the update."
            )
    params, others = parameters(model), parameters(other)
    shapes = [
        {path_name(keys): jnp.shape(leaf) for keys, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (params, others)
    ]
    for path in {**shapes[0], **shapes[1]}:
        if shapes[0].get(path) != shapes[1].get(path):
            first, second = (found.get(path, "missing") for found in shapes)
            raise InputError(
                f"The two models differ: {path!r} is {first} in one and {second} in the other. "
                "Pass the same model at two steps."
            )
    by_path = dict(zip(shapes[1], jax.tree.leaves(others), strict=True))
    return jax.tree.unflatten(jax.tree.structure(params), [by_path[path] for path in shapes[0]])


def _parameter_objects(model: Any) -> set[int]:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {id(node) for node in nodes if isinstance(node, nnx.Param)}


@dataclasses.dataclass(frozen=True)
class PureLoss:
    """Equal to another when both trace to the same program, so it can be a static argument."""

    function: "_Constant"
    blueprint: "_Blueprint"
    batch_layout: "_Layout | None"

    def __call__(self, params: PyTree, batch: Inputs) -> Scalar:
        data = [] if self.batch_layout is None else [self.batch_layout.fill(batch.examples)]
        function, model = self.function.value, self.model(params, batch)
        try:
            result = call_users(function, _CALL, model, *data)
        except Exception as error:
            if _is_train_state(model) and (part := _part_taken(function, model, data)):
                raise InputError(
                    f"The loss fails on the whole {type(model).__name__}, but runs on {part}. "
                    f"Pass {part} as the model, or read state.params inside the loss."
                ) from error
            raise
        return _scalar(result)

    def model(self, params: PyTree, batch: Inputs) -> Any:
        """A new model of the user's kind, which holds `params`."""
        return self.blueprint.build(params, batch.state)

    @property
    def closes_over_data(self) -> bool:
        """If so, the data may have changed since the last call, and no program may be kept."""
        return self.batch_layout is None


def _part_taken(loss: Callable[..., Any], state: Any, data: Sequence[Any]) -> str | None:
    """The part of a train state on which `loss` runs, as the user would write it."""
    parts = {"state.params": state.params, '{"params": state.params}': {"params": state.params}}
    if hasattr(state, "batch_stats"):
        variables = {"params": state.params, "batch_stats": state.batch_stats}
        parts['{"params": state.params, "batch_stats": state.batch_stats}'] = variables
    for name, part in parts.items():
        with contextlib.suppress(Exception):
            loss(part, *data)
            return name
    return None


def _scalar(result: Any) -> Scalar:
    value = result[0] if isinstance(result, tuple | list) and result else result
    if not (_is_array(value) or isinstance(value, int | float)):
        raise InputError(
            f"The loss returned {type(value).__name__}. Return a scalar, or (scalar, anything)."
        )
    if jnp.size(value) != 1:
        raise InputError(
            f"The loss has shape {jnp.shape(value)}, but must be a scalar. Return its mean."
        )
    if not _is_real(value):
        raise InputError(
            f"The loss has type {jnp.result_type(value)}, which has no gradient. Return a float."
        )
    return jnp.reshape(value, ())


class _Constant:
    """Any value as part of a cache's key, even a list or a module that holds one."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        try:
            return hash(self.value)
        except TypeError:
            return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Constant) or type(self.value) is not type(other.value):
            return False
        if isinstance(self.value, np.ndarray):
            return np.array_equal(self.value, other.value)
        try:
            return self.value is other.value or bool(self.value == other.value)
        except (TypeError, ValueError):  # It holds arrays, which have no one truth value.
            return False


class _Layout(NamedTuple):
    """A pytree without its traced leaves."""

    structure: _Constant
    constants: tuple[_Constant | None, ...]

    @classmethod
    def of(cls, structure: Any, leaves: Sequence[Any], traced: Sequence[bool]) -> "_Layout":
        kept = (None if gone else _Constant(x) for x, gone in zip(leaves, traced, strict=True))
        return cls(_Constant(structure), tuple(kept))

    def fill(self, leaves: Sequence[Any]) -> PyTree:
        pairs = zip(leaves, self.constants, strict=True)
        return self.structure.value.unflatten(x if c is None else c.value for x, c in pairs)


class _Blueprint(NamedTuple):
    layout: _Layout
    trained: tuple[int, ...]  # Where each leaf of the parameters belongs among the model's.
    assemble: Callable[..., Any] | None
    definition: _Constant

    def build(self, params: PyTree, state: Sequence[Any]) -> Any:
        leaves = list(state)
        for place, leaf in zip(self.trained, jax.tree.leaves(params), strict=True):
            leaves[place] = leaf
        tree = self.layout.fill(leaves)
        return self.assemble(self.definition.value, tree) if self.assemble else tree


def _take_apart(model: Any) -> tuple[PyTree, list[Any], _Blueprint]:
    tree, assemble, definition = _as_pytree(model)
    leaves, structure = jax.tree.flatten(tree)
    paths = _trainable_paths(tree)
    if not paths:
        raise InputError(
            f"The model, of type {type(model).__name__}, has no floating-point parameters. "
            "Pass an NNX module, a bound Linen module or a pytree of arrays."
        )
    if definition is None and len(paths) == len(leaves) and not _has_collections(tree):
        places = jax.tree.unflatten(structure, range(len(leaves)))
    else:
        places = _nest(paths)
    traced = [i in paths or _is_array(leaf) for i, leaf in enumerate(leaves)]
    state = _only(leaves, [is_traced and i not in paths for i, is_traced in enumerate(traced)])
    layout, trained = _Layout.of(structure, leaves, traced), tuple(jax.tree.leaves(places))
    blueprint = _Blueprint(layout, trained, assemble, _Constant(definition))
    return jax.tree.map(leaves.__getitem__, places), state, blueprint


def _as_pytree(model: Any) -> tuple[PyTree, Callable[..., Any] | None, Any]:
    """`tree`, `assemble` and `definition`, where assemble(definition, tree) is like `model`."""
    if isinstance(model, linen.Module):
        if model.scope is None:
            raise InputError(
                "This Linen module holds no parameters. Pass module.bind(variables), "
                "with rngs= and mutable= as you would give them to apply."
            )
        module, variables = model.unbind()
        keys = {name: stream.as_jax_rng() for name, stream in model.scope.rngs.items()}
        return {**variables, _LINEN_KEYS: keys}, _bind_linen, (module, model.scope.mutable)
    if any(map(_is_nnx_module, jax.tree.leaves(model, is_leaf=_is_nnx_module))):
        graph, state = nnx.split(model)  # Unlike flattening, this keeps tied weights tied.
        return state, _merge_nnx, graph
    if _is_train_state(model) and type(getattr(model, "step", None)) is int:
        # A count in a Python int would be a constant, and each step would compile anew.
        model = jax.tree.map_with_path(
            lambda keys, leaf: np.int32(leaf) if path_name(keys) == "step" else leaf, model
        )
    return model, None, None


def _bind_linen(definition: Any, tree: dict[str, Any]) -> linen.Module:
    module, mutable = definition
    keys = tree.pop(_LINEN_KEYS)
    return module.bind(tree, rngs=keys, mutable=mutable)


def _merge_nnx(graph: Any, state: Any) -> Any:
    return nnx.merge(graph, state, copy=True)


def _is_nnx_module(node: Any) -> bool:
    return isinstance(node, nnx.Module)


def _is_train_state(tree: Any) -> bool:
    """Flax has one class for Linen and one for NNX, and many projects have their own."""
    is_module = isinstance(tree, nnx.Module | linen.Module)
    return not is_module and hasattr(tree, "params") and hasattr(tree, "opt_state")


def _has_collections(tree: PyTree) -> bool:
    """Whether this is like Linen's variables or a `TrainState`, where only "params" is trained."""
    if isinstance(tree, nnx.State):
        return False
    if _is_train_state(tree):
        return True
    held = tree.get("params") if isinstance(tree, Mapping) else getattr(tree, "params", None)
    return isinstance(held, Mapping)


def _trainable_paths(tree: PyTree) -> dict[int, tuple[Any, ...]]:
    """The keys that lead to each trainable leaf, by its index among all the leaves."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Variable))
    only_params = isinstance(tree, nnx.State)  # There, a bare array is a buffer.
    eligible = [
        isinstance(node, nnx.Param) or not (only_params or isinstance(node, nnx.Variable))
        for node in nodes
        for _ in jax.tree.leaves(node)
    ]
    paths = {
        i: plain_keys(keys)
        for i, (keys, leaf) in enumerate(jax.tree.leaves_with_path(tree))
        if eligible[i] and _is_real(leaf) and "batch_stats" not in plain_keys(keys)
    }
    if _has_collections(tree):
        return {i: path[1:] or path for i, path in paths.items() if path[0] == "params"}
    return paths


def plain_keys(keys: Sequence[Any]) -> tuple[Any, ...]:
    """A path from `jax.tree.leaves_with_path`, as names and indices."""
    # An NNX variable, or a Linen box, is a tree node that holds its array under `value`.
    if len(keys) > 1 and keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    return tuple(
        next((getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field)), key)
        for key in keys
    )


def path_name(keys: Sequence[Any]) -> str:
    return "/".join(map(str, plain_keys(keys)))


def _nest(paths: Mapping[int, tuple[Any, ...]]) -> dict[Any, Any]:
    nested: dict[Any, Any] = {}
    for index, (*parents, name) in paths.items():
        node = nested
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = index
    return nested


def _only(leaves: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    return [leaf if keep else None for leaf, keep in zip(leaves, wanted, strict=True)]


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _is_real(leaf: Any) -> bool:
    return isinstance(leaf, float) or (_is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating))

"""The one model adapter: any model and loss, as a pure function of the trainable arrays.

A model is an NNX module, a bound Linen module, Linen's variables, or any pytree of arrays.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.extend.core import ClosedJaxpr
from jaxtyping import PyTree, Scalar

from research.cpu import without_rewrites
from research.errors import InputError, check_call
from research.tracing.graph import from_jaxpr
from research.tracing.lifting import lift_arrays, lift_graph
from research.tracing.program import Code, trace

_CALL = (
    "The loss is called as loss(model, batch) given batch=, and else as loss(model). For more "
    "arguments, pass a tuple as the batch, with lambda model, batch: loss(model, *batch)."
)
_WHOLE_STATE = (
    "The loss was given the whole train state. If it takes only the parameters, pass state.params "
    'as the model, or {"params": state.params} if it takes Linen\'s variables.'
)
_LINEN_KEYS = "random keys"  # Where they travel among the collections.


class Inputs(NamedTuple):
    """Every array that a pure loss reads besides the parameters."""

    examples: list[Any]  # The batch's leaves, with None for those that are not arrays.
    state: dict[str, Any]  # The model's other arrays, such as running statistics and keys.
    constants: Sequence[Any]  # The arrays that the loss closes over.


@dataclasses.dataclass(frozen=True)
class PureLoss:
    """Equal to another when both trace to the same program, so it can be a static argument."""

    code: Code
    lifts: bool = True  # Whether 16-bit arithmetic is done in float32.

    def __call__(self, params: PyTree, batch: Inputs) -> Scalar:
        """The loss, for a batch of the shapes that it was traced for."""
        graph = from_jaxpr(ClosedJaxpr(self.code.jaxpr, batch.constants))
        leaves = jax.tree.leaves((params, batch.examples, batch.state))
        return lift_arrays(lift_graph(graph)(*leaves)[0]) if self.lifts else graph(*leaves)[0]


class Objective(NamedTuple):
    """What the probes work on."""

    loss: PureLoss
    params: PyTree  # The trainable arrays.
    batch: Inputs


class Parts(NamedTuple):
    """A model, taken apart."""

    params: PyTree  # The trainable arrays, as nested dicts. A pytree of nothing else is itself.
    state: dict[str, Any]  # Its other arrays, by path.
    rebuild: Callable[[PyTree, Mapping[str, Any]], Any]  # Makes a new model from the two.
    static: Any = None  # All the rest. While it stays equal, so does what the model computes.


@dataclasses.dataclass(frozen=True)
class BatchForm:
    """A batch without its arrays. It can be a static argument beside a loss traced on it."""

    structure: Any
    rest: list[Any] = dataclasses.field(compare=False)  # The other leaves, such as flags.

    def fill(self, examples: list[Any]) -> Any:
        """The batch that has these arrays."""
        pairs = zip(examples, self.rest, strict=True)
        return self.structure.unflatten(leaf if x is None else x for x, leaf in pairs)


def split_batch(batch: Any) -> tuple[list[Any], BatchForm]:
    """A batch's leaves as in `Inputs.examples`, and what makes a batch of them again."""
    leaves, structure = jax.tree.flatten(batch)
    # As in `jax.jit`, numbers are traced, so a new value needs no new program. Flags are not.
    examples = [x if _is_array(x) or type(x) in (int, float) else None for x in leaves]
    rest = [leaf if x is None else None for x, leaf in zip(examples, leaves, strict=True)]
    return examples, BatchForm(structure, rest)


def pure(loss: Callable[..., Any], model: Any, batch: Any = None, lift: bool = True) -> Objective:
    """`loss(model, batch)`, or `loss(model)` with no batch, as `result.loss(params, batch)`.

    The loss is traced at every call, so it never reads a stale global. Running statistics and
    random streams travel in the result's batch. Each evaluation therefore draws the same noise,
    and never writes to `model`. With `lift`, 16-bit parameters and arithmetic become float32.

    >>> objective = pure(lambda m, x: m["w"] * x ** m["n"], {"w": 2.0, "n": 2}, 3.0)
    >>> objective.params, float(objective.loss({"w": 1.0}, objective.batch))
    ({'w': 2.0}, 9.0)
    """
    if isinstance(loss, PureLoss) and isinstance(batch, Inputs):
        return Objective(loss, lift_arrays(model) if loss.lifts else model, batch)
    if not callable(loss) or isinstance(loss, nnx.Module | linen.Module):
        raise InputError(
            f"The first argument must be a function loss(model, batch), not {type(loss).__name__}."
        )
    (params, state, rebuild, _), (examples, form) = take_apart(model), split_batch(batch)

    def evaluate(params: PyTree, examples: list[Any], state: dict[str, Any]) -> Scalar:
        arguments = [rebuild(params, state), *[form.fill(examples)] * (batch is not None)]
        check_call(loss, _CALL, *arguments)
        with without_rewrites():  # The probes read the plain graph, and then rewrite it.
            return scalar_loss(loss(*arguments))

    try:
        with without_rewrites():  # Probes read the plain operations, and then speed them up.
            program = trace(evaluate, params, examples, state)
    except Exception as error:
        if _is_train_state(model):
            error.add_note(_WHOLE_STATE)
        raise
    inputs = Inputs(examples, state, program.constants)
    return Objective(PureLoss(program.code, lift), lift_arrays(params) if lift else params, inputs)


def take_apart(model: Any, all_parameters: bool = False) -> Parts:
    """Separates what is trained from the rest. The model itself is left as it is.

    With `all_parameters`, a key "params" does not mean that the arrays beside it are fixed.
    """
    tree, assemble, graph = _as_pytree(model)
    found, structure = jax.tree.flatten_with_path(tree)
    has_collections = _has_collections(tree) and not all_parameters
    leaves, paths = [leaf for _, leaf in found], _trainable_paths(tree, has_collections)
    if not paths:
        raise InputError(
            f"The model, of type {type(model).__name__}, has no floating-point parameters. "
            "Pass an NNX module, a bound Linen module or a pytree of arrays."
        )
    # Both trees hold, in place of each array, its index among the leaves.
    is_plain = tree is model and len(paths) == len(leaves) and not has_collections
    trained = jax.tree.unflatten(structure, range(len(leaves))) if is_plain else _nest(paths)
    others = {
        path_name(keys): i for i, (keys, x) in enumerate(found) if i not in paths and _is_array(x)
    }

    # A complex parameter is trained and measured as its two real parts, on a last axis.
    complex_leaves = [i for i in paths if jnp.iscomplexobj(leaves[i])]
    for i in complex_leaves:
        leaves[i] = jnp.stack([leaves[i].real, leaves[i].imag], -1)

    # `rebuild` may be kept for long, so it must not hold the arrays.
    rest = [None if i in paths or _is_array(leaf) else leaf for i, leaf in enumerate(leaves)]

    def rebuild(params: PyTree, state: Mapping[str, Any]) -> Any:
        new = dict(zip(jax.tree.leaves(trained), jax.tree.leaves(params), strict=True))
        new |= {i: jax.lax.complex(new[i][..., 0], new[i][..., 1]) for i in complex_leaves}
        new |= {others[path]: value for path, value in state.items()}
        return assemble(jax.tree.unflatten(structure, [new.get(i, x) for i, x in enumerate(rest)]))

    params, state = jax.tree.map(leaves.__getitem__, (trained, others))
    return Parts(params, state, rebuild, (structure, rest, graph))


def parameters(model: Any) -> PyTree:
    """The trainable arrays, as nested dicts. A pytree that holds nothing else is itself."""
    return take_apart(model).params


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
    by_path = dict(zip(shapes[1], jax.tree.leaves(lift_arrays(others)), strict=True))
    return jax.tree.unflatten(jax.tree.structure(params), [by_path[path] for path in shapes[0]])


def _parameter_objects(model: Any) -> set[int]:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {id(node) for node in nodes if isinstance(node, nnx.Param)}


def scalar_loss(result: Any) -> Scalar:
    """The scalar in what a user's loss returned."""
    value = result[0] if isinstance(result, tuple | list) and result else result
    if not (_is_array(value) or isinstance(value, int | float)):
        raise InputError(
            f"The loss returned {type(value).__name__}. Return a scalar, or (scalar, anything)."
        )
    if jnp.size(value) != 1:
        raise InputError(
            f"The loss has shape {jnp.shape(value)}, but must be a scalar. Return its mean."
        )
    if not _is_inexact(value) or jnp.iscomplexobj(value):
        raise InputError(
            f"The loss has type {jnp.result_type(value)}, which has no gradient. Return a float."
        )
    return jnp.reshape(value, ())


def _as_pytree(model: Any) -> tuple[PyTree, Callable[[PyTree], Any], Any]:
    """A pytree of the model's arrays, what makes a model of such a tree, and what that adds."""
    if isinstance(model, linen.Module):
        if model.scope is None:
            raise InputError(
                "This Linen module holds no parameters. Pass module.bind(variables), "
                "with rngs= and mutable= as you would give them to apply."
            )
        (module, variables), mutable = model.unbind(), model.scope.mutable
        keys = {name: stream.as_jax_rng() for name, stream in model.scope.rngs.items()}

        def bind(tree: dict[str, Any]) -> linen.Module:
            rngs = tree.pop(_LINEN_KEYS)
            return module.bind(tree, rngs=rngs, mutable=mutable)

        return {**variables, _LINEN_KEYS: keys}, bind, (module, mutable)
    if any(map(_is_nnx_module, jax.tree.leaves(model, is_leaf=_is_nnx_module))):
        graph, state = nnx.split(model)  # Unlike flattening, this keeps tied weights tied.
        return state, functools.partial(nnx.merge, graph, copy=True), graph
    if _is_train_state(model) and type(getattr(model, "step", None)) is int:
        # A count in a Python int would be a constant, and each step would compile anew.
        model = jax.tree.map_with_path(
            lambda keys, leaf: np.int32(leaf) if path_name(keys) == "step" else leaf, model
        )
    return model, lambda tree: tree, None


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


def _trainable_paths(tree: PyTree, has_collections: bool) -> dict[int, tuple[Any, ...]]:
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
        if eligible[i] and _is_inexact(leaf) and "batch_stats" not in plain_keys(keys)
    }
    if has_collections:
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
    """The same path as text, such as "block/conv/kernel"."""
    return "/".join(map(str, plain_keys(keys)))


def _nest(paths: Mapping[int, tuple[Any, ...]]) -> dict[Any, Any]:
    nested: dict[Any, Any] = {}
    for index, (*parents, name) in paths.items():
        node = nested
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = index
    return nested


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUMm"
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, float) or (_is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact))

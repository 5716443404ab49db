"""Calls the user's optimizer as their own training step would."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jaxtyping import PyTree

from research.diagnosis.snapshot import Leaves, Snapshot, quick_options
from research.diagnosis.sums import is_spread, readable
from research.errors import InputError, explain
from research.objective import Objective, take_apart
from research.probes.common import bind_fast
from research.tracing.program import full_precision

Update = Callable[[Snapshot], Leaves]
"""Gives the change of each leaf at a snapshot. It keeps the optimizer's state between calls."""


class Arrangement(NamedTuple):
    """A way to arrange the parameters in a tree, since a mask or labels fit only the user's own.

    Attributes:
        structure: The tree.
        order: For each of its leaves, the index of the parameter that goes there.
    """

    structure: Any
    order: tuple[int, ...]

    def tree(self, leaves: Leaves) -> PyTree:
        """The leaves in this arrangement."""
        return jax.tree.unflatten(self.structure, [leaves[i] for i in self.order])

    def leaves(self, tree: PyTree) -> Leaves:
        """The inverse of `tree`."""
        found = dict(zip(self.order, jax.tree.leaves(tree), strict=True))
        return [found[i] for i in sorted(found)]


def updates_of(optimizer: Any, model: Any, objective: Objective, first: Snapshot) -> Update:
    """The updates of a fresh optimizer. A number is the rate of plain gradient descent."""
    if isinstance(optimizer, float):
        return lambda snapshot: [-optimizer * gradient for gradient in snapshot.gradients]
    program = jax.jit(_update, static_argnums=(0, 1, 2, 3), compiler_options=quick_options())
    # Outside jit, each array of the state is sharded like its parameter.
    is_sharded = any(map(is_spread, first.leaves))
    init = (
        optimizer.init if is_sharded else jax.jit(optimizer.init, compiler_options=quick_options())
    )

    state: PyTree = None

    def arguments(snapshot: Snapshot) -> tuple[Any, ...]:
        static = optimizer.update, arrangement, snapshot.structure, objective.loss
        return *static, objective.batch, snapshot.leaves, snapshot.gradients, snapshot.loss, state

    def update(snapshot: Snapshot) -> Leaves:
        nonlocal state
        with full_precision():
            changes, state = program(*arguments(snapshot))
        return list(map(readable, changes))

    errors = []
    for arrangement in _arrangements(model):
        try:
            state = init(arrangement.tree(first.leaves))
            with full_precision():
                program.trace(*arguments(first))
            return update
        except Exception as error:
            errors.append(error)
    raise InputError(
        f"The optimizer fails on this model's parameters: {explain(errors[0])}\n"
        "Shape any mask or labels like the parameters that your own step gives it."
    ) from errors[0]


def _update(
    update: Callable[..., Any],
    arrangement: Arrangement,
    structure: Any,
    loss: Any,
    batch: Any,
    leaves: Leaves,
    gradients: Leaves,
    value: Any,
    state: PyTree,
) -> tuple[Leaves, PyTree]:
    def value_fn(tree: PyTree) -> Any:
        return bind_fast(loss, batch)(jax.tree.unflatten(structure, arrangement.leaves(tree)))

    params, gradient = arrangement.tree(leaves), arrangement.tree(gradients)
    # Line searches and schedules that watch the loss read these, and other optimizers ignore them.
    usual = {"value": jnp.asarray(value), "grad": gradient, "value_fn": value_fn}
    offered = usual | {"obj_fn": value_fn, "grad_fn": lambda tree, _: jax.grad(value_fn)(tree)}
    taken = inspect.signature(update).parameters
    extra = {name: offered[name] for name in taken if name in offered and name != next(iter(taken))}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
        extra |= usual
    changes, state = update(gradient, state, params, **extra)
    return arrangement.leaves(changes), state


class _Place:
    """Stands for a parameter in a copy of the model."""

    def __init__(self, index: int) -> None:
        self.index = index


def _arrangements(model: Any) -> Iterator[Arrangement]:
    """The trees that a training step may give its optimizer for this model, likeliest first."""
    params, state, rebuild, _ = take_apart(model)
    structure: Any = jax.tree.structure(params)
    places = jax.tree.unflatten(structure, map(_Place, range(structure.num_leaves)))
    own = rebuild(places, state)
    own = own.unbind()[1] if isinstance(own, linen.Module) else own
    held = own.get("params") if isinstance(own, Mapping) else getattr(own, "params", None)
    trees = [held, {"params": held}, own, places]
    if any(isinstance(leaf, nnx.Param) for leaf in jax.tree.leaves(own, is_leaf=_is_variable)):
        variables = nnx.state(own, nnx.Param)
        trees = [nnx.as_pure(variables), variables, *trees]
    for tree in trees:
        trained = jax.tree.map(lambda x: x if isinstance(x, _Place) else None, tree)
        order = tuple(place.index for place in jax.tree.leaves(trained))
        if sorted(order) == list(range(structure.num_leaves)):
            yield Arrangement(jax.tree.structure(trained), order)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)

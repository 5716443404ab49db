"""The one compiled program of a diagnosis, and its results as NumPy arrays."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from research.errors import InputError
from research.objective import Objective
from research.probes.common import Loss, bind, full_precision
from research.tracing.capture import Captured, capture
from research.tracing.graph import graph_of
from research.tracing.layers import Layers, layer_groups, leaf_paths
from research.tracing.sites import Role, find_sites

Leaves = Sequence[np.ndarray]
Stated = tuple[tuple[str, tuple[int, ...]], ...]

LEVEL = "xla_backend_optimization_level"
WORTH_OPTIMIZING = 40_000_000  # Numbers out of each of many passes.
# The program runs once or a few times, so compiling it well would take longer than it saves.
QUICK_TO_COMPILE: dict[str, Any] = {
    LEVEL: 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Anatomy:
    """What tracing learned about a model. `jax.jit` keeps it with the program."""

    layers: dict[str, list[int]]
    paths: list[str]  # Of each leaf.
    roles: list[Role]  # Of each site.
    output_axes: list[tuple[int, ...]]
    activation_axes: list[tuple[int, ...]]
    used: frozenset[int]
    offsets: frozenset[int]


class Pass(NamedTuple):
    leaves: Leaves
    captured: Captured
    anatomy: Anatomy


def passes(objective: Objective, layers: Layers | None, many: bool) -> Callable[[Leaves], Pass]:
    """A forward and a backward pass as a function of the leaves, for one call or for `many`."""
    loss, params, batch = objective
    stated = None
    if layers is not None:
        groups = layer_groups(bind(loss, batch), params, layers)
        stated = tuple((name, tuple(leaves)) for name, leaves in groups.items())
    # A loss with no batch may close over other data at the next call, so its program is not kept.
    quick, optimized = _kept()
    structure = jax.tree.structure(params)

    def at(leaves: Leaves) -> Pass:
        arguments = loss, stated, jax.tree.unflatten(structure, leaves), batch
        with full_precision():
            results = jax.tree.leaves(quick.eval_shape(*arguments)) if many else []
            large = sum(result.size for result in results) > WORTH_OPTIMIZING
            anatomy, captured = (optimized if large else quick)(*arguments)
        return Pass(leaves, jax.tree.map(np.asarray, captured), anatomy)

    return at


def _measure(
    loss: Loss, stated: Stated | None, params: PyTree, batch: Any
) -> tuple[Anatomy, Captured]:
    objective = bind(loss, batch)
    layers = {k: list(v) for k, v in stated} if stated else layer_groups(objective, params)
    graph = graph_of(objective, params)
    if not graph.result.learned:
        raise InputError(
            "The loss does not depend on the model that it is given. In loss_fn(model, batch), "
            "call that argument, not a model from outside."
        )
    layout = find_sites(graph, layers)
    anatomy = Anatomy(
        layers,
        leaf_paths(params),
        [site.role for site in layout.sites],
        [site.output.axes for site in layout.sites],
        [site.activation.input.axes if site.activation else () for site in layout.sites],
        layout.used,
        layout.offsets,
    )
    return anatomy, capture(graph, layout, params)


@functools.cache
def _kept() -> list[Any]:
    return _programs(_measure)


def _programs(function: Callable[..., Any]) -> list[Any]:
    """One that is quick to compile, and one that is quicker to run. They share their trace."""
    quick = quick_options()
    optimized = {name: value for name, value in quick.items() if name != LEVEL}
    jit = functools.partial(jax.jit, function, static_argnums=(0, 1))
    return [jit(compiler_options=options) for options in (quick, optimized)]


@functools.cache
def quick_options() -> dict[str, Any]:
    """Those of `QUICK_TO_COMPILE` that this version of XLA knows."""
    if jax.default_backend() != "cpu":
        return {}
    lowered, known = jax.jit(lambda: None).lower(), {}
    for name, value in QUICK_TO_COMPILE.items():
        try:
            lowered.compile({name: value})
        except jax.errors.JaxRuntimeError:
            continue
        known[name] = value
    return known

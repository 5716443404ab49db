"""Which parameters form a layer, and in which order the layers are called."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from research.errors import InputError, unknown
from research.objective import parameters, path_name, pure
from research.probes.common import Loss, Model, bind
from research.tracing.graph import CALLS, Graph, Value, from_jaxpr

Layers = Sequence[str] | Mapping[str, Sequence[str]]
"""Paths such as "block/conv" from input to output, or names that each group several paths."""

NamedGroups = tuple[tuple[str, tuple[int, ...]], ...]
"""Each layer's name and the indices of its leaves, in a form that can be a static argument."""

# The order is only read, so one pass through a scan's body is enough.
_OPENED = CALLS | {"scan", "custom_jvp_call", "custom_vjp_call", "shard_map"}


def layer_groups(
    loss: Callable[[PyTree], Any], params: PyTree, layers: Layers | None = None
) -> dict[str, list[int]]:
    """Each layer's indices into `jax.tree.leaves(params)`, from the input to the output.

    Without `layers`, parameters that share a parent in the tree form a layer, and layers are
    ordered by when `loss` first uses them. Unused layers come last.
    """
    if layers is not None:
        return _find(params, layers)
    paths = leaf_paths(params)
    uses = _uses(from_jaxpr(jax.make_jaxpr(loss)(params), _OPENED))
    groups: dict[str, list[int]] = {}
    for leaf, path in enumerate(paths):
        groups.setdefault(path.rpartition("/")[0] or path, []).append(leaf)
    # A kernel that is tied to an earlier layer is used more often than its own layer's bias.
    return dict(sorted(groups.items(), key=lambda item: min(uses[leaf] for leaf in item[1])[1:]))


def layer_names(loss: Loss, params: Model, *, batch: Any = None) -> list[str]:
    """The layers that probes report on when none are stated, from the input to the output."""
    loss, params, batch = pure(loss, params, batch)
    return list(layer_groups(bind(loss, batch), params))


def named_groups(model: Model, layers: Layers | None) -> NamedGroups | None:
    """The stated layers as a static argument, or None if none are stated."""
    groups = _find(parameters(model), layers) if layers else {}
    return tuple((name, tuple(leaves)) for name, leaves in groups.items()) or None


def leaf_paths(tree: PyTree) -> list[str]:
    """The path of each leaf, such as "block/conv/kernel"."""
    return [path_name(keys) for keys, _ in jax.tree.leaves_with_path(tree)]


def _find(params: PyTree, layers: Layers) -> dict[str, list[int]]:
    paths = leaf_paths(params)
    named = layers.items() if isinstance(layers, Mapping) else [(name, name) for name in layers]

    def under(prefix: str) -> list[int]:
        leaves = [i for i, path in enumerate(paths) if f"/{path}/".startswith(f"/{prefix}/")]
        if not leaves and prefix.startswith("params/"):  # As in Linen's variables.
            return under(prefix.removeprefix("params/"))
        if not leaves:
            parents = dict.fromkeys(path.rpartition("/")[0] or path for path in paths)
            raise unknown("layer", prefix, parents)
        return leaves

    groups = [
        (name, [i for prefix in np.ravel(prefixes) for i in under(str(prefix))])
        for name, prefixes in named
    ]
    for leaf, count in Counter(leaf for _, leaves in groups for leaf in leaves).items():
        if count > 1:
            raise InputError(f"{paths[leaf]!r} is in two layers. List each parameter once.")
    return dict(groups)


def _uses(graph: Graph) -> list[tuple[float, float, float]]:
    """For each parameter, how often and when it first meets another array, and when it is read.

    A cast or a weight penalty reads every parameter before the net runs, but meets nothing else.
    """
    made_from: dict[Value, Value] = {value: value for value in graph.parameters}
    met: dict[Value | None, list[int]] = {}
    read: dict[Value | None, int] = {}
    for now, node in enumerate(graph.nodes):
        sources = {made_from.get(v) for v in node.inputs if v in made_from or v.shape}
        for source in sources:
            read.setdefault(source, now)
            if len(sources) > 1:
                met.setdefault(source, []).append(now)
            elif source is not None:  # A sum of all its entries, as in a penalty, is not followed.
                is_array = any(value.shape for value in node.inputs)
                made_from |= {v: source for v in node.outputs if v.shape or not is_array}
    return [
        (len(met.get(v, ())) or math.inf, met.get(v, [math.inf])[0], read.get(v, math.inf))
        for v in graph.parameters
    ]

"""Which parameters form a layer, and in which order the layers are called."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params
from jaxtyping import PyTree

from research.errors import InputError, unknown
from research.objective import parameters, path_name, pure
from research.probes.common import Loss, Model, bind

Layers = Sequence[str] | Mapping[str, Sequence[str]]
"""Paths such as "block/conv" from input to output, or names that each group several paths."""

Groups = tuple[tuple[int, ...], ...]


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
    jaxpr = jax.make_jaxpr(loss)(params).jaxpr
    first_use = _first_uses(jaxpr)
    groups: dict[str, list[int]] = {}
    for leaf in sorted(range(len(paths)), key=first_use.__getitem__):
        groups.setdefault(paths[leaf].rpartition("/")[0] or paths[leaf], []).append(leaf)
    return {name: sorted(leaves) for name, leaves in groups.items()}


def layer_names(loss: Loss, params: Model, *, batch: Any = None) -> list[str]:
    """The layers that probes report on when none are stated, from the input to the output."""
    loss, params, batch = pure(loss, params, batch)
    return list(layer_groups(bind(loss, batch), params))


def stated_groups(model: Model, layers: Layers | None) -> Groups | None:
    """The stated layers' leaves, in a form that can be a static argument."""
    return None if layers is None else tuple(map(tuple, _find(parameters(model), layers).values()))


def leaf_paths(tree: PyTree) -> list[str]:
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
        (name, [leaf for prefix in _as_list(prefixes) for leaf in under(prefix)])
        for name, prefixes in named
    ]
    for leaf, count in Counter(leaf for _, leaves in groups for leaf in leaves).items():
        if count > 1:
            raise InputError(f"{paths[leaf]!r} is in two layers. List each parameter once.")
    return dict(groups)


def _as_list(prefixes: str | Sequence[str]) -> Sequence[str]:
    return [prefixes] if isinstance(prefixes, str) else prefixes


def _first_uses(jaxpr: Jaxpr) -> list[tuple[float, float]]:
    """For each input, when it first meets another array, and when it is first read at all.

    A cast or a weight penalty reads every parameter before the net runs, but meets nothing else.
    """
    met: dict[int | None, int] = {}
    read: dict[int | None, int] = {}
    clock = itertools.count()

    def walk(jaxpr: Jaxpr, given: Sequence[int | None]) -> list[int | None]:
        """Takes, and returns, the one input that each value is made from, if there is only one."""
        source: dict[Any, int | None] = dict(zip(jaxpr.invars, given, strict=True))

        def of(variables: Sequence[Any]) -> list[int | None]:
            return [None if isinstance(v, Literal) else source.get(v) for v in variables]

        for equation in jaxpr.eqns:
            inner = next(iter(jaxprs_in_params(equation.params)), None)
            if inner is not None and len(inner.invars) == len(equation.invars):
                source.update(zip(equation.outvars, walk(inner, of(equation.invars)), strict=False))
                continue
            now, inputs = next(clock), list(zip(equation.invars, of(equation.invars), strict=True))
            sources = {leaf for v, leaf in inputs if leaf is not None or _is_array(v)}
            for leaf in sources - {None}:
                read.setdefault(leaf, now)
                if len(sources) > 1:
                    met.setdefault(leaf, now)
            if len(sources) == 1:
                summed_up = any(_is_array(v) for v, _ in inputs)
                kept = [v for v in equation.outvars if _is_array(v) or not summed_up]
                source.update(dict.fromkeys(kept, sources.pop()))
        return of(jaxpr.outvars)

    leaves = range(len(jaxpr.invars))
    walk(jaxpr, leaves)
    return [(met.get(leaf, math.inf), read.get(leaf, math.inf)) for leaf in leaves]


def _is_array(variable: Any) -> bool:
    return bool(variable.aval.shape)

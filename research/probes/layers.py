"""Which parameters form a layer, and in which order the layers are called."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params
from jaxtyping import PyTree

from research.errors import InputError, unknown
from research.probes.common import Loss, bind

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


def layer_names(loss: Loss, params: PyTree, *, batch: Any = None) -> list[str]:
    """The layers that probes report on when none are stated, from the input to the output."""
    return list(layer_groups(bind(loss, batch), params))


def stated_groups(params: PyTree, layers: Layers | None) -> Groups | None:
    """The stated layers' leaves, in a form that can be a static argument."""
    return None if layers is None else tuple(map(tuple, _find(params, layers).values()))


def leaf_paths(tree: PyTree) -> list[str]:
    return [_path(keys) for keys, _ in jax.tree.leaves_with_path(tree)]


def _path(keys: Sequence[Any]) -> str:
    # An NNX variable is a tree node that holds its array under `value`.
    if keys and keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")


def _find(params: PyTree, layers: Layers) -> dict[str, list[int]]:
    paths = leaf_paths(params)
    named = layers.items() if isinstance(layers, Mapping) else [(name, name) for name in layers]

    def under(prefix: str) -> list[int]:
        leaves = [i for i, path in enumerate(paths) if f"/{path}/".startswith(f"/{prefix}/")]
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


def _first_uses(jaxpr: Jaxpr) -> list[tuple[float, ...]]:
    """For each input, the position of the first equation that reads it, inside calls too."""
    found: dict[Any, tuple[float, ...]] = {}
    for position, equation in enumerate(jaxpr.eqns):
        inner = next(iter(jaxprs_in_params(equation.params)), None)
        passes_through = inner is not None and len(inner.invars) == len(equation.invars)
        inside = _first_uses(inner) if inner is not None and passes_through else None
        for slot, variable in enumerate(equation.invars):
            if not isinstance(variable, Literal):
                found.setdefault(variable, (position, *(inside[slot] if inside else ())))
    return [found.get(variable, (float("inf"),)) for variable in jaxpr.invars]

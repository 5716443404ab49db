"""Every kind of pluggable part, and which of them a config names."""

from collections.abc import Sequence
from typing import Any

from research.config import RunConfig
from research.data import check_name
from research.errors import InputError, lookup, unknown
from research.losses import LOSSES
from research.measurements import PROBES
from research.models.activations import ACTIVATIONS
from research.models.architecture import CONV_NETS, layer_names
from research.models.initializers import INITIALIZERS
from research.models.norms import NORMS
from research.models.own import MODELS
from research.optimizers import OPTIMIZERS, SCHEDULES
from research.registry import Registry, code_digest

REGISTRIES: dict[str, Registry[Any]] = {
    "model.name": MODELS,
    "model.conv": CONV_NETS,
    "model.activation": ACTIVATIONS,
    "model.init": INITIALIZERS,
    "model.norm": NORMS,
    "optimizer.name": OPTIMIZERS,
    "optimizer.schedule": SCHEDULES,
    "train.loss": LOSSES,
    "probes": PROBES,
}


def check_names(config: RunConfig) -> None:
    check_name(config.data.name)
    if config.model.name and not MODELS:
        raise InputError(
            f"Unknown model.name {config.model.name!r}. Add your model to "
            "research.models.own.MODELS in a config file, or leave the name empty."
        )
    for path, name in _named_parts(config):
        lookup(path, name, REGISTRIES[path])
    if config.model.name:
        if "norm_gradient" in config.probes:
            raise InputError("norm_gradient needs a built-in model. Set probes.norm_gradient=0.")
        return
    if config.model.options:
        raise InputError("model.options are for a model of your own. Also set model.name.")
    layers = layer_names(config.model)
    for layer in config.model.layer_init:
        if layer not in layers:
            raise unknown("layer in model.layer_init", layer, layers)


def users_parts(config: RunConfig) -> tuple[tuple[str, str], ...]:
    """The field and name of each part that `config` names and the user has defined."""
    return tuple(part for part in _named_parts(config) if REGISTRIES[part[0]].is_users(part[1]))


def parts_digest(parts: Sequence[tuple[str, str]]) -> str:
    return code_digest([REGISTRIES[path][name] for path, name in parts]) if parts else ""


def _named_parts(config: RunConfig) -> list[tuple[str, str]]:
    named = [(path, name) for path in REGISTRIES if isinstance(name := config.get(path), str)]
    named += [("model.init", name) for name in config.model.layer_init.values()]
    named += [("probes", name) for name in config.probes]

    def is_part(path: str, name: str) -> bool:
        if path == "model.name":
            return bool(name)
        # The user's own model may give any name a meaning of its own.
        return not (config.model.name and path.startswith("model.")) or name in REGISTRIES[path]

    return [part for part in named if is_part(*part)]

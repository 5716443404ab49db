"""Every kind of pluggable part, and which of them a config names."""

from typing import Any

from research.config import RunConfig
from research.data import check_name
from research.errors import lookup, unknown
from research.losses import LOSSES
from research.measurements import PROBES
from research.models.activations import ACTIVATIONS
from research.models.architecture import CONV_NETS, layer_names
from research.models.initializers import INITIALIZERS
from research.models.norms import NORMS
from research.optimizers import OPTIMIZERS, SCHEDULES
from research.registry import Registry, code_digest

REGISTRIES: dict[str, Registry[Any]] = {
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
    for path, name in _named_parts(config):
        lookup(path, name, REGISTRIES[path])
    layers = layer_names(config.model)
    for layer in config.model.layer_init:
        if layer not in layers:
            raise unknown("layer in model.layer_init", layer, layers)


def users_code_digest(config: RunConfig) -> str:
    """Of the parts that `config` names and the user has defined; empty if there are none."""
    named = [(REGISTRIES[path], name) for path, name in _named_parts(config)]
    parts = [registry[name] for registry, name in named if registry.is_users(name)]
    return code_digest(parts) if parts else ""


def _named_parts(config: RunConfig) -> list[tuple[str, str]]:
    named = [(path, name) for path in REGISTRIES if isinstance(name := config.get(path), str)]
    named += [("model.init", name) for name in config.model.layer_init.values()]
    return named + [("probes", name) for name in config.probes]

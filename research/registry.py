"""Where each kind of part is registered. A registry is a plain dict from a name to a part."""

import importlib
from typing import Any

from research.config import RunConfig
from research.errors import InputError, unknown

# The module and the dict behind each config field. They are imported only when they are needed.
REGISTRIES = {
    "model.name": ("models.own", "MODELS"),
    "model.activation": ("models.activations", "ACTIVATIONS"),
    "model.init": ("models.initializers", "INITIALIZERS"),
    "model.norm": ("models.norms", "NORMS"),
    "model.conv": ("models.architecture", "CONV_NETS"),
    "optimizer.name": ("optimizers", "OPTIMIZERS"),
    "optimizer.schedule": ("optimizers", "SCHEDULES"),
    "train.loss": ("losses", "LOSSES"),
    "probes": ("measurements", "PROBES"),
}


def registry(path: str) -> dict[str, Any]:
    """The parts that the config field at `path` may name."""
    module, name = REGISTRIES[path]
    return getattr(importlib.import_module(f"research.{module}"), name)


def check_names(config: RunConfig) -> None:
    """Refuses a config that names a part which is not registered."""
    named = [(path, name) for path in REGISTRIES if isinstance(name := config.get(path), str)]
    named += [("model.init", name) for name in config.model.layer_init.values()]
    named += [("probes", name) for name in config.probes]
    for path, name in named:
        if config.model.name and path.startswith("model.") and path != "model.name":
            continue  # The user's own model may give any name a meaning of its own.
        if (path, name) != ("model.name", "") and name not in registry(path):
            if "," in name:
                raise InputError(f"{path} takes one name. To try each, use --sweep {path}={name}.")
            raise unknown(path, name, filter(None, registry(path)))

"""Every kind of pluggable part, and the check that a config names only parts that exist."""

from collections.abc import Mapping
from typing import Any

from research.config import RunConfig
from research.data import DATASETS, check_name
from research.errors import lookup, unknown
from research.losses import LOSSES
from research.measurements import PROBES
from research.models.activations import ACTIVATIONS
from research.models.architecture import CONV_NETS, layer_names
from research.models.initializers import INITIALIZERS
from research.models.norms import NORMS
from research.optimizers import OPTIMIZERS, SCHEDULES

REGISTRIES: dict[str, Mapping[str, Any]] = {
    "data.name": DATASETS,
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
    layers = layer_names(config.model)
    for path in REGISTRIES.keys() - {"data.name", "model.conv", "probes"}:
        lookup(path, config.get(path), REGISTRIES[path])
    for name in config.probes:
        lookup("probe", name, PROBES)
    for layer, name in config.model.layer_init.items():
        if layer not in layers:
            raise unknown("layer in model.layer_init", layer, layers)
        lookup("initializer", name, INITIALIZERS)

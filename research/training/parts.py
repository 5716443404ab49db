"""Whether the parts that a config names exist and fit together, and which are the user's."""

from collections.abc import Sequence

from research.choices import check_choices, named_parts, registry
from research.config import RunConfig
from research.data import check_name
from research.errors import InputError, unknown
from research.models.architecture import layer_names
from research.registry import code_digest


def check_names(config: RunConfig) -> None:
    check_name(config.data.name)
    check_choices(config)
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
    return tuple(part for part in named_parts(config) if registry(part[0]).is_users(part[1]))


def parts_digest(parts: Sequence[tuple[str, str]]) -> str:
    return code_digest([registry(path)[name] for path, name in parts]) if parts else ""

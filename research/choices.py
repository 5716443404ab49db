"""Where each kind of part is registered, and its names, known without the wait for JAX."""

import ast
import functools
import importlib
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from research.config import RunConfig
from research.errors import InputError, unknown

HOMES = {
    "model.name": ("models.own", "MODELS"),
    "model.conv": ("models.architecture", "CONV_NETS"),
    "model.activation": ("models.activations", "ACTIVATIONS"),
    "model.init": ("models.initializers", "INITIALIZERS"),
    "model.norm": ("models.norms", "NORMS"),
    "optimizer.name": ("optimizers", "OPTIMIZERS"),
    "optimizer.schedule": ("optimizers", "SCHEDULES"),
    "train.loss": ("losses", "LOSSES"),
    "probes": ("measurements", "PROBES"),
}


def registry(path: str) -> Any:
    module, name = HOMES[path]
    return getattr(importlib.import_module(f"research.{module}"), name)


def choices(path: str) -> Collection[str]:
    """Until a registry is imported nobody can have added to it, so its source has every name."""
    module, name = HOMES[path]
    written = None if f"research.{module}" in sys.modules else _written_keys(module, name)
    return registry(path) if written is None else written


@functools.cache
def _written_keys(module: str, name: str) -> list[str] | None:
    """None if only running the module would tell."""
    source = Path(__file__).parent.joinpath(*module.split(".")).with_suffix(".py").read_bytes()
    keys: list[Any] | None = None
    for statement in ast.parse(source).body:
        nodes = [] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else ast.walk(statement)
        if any(isinstance(node, ast.Name) and node.id == name for node in nodes):
            tables = [node for node in ast.walk(statement) if isinstance(node, ast.Dict)]
            if keys is not None or not tables:
                return None
            keys = [getattr(key, "value", None) for key in tables[0].keys]
    return keys if keys is not None and all(isinstance(key, str) for key in keys) else None


def named_parts(config: RunConfig) -> list[tuple[str, str]]:
    """The field and name of each part that `config` uses."""
    named = [(path, name) for path in HOMES if isinstance(name := config.get(path), str)]
    named += [("model.init", name) for name in config.model.layer_init.values()]
    named += [("probes", name) for name in config.probes]

    def is_part(path: str, name: str) -> bool:
        if path == "model.name":
            return bool(name)
        # The user's own model may give any name a meaning of its own.
        return not (config.model.name and path.startswith("model.")) or name in choices(path)

    return [part for part in named if is_part(*part)]


def check_choices(config: RunConfig) -> None:
    for path, name in named_parts(config):
        if name not in choices(path):
            if "," in name:
                raise InputError(f"{path} takes one name. To try each, use --sweep {path}={name}.")
            raise unknown(path, name, choices(path))

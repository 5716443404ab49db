"""dynamics-lab: why a neural network trains, or doesn't."""

import importlib.util
from pathlib import Path
from typing import Any

__version__ = "0.3.0"

# A wheel has analysis/ and configs/ inside the package, and a checkout has them beside it. Either
# way they are `research.analysis` and `research.configs`, and never hide the user's own folders.
if not Path(__file__).with_name("configs").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

# Each name's module is imported on first use: reading runs needs no JAX, and --help needs nothing.
_HOMES = {
    "config": ("RunConfig", "Scale"),
    "errors": ("InputError", "MissingRuns"),
    "training.replay": ("replay",),
    "diagnosis.diagnose": ("diagnose",),
    "cpu.passes": ("fast_convolutions",),
    "cpu.switches": ("without_rewrites",),
    "recorder": ("Recorder",),
    "training.sweep": ("run_sweep",),
    "store.workdir": ("load",),
    "store.runs": ("Run", "Runs"),
    "probes.layer_activations": ("activation_stats", "layer_activations"),
    "probes.drift": ("gradient_drift",),
    "probes.step_sweep": ("step_sweep",),
    "probes.layer_stats": ("layer_stats",),
    "tracing.layers": ("layer_names",),
    "probes.sharpness": ("sharpness",),
    "probes.spectrum": ("hessian_trace", "spectral_density"),
    "probes.surface": ("interpolate_loss", "loss_line", "loss_surface"),
    "probes.trajectory_plane": ("trajectory_plane",),
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"research.{_MODULE_OF[name]}"), name)
    if name.isidentifier() and importlib.util.find_spec(f"research.{name}"):
        return importlib.import_module(f"research.{name}")
    raise AttributeError(f"module 'research' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

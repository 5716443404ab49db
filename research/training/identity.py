"""Whether a stored run was trained by code that computes what today's code does.

A folder keeps the digests of its traced programs. Equal digests mean the same computation. Other
digests from the same libraries mean an edit. Where the libraries have changed too, or the folder
is of format 1 or 2, a few stored steps are taken again, and agreement to rounding decides.
"""

import platform
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from research import cpu
from research.store.folder import Folder
from research.store.records import OPTIMIZER, WEIGHTS, Track
from research.tracing.program import LOCAL, digest
from research.training.loops import BLOCK
from research.training.programs import Programs
from research.training.provenance import versions
from research.training.trainer import Trainer

STRETCH = 5  # Steps that are taken again from a stored state. Training amplifies rounding.
MAX_STRETCH = 200  # The same, where the loss was logged so rarely that it takes more to see one.
ROUNDING = 2e-4  # Of a loss or a weight, as a share of its size.
COARSE_ROUNDING = 0.02  # Of TF32, and of a probe or a count, which one ReLU's flip can move.


def digests(programs: Programs, probes: Iterable[str]) -> dict[str, str]:
    """Those of training and of each probe, with that of the libraries which traced them."""
    task, train = programs.task, programs.task.source.train
    found = {name: digest(programs.probe(name)) for name in probes}
    guessing = f"{task.criterion.guessing or 0:.4g}"  # Its last digits depend on the machine.
    on_host = task.rows(0, range(BLOCK)), train.mean, train.std, guessing
    traced = task.initializer, task.sampler, programs.update, programs.evaluate
    found["training"] = digest([*traced, *on_host])
    libraries = [versions(), platform.machine(), jax.default_backend(), cpu.active_rewrites()]
    found["libraries"] = digest(libraries)
    return {part: LOCAL if text.startswith(LOCAL) else text for part, text in found.items()}


def computes_the_same(folder: Folder, programs: Programs, probes: Iterable[str]) -> bool:
    """Whether the folder's training, and these of its probes, are what the programs compute."""
    now = digests(programs, probes := list(probes))
    parts = [part for part, text in now.items() if part != "libraries" and text != LOCAL]
    for stored in folder.manifest.get("code", []):
        equal = all(stored.get(part) == now[part] for part in parts)
        if equal and LOCAL not in now.values():
            return True
        if not equal and stored["libraries"] == now["libraries"]:
            return False
    return _reproduces(folder, programs, probes)


def _reproduces(folder: Folder, programs: Programs, probes: list[str]) -> bool:
    """Starts afresh, and again from a few stored states, and compares all that is measured."""
    configs = [c.set(probes={name: c.probes[name] for name in probes}) for c in folder.configs]
    trainer = Trainer(configs, programs, jax.local_devices()[0])
    if set(folder.state_tracks) != set(trainer.names):
        return False
    steps, manifest = folder.read_track(trainer.names[0], "steps"), folder.manifest
    stopped_at = manifest["step"] if manifest["checkpoint"] and not manifest["done"] else np.inf
    stretch = int(np.clip(configs[0].train.log_every + 1, STRETCH, MAX_STRETCH))
    for index in sorted({0, len(steps) // 2, max(len(steps) - 2, 0), len(steps) - 1}):
        if index:
            saved = {
                n: folder.open_track(n, "values")[index].read().result() for n in trainer.names
            }
            trainer.restore(int(steps[index]), saved)
        for _ in trainer.chunks(until=min(trainer.step + stretch, stopped_at)):
            pass
        if not _agree(folder, trainer.collect().tracks()):
            return False
    if trainer.step != stopped_at:
        return True
    # A run that was stopped early has few losses, and its checkpoint is the best witness.
    again, saved = trainer.checkpoint(), folder.restore(trainer.names)
    return all(_is_rounding(folder, saved[name], again[name]) for name in trainer.names)


def _agree(folder: Folder, tracks: dict[str, Track]) -> bool:
    for name in tracks.keys() & folder.manifest["tracks"]:
        (steps, values, _), prefix = tracks[name], name.partition("/")[0] + "/"
        if list(values.shape[2:]) != list(folder.manifest["tracks"][name]["shape"]):
            return False
        _, ours, theirs = np.intersect1d(steps, folder.read_track(name, "steps"), True, True)
        stored = folder.open_track(name, "values").oindex[theirs].read().result()
        if prefix in (WEIGHTS, OPTIMIZER) or name.endswith(("train/loss", "test/loss")):
            if not _is_rounding(folder, stored, values[ours]):
                return False
            continue
        # A residual or a difference may be only the rounding of the probe's other results.
        others = [t.values.ravel() for key, t in tracks.items() if key.startswith(prefix)]
        largest = max((_size(x) for x in others if x.dtype.kind == "f"), default=0)
        stored = stored.astype(float)
        with np.errstate(invalid="ignore"):
            gap = np.abs(stored - values[ours].reshape(stored.shape))
        if (gap > COARSE_ROUNDING * _size(stored) + 1e-3 * largest + 1e-7).any():
            return False
    return True


def _is_rounding(folder: Folder, stored: np.ndarray, again: Any) -> bool:
    """Whether losses or weights differ by no more than rounding, and are finite alike."""
    is_float32 = folder.configs[0].train.precision == "float32"
    stored, again = np.array(stored, float), np.array(again, float).reshape(stored.shape)
    allowed = (ROUNDING if is_float32 else COARSE_ROUNDING) * _size(stored)
    stored, again = (np.where(np.isfinite(x), x, 1e300) for x in (stored, again))
    return bool((np.abs(stored - again) <= allowed + 1e-7).all())


def _size(values: np.ndarray) -> Any:
    """The largest finite magnitude along the last axis."""
    return np.abs(values).max(-1, where=np.isfinite(values), initial=0, keepdims=True)

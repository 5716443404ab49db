"""Whether a stored run was trained by code that computes what today's code does.

A folder keeps the digests of its traced programs. Equal digests mean the same computation. Other
digests from the same libraries mean an edit. Where the libraries have changed too, or the folder
is of format 1 or 2, a few stored steps are taken again, and agreement to rounding decides.
"""

import functools
import platform
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from research import cpu
from research.data.batches import Split
from research.store.folder import Folder
from research.store.records import OPTIMIZER, WEIGHTS, Track
from research.tracing.layers import leaf_paths
from research.tracing.program import LOCAL, digest, portable
from research.training.loops import BLOCK
from research.training.programs import Programs
from research.training.provenance import versions
from research.training.step import State
from research.training.trainer import Trainer, state_names

PARTIAL = " and Python"  # Ends the digest of a program that calls back into it.
STATES = 21  # The most stored states that are tried.
STRETCH = 5  # Steps that are taken again from a stored state. Training amplifies rounding.
MAX_STRETCH = 200  # The same, where the loss was logged so rarely that it takes more to see one.
ROUNDING = 2e-4  # Of a loss or a weight, as a share of its size.
COARSE_ROUNDING = 0.02  # Of TF32, and of a probe or a count, which one ReLU's flip can move.


def digests(programs: Programs, probes: Iterable[str]) -> dict[str, str]:
    """Those of training and of each probe, with that of the libraries which traced them."""
    task, train = programs.task, programs.task.source.train
    found = {name: digest(programs.probe(name)) for name in probes}
    guessing = f"{task.criterion.guessing or 0:.4g}"  # Its last digits depend on the machine.
    on_host: tuple[Any, ...] = task.rows(0, range(BLOCK)), train.mean, train.std, guessing
    on_host += (jax.config.values["jax_threefry_partitionable"],)  # No trace shows it.
    traced = task.initializer, task.sampler, programs.update, programs.evaluate
    found["training"] = digest([*traced, *on_host])
    libraries = [versions(), platform.machine(), jax.default_backend(), cpu.active_rewrites()]
    found["libraries"] = digest(libraries)
    return {part: portable(text) + PARTIAL * (LOCAL in text) for part, text in found.items()}


def is_partial(found: dict[str, str]) -> bool:
    """Whether some code is hidden from these digests, so that equal ones prove nothing."""
    return any(text.endswith(PARTIAL) for text in found.values())


def computes_the_same(folder: Folder, programs: Programs, probes: Iterable[str]) -> bool:
    """Whether the folder's training, and these of its probes, are what the programs compute."""
    now = digests(programs, probes := list(probes))
    for stored in folder.manifest.get("code", []):
        equal = all(stored.get(part) == now[part] for part in now if part != "libraries")
        if equal and not is_partial(now):
            return True
        if not equal and stored["libraries"] == now["libraries"]:
            return False
    return _reproduces(folder, programs, probes)


def name_of_code(programs: Programs, probes: Iterable[str]) -> dict[str, str]:
    """What a folder keeps. Where no digest can tell two versions apart, their first losses do."""
    found = digests(programs, probes)
    if found["training"].endswith(PARTIAL):
        config = programs.config.set(probes={}, log_every=1)
        trainer = Trainer([config], programs, jax.local_devices()[0])
        for _ in trainer.chunks(until=2):
            pass
        losses = trainer.collect().tracks()["train/loss"].values
        found["losses"] = " ".join(f"{loss:.4g}" for loss in losses.ravel())
    return found


def _reproduces(folder: Folder, programs: Programs, probes: list[str]) -> bool:
    """Starts afresh, and again from some stored states, and compares all that is measured."""
    configs = [c.set(probes={name: c.probes[name] for name in probes}) for c in folder.configs]
    trainer = Trainer(configs, programs, jax.local_devices()[0])
    if set(folder.state_tracks) != set(trainer.names):
        return False
    adrift = functools.cache(functools.partial(_adrift, programs, trainer.state, trainer.train))
    return all(name.startswith(adrift()) for name in _differences(folder, trainer))


def _differences(folder: Folder, trainer: Trainer) -> Iterator[str]:
    """The name of each track that comes out otherwise than it was stored."""
    steps, manifest = folder.read_track(trainer.names[0], "steps"), folder.manifest
    stopped_at = manifest["step"] if manifest["checkpoint"] and not manifest["done"] else np.inf
    stretch = int(np.clip(trainer.config.train.log_every + 1, STRETCH, MAX_STRETCH))
    is_unseeded = isinstance(initializer := trainer.programs.task.initializer, str)
    for index in np.unique(np.linspace(0, len(steps) - 1, STATES).round().astype(int)):
        if index or (is_unseeded and initializer != LOCAL):
            saved = {
                n: folder.open_track(n, "values")[index].read().result() for n in trainer.names
            }
            trainer.restore(int(steps[index]), saved)
        for _ in trainer.chunks(until=min(trainer.step + stretch, stopped_at)):
            pass
        tracks = trainer.collect().tracks()
        yield from (n for n in tracks.keys() & manifest["tracks"] if not _agrees(folder, n, tracks))
    if (
        trainer.step == stopped_at
    ):  # It may have few losses, and its checkpoint is the best witness.
        again, saved = trainer.checkpoint(), folder.restore(trainer.names)
        yield from (n for n in trainer.names if not _is_rounding(folder, saved[n], again[n]))


def _adrift(programs: Programs, states: State, train: Split) -> tuple[str, ...]:
    """How the names of the tracks begin that rounding alone decides.

    A bias before a BatchNorm, or that of attention's keys, has no effect on the loss. Its gradient
    is rounding, which Adam turns into full steps, and the norm's running mean follows it.
    """
    task, (params, state, _) = programs.task, jax.tree.map(lambda x: x[0], states)

    def loss(params: Any, state: Any, train: Split) -> Any:
        rows = jax.tree.map(lambda rows: rows[0], task.rows(0, range(1)))
        return task.forward(params, state, task.batch(train, rows, 0, 0), jax.random.key(0))[0]

    gradient = jax.jit(jax.grad(loss))(params, state, train)
    sizes = np.array([np.abs(leaf).max() for leaf in jax.tree.leaves(gradient)])
    idle = [
        path for path, x in zip(leaf_paths(params), sizes, strict=True) if x < 1e-5 * max(sizes)
    ]
    endings = [f"/{path}" for path in (*idle, *(p for p in state if idle and p.endswith("mean")))]
    found = [name for name in state_names(states) if name.endswith(tuple(endings))]
    return (*found, "test/") if len(endings) > len(idle) else tuple(found)


def _agrees(folder: Folder, name: str, tracks: dict[str, Track]) -> bool:
    (steps, values, _), prefix = tracks[name], name.partition("/")[0] + "/"
    if list(values.shape[2:]) != list(folder.manifest["tracks"][name]["shape"]):
        return False
    _, ours, theirs = np.intersect1d(steps, folder.read_track(name, "steps"), True, True)
    stored = folder.open_track(name, "values").oindex[theirs].read().result().astype(float)
    if prefix in (WEIGHTS, OPTIMIZER) or name.endswith(("train/loss", "test/loss")):
        return _is_rounding(folder, stored, values[ours])
    # A residual or a difference may be only the rounding of the probe's other results.
    others = [track.values.ravel() for key, track in tracks.items() if key.startswith(prefix)]
    largest = max((_size(x) for x in others if x.dtype.kind == "f"), default=0)
    with np.errstate(invalid="ignore"):
        gap = np.abs(stored - values[ours].reshape(stored.shape))
    return not (gap > COARSE_ROUNDING * _size(stored) + 1e-3 * largest + 1e-7).any()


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

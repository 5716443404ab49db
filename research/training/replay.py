"""Probes a stored run at its saved steps, without training again."""

import os
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import numpy as np
from jaxtyping import PyTree, Scalar

from research.config import RECORDED, SURFACE_OPTIONS, ProbeOptions, full_path
from research.errors import InputError, lookup, unknown
from research.measurements import PROBES
from research.probes.surface import Surface, loss_surface
from research.probes.trajectory_plane import trajectory_plane
from research.registry import code_digest
from research.store.records import Track
from research.store.runs import Run
from research.store.trajectory import Trajectory
from research.training.plan import Planner
from research.training.programs import Programs, batch_source
from research.training.step import DIRECTIONS, NOISE, Batch, Step
from research.training.trainer import Trainer

Results = dict[str, tuple[tuple[str, ...], Any]]  # Each result's axes and values.


class Replay(Sequence[Step]):
    """A stored run's saved steps, each with its own weights, batch, noise and next update.

    >>> step = research.replay(run)[-1]  # doctest: +SKIP
    >>> research.sharpness(step.loss, step.params, top_k=5)  # doctest: +SKIP
    """

    def __init__(self, run: Run, planner: Planner) -> None:
        if run.config.model.name == RECORDED:
            raise InputError(
                f"{run.path.name} was recorded from your own loop, whose model and batches are "
                "not stored. Give the probe to the recorder, or call it on run.weights."
            )
        planned, stored = planner.plan_one(run.config), run.folder.manifest
        # Format 1 digested the user's code in another way, which cannot be compared.
        same_code = stored["format"] == 1 or stored["code_digest"] == planned.code_digest
        if not same_code or run.data.digest != planned.source.dataset.digest:
            raise InputError(
                f"The data, or your own code, has changed since {run.path.name} was trained. "
                "Put it back, or train again."
            )
        self.run, self.task = run, planned.task
        splits = planned.source.splits(jax.local_devices()[0])
        self._trainer = Trainer([run.config], Programs(self.task), *splits)
        names = run.folder.state_tracks
        self._saved = {name: Trajectory(run.folder, name, run.member, run.step) for name in names}
        self.steps = self._saved[names[0]].steps if names else np.zeros(0, int)

    def __len__(self) -> int:
        return len(self.steps)

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> list[Step]: ...
    def __getitem__(self, index: int | slice) -> Step | list[Step]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        trainer = self._go_to(index)
        state, feed = jax.tree.map(lambda x: x[0], (trainer.state, trainer.feed()))
        batch_at = batch_source(self.task, feed, trainer.train, trainer.step)
        return Step(self.task, feed.member, state, trainer.step, batch_at)

    def examples(self, count: int) -> Batch:
        """The first training examples, scaled and not augmented."""
        return self.task.batch(self._trainer.train, slice(count))

    def probe(self, name: str, **options: Any) -> None:
        """Stores a probe's series at the saved steps where training did not take it.

        `options` may set `surface_points` and `surface_examples`. A second call does nothing,
        unless they or the probe's code have changed; its results then replace the first's.
        """
        part = lookup("probe", name, ALL_PROBES)
        folder, member = self.run.folder, self.run.member
        for path in map(full_path, options):
            if path not in SURFACE_OPTIONS:
                raise unknown("option of a stored run's probe", path, SURFACE_OPTIONS)
        chosen = self.run.config.set(options).probe_options
        is_users = name in PROBES and PROBES.is_users(name)
        stamp = code_digest(part) if is_users else repr(chosen) if name in SUMMARIES else ""
        if folder.stamp(name, member) != stamp and len(self):
            tracks = self._summarize(name, chosen) if name in SUMMARIES else self._each_step(name)
            folder.set_for_member(name, member, stamp, tracks)

    def _each_step(self, name: str) -> dict[str, Track]:
        folder = self.run.folder
        shared = (key for key in folder.manifest["tracks"] if "@" not in key)
        taken = next((key for key in shared if key.startswith(f"{name}/")), None)
        done = folder.read_track(taken, "steps") if taken else np.zeros(0)
        for index in np.flatnonzero(~np.isin(self.steps, done)).tolist():
            self._go_to(index).probe(name)
        return self._trainer.collect().tracks()

    def _summarize(self, name: str, options: ProbeOptions) -> dict[str, Track]:
        if self.run.status != "finished":
            return {}
        with jax.default_matmul_precision(self.run.config.train.precision):
            results = SUMMARIES[name](self, options)
        return {
            f"{name}/{key}": Track(self.steps[-1:], np.asarray(values)[None, None], dims)
            for key, (dims, values) in results.items()
        }

    def _go_to(self, index: int) -> Trainer:
        arrays = {name: saved[index][None] for name, saved in self._saved.items()}
        self._trainer.restore(int(self.steps[index]), arrays)
        return self._trainer


def replay(run: Run, data_dir: str | os.PathLike[str] | None = None) -> Replay:
    return Replay(run, Planner(data_dir))


def surface(replay: Replay, options: ProbeOptions) -> Results:
    """A random plane through the last weights, in evaluation mode."""
    last, model = replay[-1], replay.run.config.model
    found = loss_surface(
        replay.task.evaluation_loss(last.state.statistics),
        last.params,
        last.member.key(DIRECTIONS),
        batch=replay.examples(options.surface_examples),
        chunk_size=replay.task.batch_size if model.conv or model.name else None,
        points=options.surface_points,
    )
    return _grid(found)


def trajectory(replay: Replay, options: ProbeOptions) -> Results:
    """The plane of the saved weights' principal components, in training mode.

    Running statistics belong to one state, and would be wrong elsewhere on the plane.
    """
    last = replay[-1]

    def loss(params: PyTree, batch: Batch) -> Scalar:
        key = last.member.key(NOISE)
        return replay.task.forward(params, last.state.statistics, batch, key)[0].mean()

    found = trajectory_plane(
        loss,
        _Parameters(replay),
        batch=replay.examples(options.surface_examples),
        chunk_size=replay.task.batch_size,
        points=max(3, options.surface_points // 2 | 1),
        loss_every=-(-len(replay) // 100),
    )
    shown = np.asarray(found.path_index)
    return {
        **_grid(found.surface),
        "explained": (("component",), found.explained),
        "path": (("state", "component"), found.path[shown]),
        "path_loss": (("state",), found.path_loss),
        "path_step": (("state",), replay.steps[shown]),
    }


def _grid(found: Surface) -> Results:
    axes = {"x": (("column",), found.x), "y": (("row",), found.y)}
    return {"loss": (("row", "column"), found.loss), "masked": ((), found.masked), **axes}


class _Parameters(Sequence[Any]):
    def __init__(self, replay: Replay) -> None:
        self._replay = replay

    def __len__(self) -> int:
        return len(self._replay)

    def __getitem__(self, index: Any) -> PyTree:
        return self._replay[index].params


# Probes of a whole run, which can only be taken afterwards. They are stored at its last step.
SUMMARIES: dict[str, Callable[[Replay, ProbeOptions], Results]] = {
    "surface": surface,
    "trajectory": trajectory,
}
ALL_PROBES = ChainMap[str, Any](SUMMARIES, PROBES)

"""Probes a stored run at its saved steps, without training again."""

import os
from collections import ChainMap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, overload

import jax
import numpy as np
from jaxtyping import PyTree, Scalar

from research.errors import InputError, lookup
from research.measurements import PROBES
from research.plan import Planner
from research.probes.surface import Surface, loss_surface
from research.probes.trajectory_plane import trajectory_plane
from research.programs import Programs, batch_source
from research.records import OPTIMIZER, WEIGHTS, Track
from research.step import DIRECTIONS, NOISE, Batch, Step
from research.store.runs import Run
from research.store.trajectory import Trajectory
from research.train import Trainer

Results = dict[str, tuple[tuple[str, ...], Any]]  # Each result's axes and values.


class Replay(Sequence[Step]):
    """A stored run's saved steps, each with its own weights, batch, noise and next update.

    >>> step = research.replay(run)[-1]  # doctest: +SKIP
    >>> research.sharpness(step.loss, step.params, top_k=5)  # doctest: +SKIP
    """

    def __init__(self, run: Run, planner: Planner) -> None:
        (planned,) = planner.plan([run.config])
        if planned.identity != run.folder.identities()[run.member]:
            raise InputError(
                f"The data, or your own code, has changed since {run.path.name} was trained. "
                "Put it back, or train again."
            )
        self.run, self.task = run, planned.task
        splits = planned.source.splits(jax.local_devices()[0])
        self._trainer = Trainer([run.config], Programs(self.task), *splits)
        tracks = run.folder.manifest["tracks"]
        names = [name for name in tracks if name.startswith((WEIGHTS, OPTIMIZER))]
        self._saved = {name: Trajectory(run.folder, name, run.member) for name in names}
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

    def probe(self, name: str) -> None:
        """Adds a probe's series to the stored run, at the saved steps that do not have it yet."""
        lookup("probe", name, ALL_PROBES)
        known = next((key for key in self.run.series_names if key.startswith(f"{name}/")), None)
        done = self.run.series(known).step if known else []
        wanted = np.flatnonzero(~np.isin(self.steps, done))
        if name in PROBES and len(wanted):
            for index in wanted.tolist():
                self._go_to(index).probe(name)
            tracks = self._trainer.collect().tracks()
        elif len(self) - 1 in wanted and self.run.status == "finished":
            with jax.default_matmul_precision(self.run.config.train.precision):
                results = SUMMARIES[name](self)
            tracks = {
                f"{name}/{key}": Track(self.steps[-1:], np.asarray(values)[None, None], dims)
                for key, (dims, values) in results.items()
            }
        else:
            return
        self.run.folder.add_for_member(self.run.member, tracks)

    def _go_to(self, index: int) -> Trainer:
        arrays = {name: saved[index][None] for name, saved in self._saved.items()}
        self._trainer.restore(int(self.steps[index]), arrays)
        return self._trainer


def replay(run: Run, data_dir: str | os.PathLike[str] | None = None) -> Replay:
    return Replay(run, Planner(Path(data_dir) if data_dir else None))


def surface(replay: Replay) -> Results:
    """A random plane through the last weights, in evaluation mode."""
    last, options = replay[-1], replay.run.config.probe_options
    found = loss_surface(
        replay.task.evaluation_loss(last.state.statistics),
        last.params,
        last.member.key(DIRECTIONS),
        batch=replay.examples(options.surface_examples),
        chunk_size=replay.task.batch_size if replay.run.config.model.conv else None,
        points=options.surface_points,
    )
    return _grid(found)


def trajectory(replay: Replay) -> Results:
    """The plane of the saved weights' principal components, in training mode.

    Running statistics belong to one state, and would be wrong elsewhere on the plane.
    """
    last, options = replay[-1], replay.run.config.probe_options

    def loss(params: PyTree, batch: Batch) -> Scalar:
        network = replay.task.network(params, last.state.statistics)
        outputs = network(batch[0], last.member.key(NOISE))
        return replay.task.criterion.per_example(outputs, batch[1]).mean()

    found = trajectory_plane(
        loss,
        _Parameters(replay),
        batch=replay.examples(options.surface_examples),
        chunk_size=replay.task.batch_size,
        points=options.surface_points // 2 | 1,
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
SUMMARIES: dict[str, Callable[[Replay], Results]] = {"surface": surface, "trajectory": trajectory}
ALL_PROBES = ChainMap[str, Any](SUMMARIES, PROBES)

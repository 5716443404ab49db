"""Probes a stored run at its saved steps, without training again."""

import os
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree, Scalar

from research.config import RECORDED, SURFACE_OPTIONS, ProbeOptions, full_path
from research.errors import InputError, lookup, unknown
from research.measurements import PROBES
from research.probes.chunks import BatchSize
from research.probes.surface import loss_surface
from research.probes.trajectory_plane import trajectory_plane
from research.store.records import WEIGHTS, Track
from research.store.runs import Run
from research.store.trajectory import Trajectory
from research.tracing.program import digest, trace
from research.training.identity import computes_the_same
from research.training.loops import batch_source
from research.training.plan import Planner
from research.training.step import Step, view_step
from research.training.task import DATA, DIRECTIONS, NOISE, stream
from research.training.trainer import Trainer

# The axes of each result of a summary.
_AXES = {
    "loss": ("row", "column"),
    "x": ("column",),
    "y": ("row",),
    "explained": ("component",),
    "path": ("state", "component"),
    "path_loss": ("state",),
    "path_step": ("state",),
}


class Replay(Sequence[Step]):
    """A stored run's saved steps, each with its own weights, batch, noise and next update.

    >>> step = research.replay(run)[-1]  # doctest: +SKIP
    >>> research.sharpness(step.loss, step.params, top_k=5)  # doctest: +SKIP

    Attributes:
      run: The stored run.
      task: What it trained.
      steps: The number of each saved step.
    """

    def __init__(self, run: Run, planner: Planner) -> None:
        if run.config.model.name == RECORDED:
            raise InputError(
                f"{run.path.name} was recorded from your own loop, whose model and batches are "
                "not stored. Give the probe to the recorder, or call it on run.weights."
            )
        # A probe that training took need not be registered now.
        config = run.config.set(probes={n: k for n, k in run.config.probes.items() if n in PROBES})
        if run.folder.manifest["format"] < 3:  # These could not state what their data means.
            config = config.set(
                targets="classes" if run.data.class_frequencies else "numbers",
                inputs="images" if len(run.data.input_shape) == 3 else "auto",
            )
        self.run, self._programs = run, planner.plan_one(config).programs
        self.task = self._programs.task
        self._check_code()
        self._trainer = Trainer([config], self._programs, jax.local_devices()[0])
        names = run.folder.state_tracks
        self._saved = {name: Trajectory(run.folder, name, run.member, run.step) for name in names}
        self.steps = self._saved[names[0]].steps if names else np.zeros(0, int)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        trainer = self._go_to(index)
        state, feed = jax.tree.map(lambda x: x[0], (trainer.state, trainer.feed()))
        batch_at = batch_source(trainer.options, feed, trainer.batch, trainer.train, trainer.step)
        batches = [batch_at(trainer.step), batch_at(trainer.step + 1)]
        return view_step(self.run.config, self.task, feed.settings, state, trainer.step, batches)

    def examples(self, count: int) -> PyTree:
        """The first training examples, scaled and not augmented, or a draw of generated data."""
        if not self.task.source.dataset.draw:
            return self.task.source.batch(self._trainer.train, slice(count))
        drawn = self.task.source.draw(stream(0, DATA), count, self.run.step)
        if any(x.shape[:1] not in ((), (count,)) for x in jax.tree.leaves(drawn)):
            raise InputError("This probe cuts a batch up, so draw its examples on the first axis.")
        return drawn

    def loss(self, training: bool) -> Callable[[PyTree, PyTree], Scalar]:
        """`loss(params, batch)` for one example, with the last statistics and fixed noise."""
        key = stream(self.run.config.seed, NOISE)
        statistics = {path: self._saved[WEIGHTS + path][-1] for path in self.task.shapes[1]}

        def loss(params: PyTree, batch: PyTree) -> Scalar:
            value = self.task.loss(params, statistics, batch, key, training)[0]
            return value / len(jax.tree.leaves(batch)[0]) if self.task.criterion.summed else value

        return loss

    def probe(self, name: str, **options: Any) -> None:
        """Stores a probe's series at the saved steps where training did not take it.

        `options` may set `surface_points` and `surface_examples`. A second call does nothing,
        unless they or the probe's code have changed; its results then replace the first's.
        """
        lookup("probe", name, ALL_PROBES)
        for path in map(full_path, options):
            if path not in SURFACE_OPTIONS:
                raise unknown("option of a stored run's probe", path, SURFACE_OPTIONS)
        if name in self.run.config.probes:
            self._check_code(name)
        if name in SUMMARIES and self.run.status == "finished":
            self._summarize(name, self.run.config.set(options).probe_options)
        elif name in PROBES and len(self):
            stamp = digest(self._programs.probe(name))
            self.run.folder.set_for_member(
                name, self.run.member, stamp, lambda: self._each_step(name)
            )

    def _check_code(self, *probes: str) -> None:
        folder, data = self.run.folder, self.task.source.dataset
        if self.run.data.digest != data.digest or (
            folder.manifest["segments"] and not computes_the_same(folder, self._programs, probes)
        ):
            raise InputError(
                f"The data, or what the code computes, has changed since {self.run.path.name} was "
                "trained. Put it back, or train again."
            )

    def _each_step(self, name: str) -> dict[str, Track]:
        folder = self.run.folder
        shared = (key for key in folder.manifest["tracks"] if "@" not in key)
        taken = next((key for key in shared if key.startswith(f"{name}/")), None)
        done = folder.read_track(taken, "steps") if taken else np.zeros(0)
        for index in np.flatnonzero(~np.isin(self.steps, done)).tolist():
            self._go_to(index).probe(name)
        return self._trainer.collect().tracks()

    def _summarize(self, name: str, options: ProbeOptions) -> None:
        def measure() -> dict[str, Track]:
            found = SUMMARIES[name](self, _Parameters(self), options)
            stacked = {key: np.asarray(x)[None, None] for key, x in found.items()}
            last = self.steps[-1:]
            return {f"{name}/{k}": Track(last, x, _AXES.get(k, ())) for k, x in stacked.items()}

        with jax.default_matmul_precision(self.run.config.train.precision):
            # Its trace on two states stands for its code, and for the options.
            ends = [_Parameters(self)[index] for index in (0, -1)]
            traced = trace(lambda: SUMMARIES[name](self, ends, options), derivatives=False)
            self.run.folder.set_for_member(name, self.run.member, traced.code.digest, measure)

    def _go_to(self, index: int) -> Trainer:
        arrays = {name: saved[index] for name, saved in self._saved.items()}
        self._trainer.restore(int(self.steps[index]), arrays)
        return self._trainer


def replay(run: Run, data_dir: str | os.PathLike[str] | None = None) -> Replay:
    """Opens a stored run as the sequence of its saved steps. Its code and data must be at hand."""
    return Replay(run, Planner(data_dir))


def surface(replay: Replay, states: Sequence[PyTree], options: ProbeOptions) -> dict[str, Any]:
    """A random plane through the last weights, in evaluation mode."""
    task = replay.task
    # Dense layers are fastest on all examples at once, and feature maps in the cache.
    is_dense = task.multiplications <= task.batch_size * task.parameters
    found = loss_surface(
        replay.loss(training=False),
        states[-1],
        stream(replay.run.config.seed, DIRECTIONS),
        batch=replay.examples(options.surface_examples),
        chunk_size=None if is_dense and task.criterion.by_example else BatchSize(task.batch_size),
        points=options.surface_points,
    )
    return found._asdict()


def trajectory(replay: Replay, states: Sequence[PyTree], options: ProbeOptions) -> dict[str, Any]:
    """The plane of the saved weights' principal components, in training mode.

    Running statistics belong to one state, and would be wrong elsewhere on the plane.
    """
    found = trajectory_plane(
        replay.loss(training=True),
        states,
        batch=replay.examples(options.surface_examples),
        chunk_size=BatchSize(replay.task.batch_size),
        points=max(3, options.surface_points // 2 | 1),
        loss_every=-(-len(states) // 100),
    )
    return {
        **found.surface._asdict(),
        "explained": found.explained,
        "path": found.path[found.path_index],
        "path_loss": found.path_loss,
        "path_step": jnp.asarray(replay.steps)[found.path_index],
    }


class _Parameters(Sequence[Any]):
    def __init__(self, replay: Replay) -> None:
        self._replay = replay

    def __len__(self) -> int:
        return len(self._replay)

    def __getitem__(self, index: Any) -> PyTree:
        return self._replay[index].params


# Probes of a whole run, which can only be taken once it is stored. They are kept at its last step.
SUMMARIES = {"surface": surface, "trajectory": trajectory}
ALL_PROBES = ChainMap[str, Any](SUMMARIES, PROBES)

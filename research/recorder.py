"""Lets the user's own training loop write the store that a launch writes.

The recorder is a guest in a long job. It refuses bad input at once, but no failure of its own
reaches the loop: that becomes a warning, and the recorder goes on with what it still can do.
"""

import contextlib
import dataclasses
import functools
import os
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from research.config import RECORDED, RunConfig
from research.errors import InputError, explain, is_out_of_room, lookup
from research.launching.findings import findings
from research.measurements import PROBES
from research.objective import parameters
from research.store import workdir as store
from research.store.folder import Folder, check_path, exclusive
from research.store.loop_writer import LOSS, LoopWriter
from research.store.records import WEIGHTS
from research.store.runs import CHANCE_MARGIN, DataFacts, Run
from research.store.tracking import Board, OnRecord, Tracker
from research.tracing.layers import Layers, layer_groups, leaf_paths
from research.training.live_loss import LiveLoss, Moment, evaluate
from research.training.logged import Names, own_copy
from research.training.loop_probes import LoopProbes, has_moved
from research.training.provenance import provenance

PATIENCE_SECONDS = 60  # For another recorder that is drawing the same report.


class Recorder:
    """Records a loop's loss, probes and weights, and writes a report when its block ends.

    ```
    with research.Recorder("runs/mine", loss_fn, probes={"drift": 10}) as recorder:
        for batch in batches:
            recorder.step(model, batch)
            train_step(model, optimizer, batch)
    ```

    Args:
      workdir: The folder for the run and the report. Several loops may share one.
      loss_fn: `loss_fn(model, batch)`, as for any probe.
      optimizer: Your optimizer, so that the diagnosis can tell a step that is too large.
      layers: Regroups the parameters, as for any probe.
      mode: What `loss_fn` runs the model in, "training" or "evaluation". It is stored.
      on_record: `on_record(config, step, values)` is given each step's numbers, from a thread.
      fields: Config fields: `probes`, `log_every`, `weights_every`, `checkpoint_every`,
        `step_sizes`, and those that label the run, such as `tag`, `seed` and `learning_rate`.
    """

    def __init__(
        self,
        workdir: str | os.PathLike[str],
        loss_fn: Callable[..., Any],
        *,
        optimizer: Any = None,
        layers: Layers | None = None,
        mode: str = "training",
        on_record: OnRecord | None = None,
        **fields: Any,
    ) -> None:
        self._config = RunConfig.of_a_loop().set(fields)
        for name in self._config.probes:
            lookup("probe for a recorder", name, PROBES)
        lookup("mode", mode, dict.fromkeys(("training", "evaluation")))
        self._workdir = Path(workdir).expanduser().absolute()  # The loop may change directory.
        self._loss_fn, self._loss = loss_fn, LiveLoss(loss_fn)
        self._stated_layers, self._mode = layers, mode
        self._optimizer = getattr(optimizer, "tx", optimizer)  # As an `nnx.Optimizer` holds it.
        self._is_open, self._number, self._weights_at = False, -1, -1
        self._writer: LoopWriter | None = None  # Of several processes, only the first has one.
        board = Board(self._workdir.resolve().name, self._config.tag or "all runs", 0)
        self._tracker, self._following = Tracker(board, on_record), contextlib.ExitStack()
        self._told: set[Any] = set()
        self._last: tuple[int, Moment]  # The latest step that was recorded, and its number.

    def __enter__(self) -> "Recorder":
        if self._number >= 0:
            raise InputError("A recorder holds one run. Make a new one for the next.")
        check_path(self._workdir)
        try:
            self._workdir.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._workdir).close()
        except OSError as error:
            if not is_out_of_room(error):  # There may be room again before the loop ends.
                cause = f"Cannot write to {self._workdir}: {error.strerror}."
                raise InputError(f"{cause} Choose another folder.") from None
        self._is_open = True
        return self

    def step(self, model: Any, batch: Any) -> None:
        """Call it before each update, with that update's batch. It changes neither."""
        if not self._is_open:
            raise InputError("Use `with research.Recorder(...) as recorder:`, so that it saves.")
        if batch is None:
            raise InputError("recorder.step needs the batch, to pass on to loss_fn(model, batch).")
        number, train = self._number + 1, self._config.train
        # The first step shows whether the loss fits the model, and no training is lost by then.
        with self._guard("record a step") if number else contextlib.nullcontext():
            now, loss = self._loss.take(model, batch, number % train.log_every == 0)
            if number == 0:
                self._begin(now, float(loss))  # type: ignore[arg-type]
            elif self._last[0] == number - 1:
                self._probe(now)
            self._last = number, now
            if loss is not None:
                self._add(number, {LOSS: loss})
        self._number = number
        self._tell_if_missed()
        # The length of the loop is not known, so by default the gaps double.
        every = train.weights_every
        if number & (number - 1) == 0 if every is None else number % (every or 2**62) == 0:
            self._add_weights()
        if self._writer:
            self._writer.step = number
            if train.checkpoint_every and number % train.checkpoint_every == 0:
                self._writer.save()

    def log(self, values: Mapping[str, Any]) -> None:
        """Adds numbers of your own to the current step, as in `{"test/accuracy": 0.9}`.

        A bad name raises `InputError`, once the other numbers have been added. So does a bad value
        at step 0. Later, when there is training to lose, that is left out with a warning.
        """
        if self._number < 0 or not self._is_open:
            raise InputError("Call recorder.log after recorder.step, inside the `with` block.")
        tracks, refusals = {}, []
        for name, value in values.items():
            with self._guard(f"log {name!r:.60}"):
                track = None
                try:
                    track = self._names.track_for(name)
                    tracks[track] = own_copy(name, value)
                except InputError as refusal:
                    if track and self._number:
                        raise
                    refusals.append(refusal)
        if self._writer:
            self._writer.add(self._number, tracks)
        if refusals:
            raise refusals[0]

    @property
    def run(self) -> Run:
        """What has been recorded so far."""
        if self._number < 0:
            raise InputError("Nothing is recorded yet. Call recorder.step first.")
        if self._writer and self._is_open:
            self._writer.save()
        return Run(Folder(self._path), 0)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._is_open = False
        if self._number < 0:
            return
        try:
            if error is None:
                self._finish()
            if error is None or not self._is_shared:  # The other processes may not have stopped.
                self._add_weights()
        finally:
            self._close(error)
        if error is not None:
            return
        with self._guard("diagnose the run"):
            self._judge()
        if self._is_shared:
            with self._guard("wait for the other processes"):
                from research.store.checkpoint import wait_for_all_hosts

                wait_for_all_hosts(self._path.name)  # So that `run` is whole in each of them.
        if self._writer:
            with self._guard("draw the report"):
                from research.launching import reporting  # Its libraries take seconds to import.

                self._enlist(PATIENCE_SECONDS)
                reporting.analyze(self._workdir, patience=PATIENCE_SECONDS)

    def _finish(self) -> None:
        number, last = self._last
        self._probe(None)
        with self._guard("record the last step"):
            if number % self._config.train.log_every:
                self._add(number, {LOSS: np.array(evaluate(last, last.params))})
            self._loss.check(last)
        self._tell_if_missed()

    def _tell_if_missed(self) -> None:
        if self._loss.missed:
            self._tell(
                f"loss_fn reads something that changed unnoticed before step {self._number}, so "
                "the latest losses may be those of its old value. Pass such a value in the batch.",
                once="missed",
            )

    def _begin(self, now: Moment, first_loss: float) -> None:
        paths = leaf_paths(now.params)
        groups = layer_groups(now.loss, now.params, self._stated_layers)
        self._layers = {name: [paths[leaf] for leaf in leaves] for name, leaves in groups.items()}
        self._names = Names(self._config.probes, paths)
        self._first = now
        arrays = [x for x in jax.tree.leaves(now.batch) if np.ndim(x)]
        sizes = [len(x) for x in arrays if (x.shape, x.dtype) != ((2,), np.uint32)]  # Not a key.
        size = self._config.train.batch_size or max(sizes, key=sizes.count, default=1)
        self._config = self._config.set(batch_size=size)
        self._probes = LoopProbes(self._config, self._layers, self._loss_fn)

        devices = sorted({d for x in jax.tree.leaves(now) for d in x.devices()}, key=lambda d: d.id)
        processes = {device.process_index for device in devices}
        self._is_shared = len(processes) == jax.process_count() > 1
        identity = np.frombuffer(uuid.uuid4().bytes, np.uint8)  # No two loops are the same run.
        if self._is_shared:
            with jax.set_mesh(None):
                identity = multihost_utils.broadcast_one_to_all(identity).astype(np.uint8)
        self._path = self._workdir / f"{RECORDED}-{identity.tobytes().hex()[:10]}"
        if jax.process_index() > min(processes):
            return
        # The loss and the probes lift 16-bit arithmetic to float32.
        stated = jax.config.values["jax_default_matmul_precision"]
        create = functools.partial(
            Folder.create,
            self._path,
            [self._config.set(steps=1)],
            data=DataFacts("your own", "", "", 0, [], None, first_loss, [])._asdict(),
            layers=list(groups),
            conditions={
                "mode": self._mode,
                "precision": stated
                or str(jnp.result_type(jnp.float32, *jax.tree.leaves(now.params))),
            },
            provenance=[provenance(devices, 0)],
            journal=0,
        )
        self._writer = LoopWriter(
            create, self._progress, lambda: self._guard("save"), self._tracker.add
        )
        self._following.enter_context(
            self._tracker.following(self._path, [self._config], [*groups])
        )
        with contextlib.suppress(OSError, InputError):  # It is done again when the loop ends.
            self._enlist(patience=0)

    def _enlist(self, patience: float) -> None:
        """Makes this run one of those that the work directory's report shows."""
        assert self._writer
        folder = self._writer.folder()
        with exclusive(self._workdir, patience):
            store.record_loop(self._workdir, folder, is_done=not self._is_open)

    def _progress(self, step: int) -> dict[str, Any]:
        return {"step": step, "configs": [dataclasses.asdict(self._config.set(steps=max(step, 1)))]}

    def _probe(self, following: Moment | None) -> None:
        """Probes the latest step, now that its update is known. The last step has none."""
        number, now = self._last
        for name in self._probes.due(number, is_last=following is None):
            with self._guard(f"take the probe {name}"):
                found = self._probes.take(name, number, now, following, self._loss.version)
                dims = {f"{name}/{k}": self._probes.axes[name][k] for k in found}
                self._add(number, {f"{name}/{key}": value for key, value in found.items()}, dims)

    def _add_weights(self) -> None:
        number, now = self._last
        if number > self._weights_at:
            self._weights_at = number
            with self._guard("save the weights"):
                names = [WEIGHTS + path for path in leaf_paths(now.params)]
                self._add(number, dict(zip(names, jax.tree.leaves(now.params), strict=True)))

    def _add(self, number: int, tracks: dict[str, Any], dims: Any = None) -> None:
        if tracks:
            whole = {key: _gathered(value) for key, value in tracks.items()}
            if self._writer:
                self._writer.add(number, whole, dims)

    def _close(self, error: BaseException | None) -> None:
        if not self._writer:
            return
        with self._following, self._guard("save"):
            self._writer.close()
            folder, diverged_at = Folder(self._path), None
            if error is None and LOSS in folder.manifest["tracks"]:
                # A loop may skip a bad batch, so only a loss that stays broken is a divergence.
                steps, losses = folder.series(LOSS, 0)
                broken = np.logical_and.accumulate(~np.isfinite(losses[::-1, 0]))[::-1]
                if broken.sum() > 1 or (broken.any() and self._has_broken_weights()):
                    diverged_at = int(steps[broken][0])
            ending = {"done": True} if error is None else {"error": explain(error)}
            folder.update(**self._progress(self._number), diverged_at=[diverged_at], **ending)

    def _has_broken_weights(self) -> bool:
        """Whether the last weights also fail on the first batch, and so not through their own."""
        if self._is_shared or self._first.form != self._last[1].form:
            return True  # One process cannot ask alone, and a model of another form not at all.
        return not np.isfinite(evaluate(self._first, self._last[1].params))

    def _judge(self) -> None:
        """Every process computes the same here, since the arrays may be spread over them all."""
        first, (number, last) = self._first, self._last
        gain, optimizer = np.nan, self._optimizer
        with self._guard("compare the first and the last weights"):
            # Both on one batch, since batches differ by more than the margin of convergence.
            before, after = evaluate(last, first.params), evaluate(last, last.params)
            gain = before - after
            if gain > CHANCE_MARGIN * abs(before):
                optimizer = None  # The run has shown that its steps were not too large.
            if number and not has_moved(first.params, last.params):
                self._tell("No weight has changed. Does the loop keep its updates?")
        found = {}
        for step, moment in {0: first, number: last}.items():
            for tried in [optimizer, None] if optimizer is not None else [None]:
                with self._guard("diagnose the run" if tried is None else "try the optimizer"):
                    found[str(step)] = self._diagnose(moment, tried)
                    break
        if self._writer:
            run = self.run
            data = run.data._asdict()
            if np.isfinite(baseline := run.final_loss + gain):
                data["chance_loss"] = baseline
            run.folder.update(data=data, findings={"0": found})

    def _diagnose(self, moment: Moment, optimizer: Any) -> list[dict[str, str]]:
        def loss(model: Any, batch: Any) -> Any:
            return moment.loss(parameters(model), batch, lift=False)  # So that an overflow shows.

        # The model has its own type again, which an optimizer's masks may follow.
        return findings(loss, moment.model, moment.batch, self._layers, optimizer)

    @contextlib.contextmanager
    def _guard(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = str(error) if isinstance(error, OSError) else explain(error)
            self._tell(f"The recorder could not {what}, and goes on: {cause}", (what, type(error)))

    def _tell(self, message: str, once: Any = None) -> None:
        if (once or message) not in self._told:
            self._told.add(once or message)
            try:
                warnings.warn(message, stacklevel=1)
            except UserWarning:  # Warnings are errors in this process.
                warnings.showwarning(message, UserWarning, __file__, 0)


def _gathered(array: Any) -> Any:
    """An array that this process can read whole. Every process that holds a part must call it."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return multihost_utils.process_allgather(array, tiled=True)
    return array

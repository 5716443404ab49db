"""Lets the user's own training loop write the store that a launch writes."""

import contextlib
import dataclasses
import functools
import os
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree, Scalar

from research import cpu
from research.config import RECORDED, RunConfig
from research.errors import InputError, NoUpdate, explain, lookup
from research.launching.findings import findings
from research.measurements import PROBES
from research.objective import Inputs, Objective, pure, split_batch, take_apart
from research.probes.chunks import is_traced
from research.probes.common import bind, full_precision
from research.store import workdir as store
from research.store.folder import Folder, exclusive
from research.store.records import WEIGHTS, Records
from research.store.runs import DataFacts, Run
from research.store.writer import Writer
from research.tracing.layers import Layers, layer_groups, leaf_paths
from research.training.provenance import provenance
from research.training.step import Step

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
      optimizer: Your optax optimizer, so that the diagnosis can tell a step that is too large.
      layers: Regroups the parameters, as for any probe.
      mode: What `loss_fn` runs the model in, "training" or "evaluation". It is stored.
      fields: Config fields: `probes`, `log_every`, `weights_every`, `step_sizes`, and those that
        label the run, such as `tag`, `seed` and `learning_rate`.
    """

    def __init__(
        self,
        workdir: str | os.PathLike[str],
        loss_fn: Callable[..., Any],
        *,
        optimizer: optax.GradientTransformation | None = None,
        layers: Layers | None = None,
        mode: str = "training",
        **fields: Any,
    ) -> None:
        unknown = {"model.name": RECORDED, "data.name": RECORDED, "learning_rate": 0}
        self._config = RunConfig().set(unknown).set(fields)
        for name in self._config.probes:
            lookup("probe for a recorder", name, PROBES)
        lookup("mode", mode, dict.fromkeys(("training", "evaluation")))
        self._workdir, self._loss_fn = Path(workdir).expanduser(), loss_fn
        self._stated_layers, self._mode, self._optimizer = layers, mode, optimizer
        self._is_open, self._number, self._signature = False, -1, tuple[Any, ...]()
        self._records, self._logged = Records(), dict[str, Array]()
        self._memory: dict[str, PyTree] = {}
        self._probe = jax.jit(self._measure, static_argnums=(0, 1, 2))

    def __enter__(self) -> "Recorder":
        if self._number >= 0:
            raise InputError("A recorder holds one run. Make a new one for the next.")
        self._is_open = True
        return self

    def step(self, model: Any, batch: Any) -> None:
        """Call it before each update, with that update's batch. It changes neither."""
        if not self._is_open:
            raise InputError("Use `with research.Recorder(...) as recorder:`, so that it saves.")
        if batch is None:
            raise InputError("recorder.step needs the batch, to pass on to loss_fn(model, batch).")
        (params, state, _, static), (examples, form) = take_apart(model), split_batch(batch)
        leaves = jax.tree.leaves(arrays := (params, examples, state))
        if any(map(is_traced, leaves)):
            raise InputError("recorder.step writes files. Call it outside your jitted step.")
        # A trace takes longer than many a step, so it is kept while the arguments keep their form.
        if (signature := (static, form, form.rest, *map(jax.typeof, leaves))) != self._signature:
            self._signature, self._traced = signature, pure(self._loss_fn, model, batch)
        loss, constants = self._traced.loss, self._traced.batch.constants
        logs = (self._number + 1) % self._config.train.log_every == 0
        # JAX reads a NumPy array in the background, by when the loop may have filled it again.
        arrays = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, arrays)
        value, (params, examples, state) = _snapshot(loss if logs else None, arrays, constants)
        now = Objective(loss, params, Inputs(examples, state, constants))
        if self._number < 0:
            self._begin(now, batch, float(value))
        else:
            self._finish_step(now.params)
        self._number, self._now, self._form = self._number + 1, now, form
        self._logged = {"train/loss": value} if logs else {}

    def log(self, values: Mapping[str, Any]) -> None:
        """Adds numbers of your own to the current step, as in `{"test/accuracy": 0.9}`."""
        if self._number < 0 or not self._is_open:
            raise InputError("Call recorder.log after recorder.step, inside the `with` block.")
        for name, value in values.items():
            if isinstance(value, str | None) or np.size(value) != 1:
                raise InputError(f"recorder.log takes single numbers, and {name!r} is not one.")
            # As the member's own track, any name is free, even "optimizer/rate" or "recall@5".
            track = name if name == "train/loss" else f"{name}@0"
            # A copy, since the step may change or donate it.
            self._logged[track] = jnp.array(value, jnp.float32)

    @property
    def run(self) -> Run:
        """What has been saved so far."""
        if self._number < 0:
            raise InputError("Nothing is recorded yet. Call recorder.step first.")
        return Run(Folder(self._folder.path), 0)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._is_open = False
        if self._number < 0:
            return
        try:
            self._finish_step(None, probing=error is None)
        finally:
            self._save(done=error is None)
            self._writer.close()
        if error is not None:
            self._folder.update(error=explain(error))
            return
        # A loop may skip a bad batch and go on, so only a loss that stays broken is a divergence.
        steps, losses = self._folder.series("train/loss", 0)
        broken = np.logical_and.accumulate(~np.isfinite(losses[::-1, 0]))[::-1]
        self._folder.update(diverged_at=[int(steps[broken][0]) if broken.any() else None])
        with _warning_of("diagnosis"):
            self._judge()
        with _warning_of("report"):
            from research.launching import reporting  # Its libraries take seconds to import.

            reporting.analyze(self._workdir, patience=PATIENCE_SECONDS)

    def _judge(self) -> None:
        first, last = self._first, self._now
        before, after = (float(jax.jit(last.loss)(x.params, last.batch)) for x in (first, last))
        # Both on one batch, since batches differ by more than the 2% that counts as converging.
        if np.isfinite(baseline := self.run.final_loss + (before - after)):
            self._folder.update(data=self._folder.manifest["data"] | {"chance_loss": baseline})
        if self._number and jax.tree.all(jax.tree.map(np.array_equal, first.params, last.params)):
            warnings.warn("No weight has changed. Does the loop keep its updates?", stacklevel=3)
        optimizer = None if self.run.converged else self._optimizer
        ends = {0: first, self._number: last}.items()
        self._folder.set_findings(0, {at: findings(*x, self._layers, optimizer) for at, x in ends})

    def _begin(self, now: Objective, batch: Any, first_loss: float) -> None:
        paths = leaf_paths(now.params)
        groups = layer_groups(bind(now.loss, now.batch), now.params, self._stated_layers)
        self._layers = {name: [paths[leaf] for leaf in leaves] for name, leaves in groups.items()}
        self._first = now
        sizes = [len(leaf) for leaf in jax.tree.leaves(batch) if np.ndim(leaf)]
        self._config = self._config.set(batch_size=max(sizes, key=sizes.count, default=1))
        leaves = jax.tree.leaves(now.params)
        stated = jax.config.values["jax_default_matmul_precision"]
        precision = stated or str(jnp.result_type(*leaves))
        with exclusive(self._workdir, PATIENCE_SECONDS):
            self._folder = Folder.create(
                self._workdir / f"{RECORDED}-{uuid.uuid4().hex[:10]}",
                [self._config],
                data=DataFacts("your own", "", "", 0, [], None, first_loss, [])._asdict(),
                layers=list(groups),
                conditions={"mode": self._mode, "precision": precision},
            )
            store.record_loop(self._workdir, self._folder)
        self._writer = Writer(self._folder, provenance(list(leaves[0].devices()), 0))

    def _finish_step(self, new_params: PyTree | None, probing: bool = True) -> None:
        """Records the current step, now that its update is known. The last step has none."""
        number, every = self._number, self._config.train.weights_every
        for name in list(self._logged):  # If a probe raises, the step is finished again.
            value = self._logged.pop(name)
            self._records.add(name, number, jnp.asarray(value, jnp.float32).reshape(1))
        for name, cadence in self._config.probes.items():
            if probing and (number % cadence == 0 or new_params is None):
                self._take(name, new_params)
        # The length of the loop is not known, so by default the gaps double.
        saves = number & (number - 1) == 0 if every is None else number % (every or 2**62) == 0
        if saves or new_params is None:
            params = self._now.params
            for path, leaf in zip(leaf_paths(params), jax.tree.leaves(params), strict=True):
                self._records.add(WEIGHTS + path, number, np.asarray(leaf)[None])
        if new_params is not None and self._writer.is_due(self._records.nbytes):
            self._save(done=False)

    def _take(self, name: str, new_params: PyTree | None) -> None:
        loss, *arrays = self._now
        if PROBES[name].remembers and name not in self._memory:
            self._memory[name] = jax.tree.map(jnp.zeros_like, self._now.params)
        try:
            others = self._number, new_params, self._memory.get(name)
            found = self._probe(name, loss, self._form, *arrays, *others)
        except NoUpdate:
            return
        self._memory[name] = found.pop("memory", None)
        for key, value in found.items():
            dims = PROBES[name].axes(key, value.ndim)
            self._records.add(f"{name}/{key}", self._number, value[None], dims)

    def _measure(self, name: str, traced: Any, form: Any, *arrays: Any) -> dict[str, Array]:
        params, inputs, number, new_params, memory = arrays

        def loss(params: PyTree, batch: Any = None) -> Scalar:
            examples = inputs.examples if batch is None else split_batch(batch)[0]
            return traced(params, inputs._replace(examples=examples))

        def following() -> Step:
            if new_params is None:
                raise NoUpdate("The loop ended before this step's update.")
            return dataclasses.replace(step, number=number + 1, params=new_params)

        given = params, form.fill(inputs.examples), self._layers, loss, following
        rate = self._config.optimizer.learning_rate or None
        step = Step(self._config, number, *given, rate, memory=memory)
        with full_precision():
            return dict(PROBES[name].measure(step))

    def _save(self, done: bool) -> None:
        records, self._records = self._records, Records()
        config = self._config.set(steps=max(self._number, 1))
        progress = {"step": self._number, "configs": [dataclasses.asdict(config)]}
        self._writer.save(records, {}, done=done, **progress)


@contextlib.contextmanager
def _warning_of(what: str) -> Iterator[None]:
    """The code after the user's block, which may save their model, must still run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"The run is stored, but its {what} failed: {explain(error)}", stacklevel=4)


@functools.partial(jax.jit, static_argnums=0)
def _snapshot(loss: Any, arrays: PyTree, constants: Any) -> tuple[Any, PyTree]:
    """The loss, if one is given, and copies of the arrays, which the user's step may donate."""
    params, examples, state = arrays
    with full_precision():
        value = loss and cpu.accelerate(loss)(params, Inputs(examples, state, constants))
    return value, jax.tree.map(jnp.copy, arrays)

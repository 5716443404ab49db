"""From a config to a run that is known to be possible, with its data and its programs."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from research import data
from research.config import RunConfig, varying
from research.data import meaning
from research.data.batches import Source
from research.errors import InputError
from research.losses import LOSSES, Criterion
from research.models.norms import NORMS
from research.registry import check_names
from research.store.folder import identity
from research.store.runs import DataFacts
from research.training.identity import digests, is_partial
from research.training.programs import Programs
from research.training.task import Task

# These fields decide what is computed only through the traced programs.
_TRACED = ("data.", "model.", "optimizer.", "probe_options.", "train.loss", "train.batch_size")


@dataclasses.dataclass(frozen=True, eq=False)
class PlannedRun:
    """A config, with the programs that it shares with the other seeds of its arm."""

    config: RunConfig
    programs: Programs

    @property
    def task(self) -> Task:
        """What the run trains."""
        return self.programs.task

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the config and the data. A stored run must also have the same code."""
        return identity(self.config, self.task.source.dataset.digest)

    @property
    def facts(self) -> DataFacts:
        """What the store keeps about the data."""
        dataset, (x, y, *_) = self.task.source.dataset, self.task.source.train
        counts: Any = dataset.classes and np.bincount(y, minlength=dataset.classes)
        return DataFacts(
            name=dataset.name,
            digest=dataset.digest,
            credit=dataset.credit,
            examples=self.task.source.train.size,
            input_shape=[] if y is None else list(x.shape[1:]),
            class_frequencies=(counts / len(y)).tolist() if dataset.classes else None,
            chance_loss=self.task.criterion.guessing,
            constant_inputs=[] if y is None else np.flatnonzero(~x.any(0)).tolist(),
        )

    @property
    def stays_symmetric(self) -> bool:
        """Whether all units of a built-in net start equal, with no noise to set them apart."""
        model = self.config.model
        is_zero = not model.name and {model.init, *model.layer_init.values()} == {"zeros"}
        return is_zero and not (model.dropout or model.input_dropout or NORMS[model.norm].noisy)

    @property
    def disk_bytes(self) -> int:
        """An estimate before compression. Probes count as 32 numbers a layer."""
        train = self.config.train

        def times(every: int) -> int:
            return 1 + -(-train.steps // (every or train.steps))

        state = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.programs.state))
        probed = sum(map(times, self.config.probes.values())) * len(self.task.layers) * 32
        states = times(train.cadence(train.weights_every)) + 1
        return states * state + 4 * (2 * times(train.log_every) + probed)


class Planner:
    """Loads each data set and traces each arm once, however many runs use them."""

    def __init__(self, data_dir: str | os.PathLike[str] | None = None) -> None:
        self._load = functools.cache(functools.partial(data.load, data_dir=data_dir))
        self._reread, self._source = functools.cache(meaning.reread), functools.cache(Source)
        self._tasks: dict[Any, Task] = {}
        self._programs: dict[str, Programs] = {}

    def plan(self, configs: Sequence[RunConfig], stated: Collection[str] = ()) -> list[PlannedRun]:
        """Also refuses a field that labels equal runs as different.

        That is one which the configs vary, or one that is `stated`, or one that only a user's
        model could read, if it changes nothing.
        """
        runs = [self.plan_one(config) for config in configs]
        arms = list({id(run.programs): run.programs.config for run in runs}.values())
        swept = [path for path in varying(arms) if path.startswith(_TRACED)]
        if "model.options" in swept:
            shared = set.intersection(*(set(arm.model.options) for arm in arms))
            options = [f"model.options.{name}" for name in shared]
            swept += [path for path in options if len({repr(arm.get(path)) for arm in arms}) > 1]
        if all(arm.model.name for arm in arms):
            stated = [*stated, *(f"model.{name}" for name in vars(arms[0].model))]
        for path in {*swept, *stated} - {"optimizer.learning_rate"}:
            if path in swept or path not in ("model.name", "model.options"):
                self._check_it_matters(path, arms, path in swept)
        return runs

    def plan_one(self, config: RunConfig) -> PlannedRun:
        """Refuses a config whose parts are unknown or do not fit together."""
        arm = config.set(seed=0)
        if repr(arm) not in self._programs:
            check_names(arm)
            train = arm.train
            fields = (
                self._data(arm),
                arm.model,
                train.loss,
                train.batch_size,
                train.precision,
            )
            if repr(fields) not in self._tasks:
                self._tasks[repr(fields)] = Task(*fields)
            self._programs[repr(arm)] = Programs(arm, self._tasks[repr(fields)])
        return PlannedRun(config, self._programs[repr(arm)])

    def _data(self, config: RunConfig) -> Source:
        dataset, entry = self._load(config.data.name, regression=None), LOSSES[config.train.loss]
        needs_classes = entry.needs_classes if isinstance(entry, Criterion) else None
        dataset = self._reread(dataset, **meaning.settle(dataset, config, needs_classes))
        return self._source(dataset, config.data)

    def _check_it_matters(self, path: str, arms: list[RunConfig], swept: bool) -> None:
        """Compares arms that differ in this field alone, or else each arm with its default."""
        default, alike = (arms[0] if swept else RunConfig()).get(path), dict[str, list[RunConfig]]()
        for arm in arms:
            plain = arm.set({path: default})
            alike.setdefault(repr(plain), [] if swept or plain == arm else [plain]).append(arm)
        groups = [group for group in alike.values() if len(group) > 1]
        computes = functools.partial(self._computes, probes=path.startswith("probe_options."))
        if groups and all(computes(a) == computes(b) for a, *rest in groups for b in rest):
            raise InputError(
                f"{path} changes nothing in these runs, which compute the same with each of its "
                "values. Leave it out, or set the field that makes use of it."
            )

    def _computes(self, config: RunConfig, probes: bool) -> object:
        with contextlib.suppress(Exception):
            run = self.plan_one(config)
            found = digests(run.programs, config.probes if probes else ())
            return found, run.task.source.dataset.digest, is_partial(found) and object()
        return object()  # It equals nothing else.

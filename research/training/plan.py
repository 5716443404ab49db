"""From a config to a run that is known to be possible, with its data and its identity."""

import dataclasses
import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from research import data
from research.config import ModelConfig, RunConfig
from research.data.batches import Split, channel_statistics
from research.errors import InputError, blamed_on
from research.losses import LOSSES
from research.models.architecture import layer_specs
from research.models.build import BuiltIn
from research.models.norms import NORMS
from research.models.own import OwnModel
from research.store.folder import identity
from research.store.runs import DataFacts
from research.training.parts import check_names, parts_digest, users_parts
from research.training.step import Task

MOST_PARAMETERS = 2 * 10**9  # Arrays are indexed in 32 bits.


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A data set as a run uses it. Its splits are copied to each device once."""

    dataset: data.Dataset
    examples: int
    standardized: bool
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock, repr=False)
    _on_device: dict[Any, Any] = dataclasses.field(default_factory=dict, repr=False)
    _facts: dict[str, DataFacts] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def x(self) -> np.ndarray:
        return self.dataset.x_train[: self.examples]

    @property
    def y(self) -> np.ndarray:
        return self.dataset.y_train[: self.examples]

    def splits(self, device: Any) -> tuple[Split, Split | None]:
        with self._lock:
            if device not in self._on_device:
                self._on_device[device] = self._copy_to(device)
        return self._on_device[device]

    def _copy_to(self, device: Any) -> tuple[Split, Split | None]:
        moments: Any = channel_statistics(self.x) if self.standardized else (0.0, 1.0)
        pairs: list[Any] = [(self.x, self.y), (self.dataset.x_test, self.dataset.y_test)]
        train, test = (None if x is None else Split(x, y, *moments) for x, y in pairs)
        if isinstance(device, Sharding):
            return jax.device_put((train, test), device)
        with jax.default_device(device):
            return jax.device_put((train, test))

    def facts(self, loss: str) -> DataFacts:
        if loss not in self._facts:
            self._facts[loss] = self._work_out_facts(loss)
        return self._facts[loss]

    def _work_out_facts(self, loss: str) -> DataFacts:
        criterion, classes, targets = LOSSES[loss], self.dataset.classes, self.y
        frequencies, weights = None, None
        if classes is not None:
            weights = np.bincount(targets, minlength=classes) / self.examples
            frequencies = weights.tolist()
            targets = np.eye(classes)[weights > 0, -1 if criterion.one_logit else 0 :]
            weights = weights[weights > 0]
        guess = criterion.best_guess(jnp.asarray(np.average(targets, 0, weights)))
        losses = criterion.per_example(jnp.broadcast_to(guess, targets.shape), jnp.asarray(targets))
        return DataFacts(
            name=self.dataset.name,
            digest=self.dataset.digest,
            credit=self.dataset.credit,
            examples=self.examples,
            input_shape=list(self.x.shape[1:]),
            class_frequencies=frequencies,
            chance_loss=float(np.average(np.asarray(losses, np.float64), 0, weights)),
            constant_inputs=np.flatnonzero(~self.x.any(0)).tolist(),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class PlannedRun:
    config: RunConfig
    source: Source
    task: Task
    code_digest: str

    @functools.cached_property
    def identity(self) -> str:
        return identity(self.config, self.source.dataset.digest, self.code_digest)

    @property
    def facts(self) -> DataFacts:
        facts = self.source.facts(self.config.train.loss)
        scale = self.task.batch_size if self.task.criterion.summed else 1
        return facts._replace(chance_loss=facts.chance_loss * scale)

    @property
    def stays_symmetric(self) -> bool:
        """Whether all units start equal, with no noise to set them apart."""
        model = self.config.model
        specs = self.task.specs.values()
        noisy = any(spec.dropout or NORMS[spec.norm].noisy for spec in specs)
        return bool(specs) and not noisy and {model.init, *model.layer_init.values()} == {"zeros"}

    @property
    def state_bytes(self) -> int:
        return 4 * self.task.parameters * (1 + self.task.optimizer_slots)

    @property
    def disk_bytes(self) -> int:
        """An estimate before compression. Probes count as 32 numbers a layer."""
        train = self.config.train

        def times(every: int) -> int:
            return 1 + -(-train.steps // (every or train.steps))

        probed = sum(map(times, self.config.probes.values())) * len(self.task.net.layers) * 32
        states = times(train.cadence(train.weights_every)) + 1
        return states * self.state_bytes + 4 * (2 * times(train.log_every) + probed)


class Planner:
    """Loads each data set once, however many runs use it."""

    def __init__(self, data_dir: str | os.PathLike[str] | None = None) -> None:
        self._load = functools.cache(functools.partial(data.load, data_dir=data_dir))
        self._source = functools.cache(Source)
        self._digest = functools.cache(parts_digest)
        self._nets: dict[Any, BuiltIn | OwnModel] = {}

    def plan(self, configs: Sequence[RunConfig]) -> list[PlannedRun]:
        runs = [self.plan_one(config) for config in configs]
        _check_fields_are_read(runs)
        return runs

    def _net(self, model: ModelConfig, shape: tuple[int, ...], outputs: int) -> BuiltIn | OwnModel:
        """One object for all the runs that can share it, so that they share its programs too."""
        if not model.name:
            specs = layer_specs(model, shape, outputs)
            return self._nets.setdefault((shape, *specs.values()), BuiltIn(specs))
        key = repr(model), shape, outputs
        if key not in self._nets:
            with blamed_on(f"The model {model.name!r}"):
                self._nets[key] = OwnModel(model, shape, outputs)
        return self._nets[key]

    def plan_one(self, config: RunConfig) -> PlannedRun:
        check_names(config)
        criterion = LOSSES[config.train.loss]
        is_file = data.is_file(config.data.name)
        dataset = self._load(config.data.name, regression=is_file and not criterion.needs_classes)
        examples = config.data.examples or len(dataset.x_train)
        _check_fit(config, dataset, examples)
        outputs = 1 if criterion.one_logit else dataset.classes or dataset.y_train.shape[1]
        batch_size = config.train.batch_size or examples
        net = self._net(config.model, dataset.x_train.shape[1:], outputs)
        task = Task(config, net, outputs, dataset.classes, batch_size)
        if task.parameters > MOST_PARAMETERS:
            raise InputError(
                f"The model has {task.parameters:,} parameters, and the limit is "
                f"{MOST_PARAMETERS:,}. Lower model.hidden or model.width."
            )
        source = self._source(dataset, examples, config.data.scaling == "standard")
        return PlannedRun(config, source, task, self._digest(users_parts(config)))


def _check_fields_are_read(runs: Sequence[PlannedRun]) -> None:
    """Arms labelled with a field that no model reads would all be the same run."""
    nets = {run.task.net for run in runs}
    own = [net.config for net in nets if isinstance(net, OwnModel)]
    read = {field for config in own for field in config.read}
    for config in own if len(own) == len(nets) else ():
        for field, default in vars(ModelConfig()).items():
            if field not in read and getattr(config.config, field) != default:
                raise InputError(
                    f"model.{field} would change nothing: the model {config.name!r} never reads "
                    f"config.{field}. Read it there, or leave it unset."
                )


def _check_fit(config: RunConfig, dataset: data.Dataset, examples: int) -> None:
    name, train, criterion = dataset.name, config.train, LOSSES[config.train.loss]
    if examples > len(dataset.x_train):
        raise InputError(
            f"data.examples is {examples}, but {name} has {len(dataset.x_train)} training "
            "examples. Lower it, or set it to none."
        )
    if (train.batch_size or 0) > examples:
        raise InputError(
            f"train.batch_size is {train.batch_size}, but there are only {examples} training "
            f"examples of {name}. Lower it, or set it to none for the full batch."
        )
    if criterion.needs_classes and dataset.classes is None:
        raise InputError(f"{name} has no classes. Set train.loss=squared_error.")
    if criterion.one_logit and dataset.classes != 2:
        raise InputError(
            f"{train.loss} needs 2 classes, but {name} has {dataset.classes}. "
            "Set train.loss=cross_entropy."
        )
    if config.data.augment and dataset.x_train.ndim != 4:
        raise InputError(f"data.augment needs images, and {name} has none. Set it to false.")

"""Our side of each race: the code that a launch runs, with its store."""

import itertools
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags
from torch import Tensor, nn

from benchmarks import peer
from research.config import RunConfig
from research.data.batches import batch_indices
from research.launching.studies import open_studies
from research.models.architecture import layer_specs
from research.training.plan import Planner
from research.training.sweep import Sweep
from research.training.trainer import Trainer

DATA_DIR = flags.DEFINE_string("data_dir", None, "Where CIFAR-10 is, or is downloaded to.")


def study_run(study: str, scale: Any, **fields: Any) -> RunConfig:
    """A study's first run with these fields changed, and no probes unless they are among them."""
    return open_studies(study)[0].runs(scale)[0].set(**{"probes": {}, **fields})


class Bench:
    """A config, ready to train or probe again and again without compiling."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.scratch = tempfile.TemporaryDirectory()
        self.data_dir = Path(DATA_DIR.value) if DATA_DIR.value else None
        self._planner = Planner(self.data_dir)
        (self.run,) = self._planner.plan([config])
        self._sweep = Sweep(Path(self.scratch.name))
        self._tags = map(str, itertools.count())
        self.trainer = Trainer([config], self.run.programs, jax.devices()[0])
        outputs = self.run.task.shapes[0][list(self.run.task.layers)[-1]]["kernel"].shape[-1]
        self.specs = layer_specs(config.model, self.trainer.train.x.shape[1:], outputs)
        self.params = jax.tree.map(lambda leaf: np.asarray(leaf[0]), self.trainer.state.params)

    def launch(self, seeds: int = 1) -> Path:
        """Initializes, trains and stores new runs, and gives the first one's folder."""
        self._sweep.jobs.clear()
        config = self.config.set(tag=next(self._tags))
        self._sweep.add(self._planner.plan([config.set(seed=seed) for seed in range(seeds)]))
        self._sweep.train()
        for job in self._sweep.jobs:
            if job.error:
                raise job.error
        return self._sweep.jobs[0].path

    def tidy(self) -> None:
        """Deletes what has been stored, so that nobody waits for another's writes."""
        for folder in Path(self.scratch.name).iterdir():
            shutil.rmtree(folder)

    def probe(self, name: str) -> dict[str, np.ndarray]:
        self.trainer.probe(name)
        tracks = self.trainer.collect().tracks()
        return {key.partition("/")[2]: track.values[0, 0] for key, track in tracks.items()}

    def twin(self) -> tuple[nn.Sequential, nn.Module]:
        """The network at its initial weights, and its loss, in PyTorch."""
        return peer.network(self.specs, self.params), peer.LOSSES[self.config.train.loss]

    def rows(self, steps: int) -> np.ndarray:
        sizes = self.trainer.train.size, self.run.task.batch_size
        if sizes[0] == sizes[1]:
            return np.tile(np.arange(sizes[0]), (steps, 1))
        return batch_indices(self.config.seed, range(steps), *sizes)

    def examples(self, rows: Any = None) -> tuple[Tensor, Tensor]:
        """Scaled examples as PyTorch wants them."""
        x, y = map(peer.tensor, self.run.task.source.batch(self.trainer.train, rows))
        labels = y.long() if self.config.train.loss == "cross_entropy" else y.to(x).view(len(y), -1)
        return (x.permute(0, 3, 1, 2) if self.config.model.conv else x.flatten(1)), labels

"""The findings that a report shows: a run's diagnosis at its first and its last saved step."""

from typing import Any

import jax
import optax
from jaxtyping import PyTree

from research.diagnosis.diagnose import diagnose
from research.optimizers import make_optimizer
from research.tracing.layers import Layers
from research.training.replay import Replay
from research.training.step import Step

MAX_MULTIPLICATIONS = 10**9  # A batch is cut to fit, since every layer's output is kept for it.


def findings(
    loss: Any,
    params: PyTree,
    batch: Any,
    layers: Layers,
    optimizer: optax.GradientTransformation | None = None,
) -> list[dict[str, str]]:
    """In the form that is stored."""
    found = diagnose(params, loss, batch, optimizer=optimizer, layers=layers).findings
    return [{"kind": f.kind, "layer": f.layer, "message": f.message} for f in found]


def store_findings(replay: Replay, brief: bool = False) -> None:
    """Diagnoses a run at its first and its last saved step, and stores what is found.

    With `brief`, a fault that the last weights show, without any trial steps, ends the search.
    """
    run, size = replay.run, replay.task.batch_size
    kept = max(128, size * MAX_MULTIPLICATIONS // replay.task.multiplications)

    def at(step: Step, tries_steps: bool = True) -> list[dict[str, str]]:
        # A run that converged has shown that its steps were not too large.
        rate = 0 if run.converged or not tries_steps else float(step.learning_rate)
        kernels = replay.task.kernels
        optimizer = make_optimizer(run.config.optimizer, rate, kernels) if rate else None
        batch = jax.tree.map(lambda x: x[:kept] if x.shape[:1] == (size,) else x, step.batch)
        return findings(step.loss, step.params, batch, step.layers, optimizer)

    if brief and (found := at(replay[-1], tries_steps=False)):
        run.folder.set_findings(run.member, {int(replay.steps[-1]): found})
        return
    ends = sorted({0, len(replay) - 1})
    run.folder.set_findings(run.member, {int(replay.steps[i]): at(replay[i]) for i in ends})

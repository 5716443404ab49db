"""The findings that a report shows: a run's diagnosis at its first and its last saved step."""

import dataclasses
from typing import Any

import optax
from jaxtyping import PyTree, Scalar

from research.diagnosis.diagnose import diagnose
from research.optimizers import make_optimizer
from research.tracing.layers import Layers
from research.training.replay import Replay
from research.training.step import Forward, Step

MOST_MULTIPLICATIONS = 10**9  # A batch is cut to fit, since every layer's output is kept for it.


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


def store_findings(replay: Replay) -> None:
    run = replay.run

    def at(step: Step) -> list[dict[str, str]]:
        # A run that converged has shown that its steps were not too large.
        rate = 0 if run.converged else float(step.learning_rate)
        optimizer = make_optimizer(run.config.optimizer, rate) if rate else None
        examples = max(128, MOST_MULTIPLICATIONS // step.task.net.multiplications)
        given = step.state.statistics, tuple(x[:examples] for x in step.batch), step.noise_key
        return findings(_Loss(step.task.forward), step.params, given, step.layers, optimizer)

    ends = sorted({0, len(replay) - 1})
    run.folder.set_findings(run.member, {int(replay.steps[i]): at(replay[i]) for i in ends})


@dataclasses.dataclass(frozen=True)
class _Loss:
    """Equal for all the runs of one net, so that they share the diagnosis's program."""

    forward: Forward

    def __call__(self, params: PyTree, given: tuple[Any, ...]) -> Scalar:
        return self.forward.criterion.total(self.forward(params, *given)[0])

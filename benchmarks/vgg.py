"""VGG-11 on CIFAR-10: a training step, drift and the step sweep, and agreement in float64."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from benchmarks import peer, steps
from benchmarks.ours import Bench, study_run
from benchmarks.timing import Row
from research.config import RunConfig


def vgg11(**fields: Any) -> RunConfig:
    return study_run("vgg", "small", **{"width": 1, "examples": 4096, **fields})


def agreement() -> None:
    """With weights that PyTorch drew, both give the same loss, drift and step sweep in float64."""
    torch.manual_seed(0)
    with jax.enable_x64():
        bench = Bench(vgg11(batch_size=16))
        net, criterion, x, y = steps.problems(bench)["PyTorch"]
        weights = {}
        for name, layer in zip(bench.specs, net, strict=True):
            affine = next(part for part in layer if hasattr(part, "weight"))
            affine.reset_parameters()
            kernel = affine.weight.numpy(force=True)
            order = (2, 3, 1, 0) if kernel.ndim == 4 else (1, 0)
            weights[f"weights/{name}/kernel"] = kernel.transpose(order)[None]
            if affine.bias is not None:
                weights[f"weights/{name}/bias"] = affine.bias.numpy(force=True)[None]
        bench.trainer.restore(0, weights)
        drifted, swept = bench.probe("drift"), bench.probe("step_sweep")
        next(bench.trainer.chunks())
        loss = bench.trainer.collect().tracks()["train/loss"].values[0, 0]
    pairs = {
        "loss": (loss, criterion(net(x), y).item()),
        "drift": (
            [drifted["l2"], drifted["cosine"]],
            peer.drift(net, criterion, x, y, 0.1, shared=False),
        ),
        "step sweep": (
            [swept["loss"], swept["gradient_change"]],
            peer.step_sweep(net, criterion, x, y, swept["step_size"].tolist()),
        ),
    }
    for name, (ours, theirs) in pairs.items():
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-10)
        error = np.abs(np.subtract(ours, theirs)).max()
        print(f"VGG-11 in float64: the {name} differs from PyTorch's by at most {error:.1e}")


ROWS: dict[str, Callable[[], Row | None]] = {
    "vgg_agreement": agreement,
    "vgg_step": lambda: steps.step("VGG-11 with BatchNorm", vgg11(), 10, 3),
    "vgg_quarter_step": lambda: steps.step("At quarter width", vgg11(width=0.25), 25, 7),
    "vgg_noisy_step": lambda: steps.step(
        "At quarter width with noisy_batch", vgg11(width=0.25, norm="noisy_batch"), 25, 3
    ),
    "vgg_drift": lambda: steps.drift("VGG-11", vgg11()),
    "vgg_step_sweep": lambda: steps.step_sweep("VGG-11", vgg11()),
}

"""VGG-11 on CIFAR-10: a training step, drift and the step sweep, and agreement in float64."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from benchmarks import peer
from benchmarks.ours import Bench, study_run
from benchmarks.timing import OURS, Row, race

FORMATS = {"PyTorch": torch.contiguous_format, "PyTorch, channels last": torch.channels_last}


def vgg11(**fields: Any) -> Bench:
    return Bench(study_run("vgg", "small", **{"width": 1, "examples": 4096, **fields}))


def problem(bench: Bench, layout: torch.memory_format) -> tuple[Any, ...]:
    """PyTorch's net and loss, and our first batch."""
    net, criterion = bench.twin()
    x, y = bench.examples(bench.rows(1)[0])
    return net.to(memory_format=layout), criterion, x.contiguous(memory_format=layout), y


def step(width: float, norm: str, steps: int, repeats: int) -> Row:
    # Long enough never to end; evaluation and saving are left out on both sides.
    bench = vgg11(width=width, norm=norm, steps=10**6, checkpoint_every=steps)
    chunks = bench.trainer.chunks()

    def ours() -> None:
        goal = bench.trainer.step + steps
        while bench.trainer.step < goal:
            next(chunks)
        bench.trainer.collect()  # Waits for the last chunk.

    def theirs(layout: torch.memory_format) -> Callable[[], None]:
        net, criterion, x, y = problem(bench, layout)
        optimizer = torch.optim.SGD(net.parameters(), bench.config.optimizer.learning_rate)

        def train() -> None:
            for _ in range(steps):
                optimizer.zero_grad()
                criterion(net(x), y).backward()
                optimizer.step()

        return train

    rivals = {OURS: ours, **{name: theirs(layout) for name, layout in FORMATS.items()}}
    work = f"VGG-11 at width {width:g} with {norm}, one step"
    return race(work, rivals, dict.fromkeys(rivals, steps), repeats)


def drift() -> Row:
    bench = vgg11()
    rivals = {OURS: functools.partial(bench.probe, "drift")}
    for name, layout in FORMATS.items():
        rivals[name] = functools.partial(peer.drift, *problem(bench, layout), 0.1, shared=False)
    rivals["PyTorch, partial passes"] = functools.partial(
        peer.drift, *problem(bench, torch.channels_last), 0.1, shared=True
    )
    return race("VGG-11, drift of all layers", rivals, repeats=3)


def step_sweep() -> Row:
    bench = vgg11()
    sizes = [0.1 * multiple for multiple in bench.config.probe_options.step_sizes]
    rivals = {OURS: functools.partial(bench.probe, "step_sweep")}
    for name, layout in FORMATS.items():
        rivals[name] = functools.partial(peer.step_sweep, *problem(bench, layout), sizes)
    return race("VGG-11, step sweep of 4 sizes", rivals, repeats=3)


def agreement() -> None:
    """With weights that PyTorch drew, both give the same loss, drift and step sweep in float64."""
    torch.manual_seed(0)
    with jax.enable_x64():
        bench = vgg11(batch_size=16)
        net, criterion, x, y = problem(bench, torch.contiguous_format)
        weights = {}
        for name, layer in zip(bench.run.task.specs, net, strict=True):
            affine = next(part for part in layer if hasattr(part, "weight"))
            affine.reset_parameters()
            kernel = affine.weight.detach().numpy()
            order = (2, 3, 1, 0) if kernel.ndim == 4 else (1, 0)
            weights[f"weights/{name}/kernel"] = kernel.transpose(order)[None]
            if affine.bias is not None:
                weights[f"weights/{name}/bias"] = affine.bias.detach().numpy()[None]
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
    "vgg_step": lambda: step(1, "batch", steps=5, repeats=5),
    "vgg_quarter_step": lambda: step(0.25, "batch", steps=25, repeats=11),
    "vgg_noisy_step": lambda: step(0.25, "noisy_batch", steps=25, repeats=3),
    "vgg_drift": drift,
    "vgg_step_sweep": step_sweep,
}

"""Races a training step, drift or the step sweep of any config against its PyTorch twin."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from absl import flags

from benchmarks import peer
from benchmarks.ours import Bench
from benchmarks.timing import OURS, Row, race
from research.config import RunConfig

COMPILE = flags.DEFINE_bool("torch_compile", False, "Also race steps against torch.compile.")


def problems(bench: Bench) -> dict[str, tuple[Any, ...]]:
    """PyTorch's net and loss, and our first batch, in each memory format that applies."""
    x, y = bench.examples(bench.rows(1)[0])
    found = {"PyTorch": (*bench.twin(), x.contiguous(), y)}
    if x.ndim == 4:
        net, criterion = bench.twin()
        last: Any = {"memory_format": torch.channels_last}
        found["PyTorch, channels last"] = net.to(**last), criterion, x.contiguous(**last), y
    return found


def step(work: str, config: RunConfig, steps: int, repeats: int = 5) -> Row:
    # Long enough never to end; evaluation and saving are left out on both sides.
    bench = Bench(config.set(steps=10**8, checkpoint_every=steps))
    chunks, losses = bench.trainer.chunks(), []

    def ours() -> None:
        goal = bench.trainer.step + steps
        while bench.trainer.step < goal:
            next(chunks)
        losses.append(bench.trainer.collect().tracks()["train/loss"].values[0, 0])

    def theirs(net: Any, criterion: Any, x: torch.Tensor, y: torch.Tensor) -> Callable[[], None]:
        optimizer = peer.optimizer(config.optimizer, net)

        def train() -> None:
            for _ in range(steps):
                optimizer.zero_grad()
                criterion(net(x), y).backward()
                optimizer.step()

        return train

    twins = problems(bench)
    net, criterion, x, y = twins["PyTorch"]
    first_loss = criterion(net(x), y).item()
    if COMPILE.value:
        net, *rest = list(problems(bench).values())[-1]
        twins["torch.compile"] = torch.compile(net), *rest
    rivals = {OURS: ours, **{name: theirs(*twin) for name, twin in twins.items()}}
    row = race(f"{work}, one step", rivals, dict.fromkeys(rivals, steps), repeats)
    # Each side draws its own noise.
    np.testing.assert_allclose(losses[0], first_loss, 0.3 if "nois" in config.model.norm else 1e-3)
    return row


def drift(work: str, config: RunConfig, repeats: int = 3) -> Row:
    bench, rate = Bench(config), config.optimizer.learning_rate
    rivals = {OURS: functools.partial(bench.probe, "drift")}
    for name, twin in problems(bench).items():
        rivals[name] = functools.partial(peer.drift, *twin, rate, shared=False)
    rivals["PyTorch, partial passes"] = functools.partial(peer.drift, *twin, rate, shared=True)
    row = race(f"{work}, drift of all layers", rivals, repeats=repeats)
    theirs = rivals["PyTorch, partial passes"]()
    np.testing.assert_allclose(bench.probe("drift")["cosine"], theirs[1], atol=0.03)
    return row


def step_sweep(work: str, config: RunConfig, repeats: int = 3) -> Row:
    bench, multiples = Bench(config), config.probe_options.step_sizes
    sizes = [config.optimizer.learning_rate * multiple for multiple in multiples]
    rivals = {OURS: functools.partial(bench.probe, "step_sweep")}
    for name, twin in problems(bench).items():
        rivals[name] = functools.partial(peer.step_sweep, *twin, sizes)
    row = race(f"{work}, step sweep of {len(sizes)} sizes", rivals, repeats=repeats)
    ours = bench.probe("step_sweep")
    np.testing.assert_allclose([ours["loss"], ours["gradient_change"]], rivals[name](), rtol=0.03)
    return row

"""XOR, the MLP with every step saved, and the deep linear network's drift."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import research
from benchmarks import peer
from benchmarks.ours import Bench, study_run
from benchmarks.steps import drift
from benchmarks.timing import OURS, Row, race

PEER_STEPS = 500


def train_twin(
    bench: Bench, x: Tensor, y: Tensor, rows: Tensor | None, steps: int, save_every: int = 0
) -> float:
    """Trains from our initial weights and returns the last loss. Keeps every state if it saves."""
    net, criterion = bench.twin()
    optimizer = torch.optim.SGD(net.parameters(), bench.config.optimizer.learning_rate)
    folder = Path(tempfile.mkdtemp(dir=bench.scratch.name))
    waiting = []
    for step in range(steps):
        batch = (x, y) if rows is None else (x[rows[step]], y[rows[step]])
        optimizer.zero_grad()
        loss = criterion(net(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        if save_every == 1:
            torch.save(net.state_dict(), folder / f"{step}.pt")
        elif save_every:
            waiting.append(torch.nn.utils.parameters_to_vector(net.parameters()).detach())
            if len(waiting) == save_every or step == steps - 1:
                torch.save(torch.stack(waiting), folder / f"{step}.pt")
                waiting.clear()
    return loss.item()


def check_same_loss(folder: Path, step: int, theirs: float) -> None:
    ours = research.load(folder)[0].series("train/loss").sel(step=step)
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)


def xor_one_run() -> Row:
    bench = Bench(study_run("xor_depth", "paper", activation="relu"))
    x, y = bench.examples()
    row = race(
        "XOR net, one run, per step",
        {OURS: bench.launch, "PyTorch": lambda: train_twin(bench, x, y, None, PEER_STEPS)},
        {OURS: bench.config.train.steps, "PyTorch": PEER_STEPS},
    )
    check_same_loss(bench.launch(), 100, train_twin(bench, x, y, None, 101))
    return row


def xor_many_seeds(seeds: int = 256) -> Row:
    bench = Bench(study_run("xor_depth", "paper", activation="relu", steps=20_000))
    x, y = (part.expand(seeds, -1, -1) for part in bench.examples())

    def batched(steps: int = PEER_STEPS) -> float:
        layers = [
            [
                peer.tensor(bench.params[name][part]).repeat(seeds, 1, 1)
                for part in ("bias", "kernel")
            ]
            for name in bench.specs
        ]
        params = [part.requires_grad_() for layer in layers for part in layer]
        optimizer = torch.optim.SGD(params, bench.config.optimizer.learning_rate, foreach=True)
        for _ in range(steps):
            hidden = x
            for bias, kernel in layers[:-1]:
                hidden = torch.baddbmm(bias, hidden, kernel).relu_()
            logits = torch.baddbmm(layers[-1][0], hidden, layers[-1][1])
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, y)
            optimizer.zero_grad()
            (seeds * loss).backward()
            optimizer.step()
        return loss.item()

    check_same_loss(bench.launch(seeds), 100, batched(101))
    return race(
        f"XOR net, {seeds} seeds, per seed and step",
        {OURS: lambda: bench.launch(seeds), "PyTorch, batched": batched},
        {OURS: seeds * bench.config.train.steps, "PyTorch, batched": seeds * PEER_STEPS},
        repeats=3,
    )


def mlp_trajectory(init: str, steps: int = 3000) -> Row:
    bench = Bench(study_run("zero_init", "quick", init=init, steps=steps, eval_every=0))
    data = *bench.examples(), peer.tensor(bench.rows(steps)).long()
    rivals = {
        OURS: bench.launch,
        "PyTorch, torch.save": lambda: train_twin(bench, *data, steps, save_every=1),
        "PyTorch, chunked writes": lambda: train_twin(bench, *data, steps, save_every=100),
    }
    work = f"MLP from {init} weights, every step saved, per step"
    row = race(work, rivals, dict.fromkeys(rivals, steps), repeats=3, tidy=bench.tidy)
    check_same_loss(bench.launch(), 100, train_twin(bench, *data, 101))
    return row


def dln_drift() -> Row:
    return drift("DLN with BatchNorm", study_run("batchnorm_dln", "paper", norm="batch"), 15)


ROWS = {
    "xor": xor_one_run,
    "xor_seeds": xor_many_seeds,
    "mlp_zeros": lambda: mlp_trajectory("zeros"),
    "mlp_random": lambda: mlp_trajectory("glorot"),
    "dln_drift": dln_drift,
}

"""Whole commands, each in a process of its own: start-up, loading, reports, and growth."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks.ours import DATA_DIR
from benchmarks.timing import Row

ROOT = Path(__file__).parent.parent
LAUNCH = str(ROOT / "launch.py")
# The training of `--config=mlp`, with no probes, store or report.
TORCH_SCRIPT = """
import torch
from research import data
digits = data.load("mnist_5k")
x, y = torch.tensor(digits.x_train).flatten(1) / 255, torch.tensor(digits.y_train).long()
Linear, ReLU = torch.nn.Linear, torch.nn.ReLU
net = torch.nn.Sequential(Linear(784, 200), ReLU(), Linear(200, 100), ReLU(), Linear(100, 10))
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for rows in torch.randint(len(x), (1000, 128)):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
    optimizer.step()
"""


def commands(work: str, each: Mapping[str, Sequence[str]], repeats: int = 1) -> Row:
    """Runs them in order, in a fresh folder at each repeat, with one cache that starts empty."""
    seconds: dict[str, list[float]] = {name: [] for name in each}
    peaks = {}
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache, "PYTHONPATH": str(ROOT)}
        for _ in range(repeats):
            folder = tempfile.mkdtemp(dir=cache)
            for name, arguments in each.items():
                began = time.perf_counter()
                peaks[name] = _run(arguments, folder, environment, 2 if "mistyped" in name else 0)
                seconds[name].append(time.perf_counter() - began)
    return Row(work, seconds, peak_bytes=peaks)


def _run(arguments: Sequence[str], folder: str, environment: Mapping[str, str], status: int) -> int:
    """Returns the peak memory. A bare Python starts the command, as a child inherits the peak."""
    parent = (
        "import resource, subprocess, sys; "
        "status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode; "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
    )
    command = [sys.executable, "-S", "-c", parent, sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return int(done.stdout) * (1 if sys.platform == "darwin" else 1024)


def launch(flags: str) -> list[str]:
    return [LAUNCH, *flags.split()]


def seeds(count: int) -> str:
    return f"--sweep seed={','.join(map(str, range(count)))}"


def start_up() -> Row:
    each = {
        "--help": launch("--help"),
        "a mistyped field": launch("--set steps=ten"),
        "a mistyped part": launch("--set activation=rleu"),
        "import a probe": ["-c", "from research import gradient_drift"],
        "import torch": ["-c", "import torch"],
        "--config=mlp": launch("--config=mlp"),
        "its training alone, in PyTorch": ["-c", TORCH_SCRIPT],
    }
    return commands("Start-up", each, repeats=3)


def loading() -> Row:
    folder = DATA_DIR.value and str(Path(DATA_DIR.value).resolve())
    load = "from research import data; data.load({!r}, {!r}).digest"
    each = {name: ["-c", load.format(name, folder)] for name in ("mnist_5k", "mnist", "cifar10")}
    return commands("Importing, reading and checking a data set", each, repeats=3)


def many_runs() -> Row:
    xor = "--config=mlp --set data.name=xor --set batch_size=none --set hidden=4 --set steps=200"
    read = "import research; runs = research.load('runs/mlp'); assert len(runs) == 1000"
    each = {
        "launch": launch(f"{xor} --sweep learning_rate=0.1,0.2,0.3,0.4 {seeds(250)}"),
        "research.load": ["-c", read],
        "and every final loss": ["-c", f"{read}; [run.final_loss for run in runs]"],
        "--analyze_only": launch("--config=mlp --analyze_only"),
    }
    return commands("1,000 tiny runs", each)


def growth() -> Row:
    mlp = "--config=mlp --set probes.drift=50"
    saving = f"{mlp} --set weights_every=5 --workdir"
    each = {
        "to fill the cache": launch(f"{saving}=warm --set steps=10"),
        "3,000 steps, every fifth saved": launch(f"{saving}=a --set steps=3000"),
        "30,000 steps": launch(f"{saving}=b --set steps=30000"),
        "6 runs of 1,000 steps": launch(f"{mlp} --workdir=c {seeds(6)}"),
        "60 runs": launch(f"{mlp} --workdir=d {seeds(60)}"),
    }
    return commands("The MLP with drift, at ten times the steps and ten times the runs", each)


def tour() -> Row:
    each = {"from a cold cache": launch(""), "--analyze_only": launch("--analyze_only")}
    return commands("The tour", each)


ROWS: dict[str, Callable[[], Row]] = {
    row.__name__: row for row in (start_up, loading, many_runs, growth, tour)
}

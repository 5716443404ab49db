"""No call of the library changes the user's process. It is checked in a fresh one."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import gc, json, logging, os, random, signal, sys, threading, warnings

# What these set up when they are imported is their own affair.
import flax.linen, flax.nnx, jax, jax.numpy as jnp, matplotlib.pyplot as plt, numpy as np, optax
import pandas, scipy.stats, xarray

import research


def state():
    return {
        "root logger": [logging.root.level, *map(repr, logging.root.handlers)],
        "signals": [repr(signal.getsignal(number)) for number in signal.valid_signals()],
        "threads": [thread.name for thread in threading.enumerate()],
        "warnings": [*map(repr, warnings.filters), repr(warnings.showwarning)],
        "gc": [gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 0],
        "jax": [f"{key}={value}" for key, value in jax.config.values.items()],
        "paths": [os.getcwd(), *sys.path],
        "environment": sorted(os.environ.items()),
        "streams": [id(sys.stdout), id(sys.stderr), id(sys.excepthook), sys.getrecursionlimit()],
        "numpy": [np.geterr(), np.get_printoptions(), hash(np.random.get_state()[1].tobytes())],
        "random": [hash(random.getstate())],
        "matplotlib": [*map(repr, dict.items(plt.rcParams)), plt.get_fignums()],
    }


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["a"]) @ params["b"] - x) ** 2)


x, params = jnp.eye(2), {"a": jnp.eye(2, 3), "b": jnp.ones((3, 2))}
moved, key = jax.tree.map(lambda w: 0.9 * w, params), jax.random.key(0)
config = research.RunConfig().set({"data.name": "xor"}, hidden=(2,), batch_size=None, steps=2)
os.chdir(sys.argv[1])


def record():
    with research.Recorder("loop", loss, probes={"drift": 1}) as recorder:
        recorder.step(params, x)
        recorder.step(moved, x)
    assert os.path.exists("loop/report.html")


calls = {
    "import": lambda: [getattr(research, name) for name in research.__all__],
    "run_sweep": lambda: research.run_sweep([config], "sweep"),
    "load": lambda: research.load("sweep")[0].series("train/loss"),
    "replay": lambda: research.replay(research.load("sweep")[0]).probe("drift"),
    "Recorder": record,
    "diagnose": lambda: str(research.diagnose(params, loss, x, 0.1)),
    "gradient_drift": lambda: research.gradient_drift(loss, params, moved, batch=x),
    "step_sweep": lambda: research.step_sweep(loss, params, [0.1], batch=x),
    "sharpness": lambda: research.sharpness(loss, params, batch=x),
    "layer_stats": lambda: research.layer_stats(loss, params, moved, batch=x),
    "layer_activations": lambda: research.layer_activations(loss, params, batch=x),
    "loss_surface": lambda: research.loss_surface(loss, params, key, batch=x, points=3),
}
plt.get_backend()
gc.freeze()
changes = {}
for name, call in calls.items():
    before = state()
    call()
    for what, now in state().items():
        if now != before[what]:
            both = before[what] + now
            changes[f"{name}: {what}"] = [str(x) for x in both if both.count(x) == 1]
print(json.dumps(changes))
"""


def test_no_public_call_changes_the_process(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == {}

"""Kills a recorded loop at seeded random moments, and measures how much of it is lost."""

import itertools
import multiprocessing
import os
import shutil
import signal
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import research

MAX_LOST_SECONDS = 5
WEIGHTS_EVERY = 20  # Of a megabyte each, so that segments are being written too.


def _loop(workdir: Path, witness: Path, stalls_at: int) -> None:
    """Trains for ever. It notes the time of each step in `witness`, once the recorder has it."""

    def loss(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        return jnp.mean((jnp.tanh(x @ params["hidden"]) @ params["head"] - x[:, :1]) ** 2)

    @jax.jit
    def descend(params: dict[str, jax.Array], x: jax.Array) -> dict[str, jax.Array]:
        return jax.tree.map(lambda w, g: w - 1e-3 * g, params, jax.grad(loss)(params, x))

    x, hidden = np.split(np.random.default_rng(0).normal(size=(516, 500)).astype(np.float32), [16])
    params = {"hidden": jnp.asarray(hidden / 25), "head": jnp.full((500, 1), 0.01)}
    fields = {"probes": {"drift": 50}, "weights_every": WEIGHTS_EVERY}
    with research.Recorder(workdir, loss, **fields) as recorder, witness.open("w") as times:
        for step in itertools.count():
            recorder.step(params, x)
            recorder.log({"time": (now := time.time())})
            print(now, file=times, flush=True)
            time.sleep(60 if step == stalls_at else 0.002)  # As in a long evaluation.
            params = descend(params, x)


def kill_once(scratch: Path, seconds: float, stalls_at: int, how: signal.Signals) -> float:
    """How long before the kill the earliest thing was recorded that is lost; 0 if nothing is."""
    workdir, witness = scratch / "loop", scratch / "witness"
    witness.write_text("")
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["research.recorder"])
    process = processes.Process(target=_loop, args=(workdir, witness, stalls_at))
    process.start()
    try:
        while process.is_alive() and not witness.stat().st_size:
            time.sleep(0.01)
        process.join(seconds)
    finally:
        killed_at = time.time()
        os.kill(process.pid, how)
        process.join()
    assert process.exitcode == -how, f"The loop ended with status {process.exitcode}."
    times = np.array(witness.read_text().split("\n")[:-1], float)
    kept = _first_step_lost(workdir, times)
    shutil.rmtree(workdir)
    return killed_at - times[kept] if kept < len(times) else 0.0


def _first_step_lost(workdir: Path, times: np.ndarray) -> int:
    """Also checks that all that was kept opens, has no gaps, and is what the loop saw."""
    with warnings.catch_warnings(action="error"):  # A damaged folder is only a warning.
        (run,) = research.load(workdir)
    if not {"time", "train/loss"} <= set(run.series_names) or not run.weight_names:
        return 0
    logged = run.series("time").values[: len(times)]
    np.testing.assert_array_equal(logged, times[: len(logged)])
    found = [(run.series(name).step, run.series(name), 1) for name in ("time", "train/loss")]
    found += [(w.steps, w[:], WEIGHTS_EVERY) for w in map(run.weights, run.weight_names)]
    for steps, values, every in found:
        np.testing.assert_array_equal(steps, every * np.arange(len(steps)))
        assert np.isfinite(values).all()
    # A step's drift is known only at the next step.
    probed = len(run.series("drift/l2")) if "drift/l2" in run.series_names else 0
    return min(50 * probed + 1, *(every * len(steps) for steps, _, every in found))


def stress(scratch: Path, kills: int, seed: int) -> list[float]:
    """The seconds lost at each kill. Half are SIGTERM, and a third of the loops stall."""
    rng, signals = np.random.default_rng(seed), (signal.SIGKILL, signal.SIGTERM)
    lost = []
    for kill in range(kills):
        seconds, stalls_at = rng.uniform(0, 12), rng.integers(500) if kill % 3 == 0 else -1
        lost.append(kill_once(scratch, seconds, stalls_at, signals[kill % 2]))
        assert lost[-1] <= MAX_LOST_SECONDS, f"Kill {kill} lost {lost[-1]:.1f} s."
    return lost

"""Kills a sweep at seeded random moments, and checks that nothing is lost or changed.

It then kills a recorded loop, which may lose its last 5 seconds.

python -m benchmarks.kills [--kills=100] [--loop_kills=30] [--seed=0]
"""

import contextlib
import multiprocessing
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags

import research
from benchmarks import loop_kills
from research import cli

# Noise, running statistics, Adam, and seeds that share a folder.
STUDY = """
import research
from research.report import Study

study = Study("Kills", "Is anything lost?")

def runs(scale):
    base = research.RunConfig().set({"optimizer.name": "adam"}, steps=240, checkpoint_every=20)
    noisy = base.set(hidden=(8,), norm="noisy_batch", dropout=0.2, batch_size=32, examples=256)
    tiny = base.set({"data.name": "xor"}, hidden=(4,), batch_size=None, weights_every=1)
    probed = noisy.set(learning_rate=0.01, weights_every=7, probes=PROBES)
    return [probed, probed.set(seed=1), *(tiny.set(seed=seed) for seed in range(3))]
"""

Stored = dict[tuple[str, str], tuple[np.ndarray, np.ndarray]]


def stored(workdir: Path) -> Stored:
    """The steps and values of every series and trajectory, by run and name."""
    found: Stored = {}
    with warnings.catch_warnings(action="error"):  # A damaged folder is only a warning.
        runs = research.load(workdir) if any(workdir.glob("*/run.json")) else ()
    for run in runs:
        for name in run.series_names:
            series = run.series(name)
            found[repr(run.config), name] = series["step"].values, series.values
        for name in run.weight_names:
            found[repr(run.config), name] = run.weights(name).steps, run.weights(name)[:]
    return found


def check_begins(whole: Stored, part: Stored) -> None:
    for key, (steps, values) in part.items():
        np.testing.assert_array_equal(steps, whole[key][0][: len(steps)], err_msg=str(key))
        assert values.tobytes() == whole[key][1][: len(steps)].tobytes(), key


def _main_quietly(argv: list[str], log: Path) -> None:
    with log.open("w") as file, contextlib.redirect_stdout(file):
        raise SystemExit(cli.main(argv))


def launch(study: Path, workdir: Path, seconds: float | None = None) -> bool:
    """Whether it ended by itself, before the SIGKILL."""
    processes = multiprocessing.get_context("forkserver")  # So that no kill is spent on imports.
    processes.set_forkserver_preload(["research.launching.launcher", "research.store.checkpoint"])
    argv = [f"--config={study}", f"--workdir={workdir}"]
    process = processes.Process(target=_main_quietly, args=(argv, study.with_suffix(".log")))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9), f"A launch ended with status {process.exitcode}."
    return process.exitcode == 0


def stress(scratch: Path, kills: int, seed: int, probes: dict[str, int]) -> Counter[str]:
    """Counts the kills by what they interrupted."""
    study = scratch / "study.py"
    study.write_text(STUDY.replace("PROBES", repr(probes)))
    launch(study, scratch / "cold")
    began = time.monotonic()
    launch(study, scratch / "unbroken")
    seconds, whole = time.monotonic() - began, stored(scratch / "unbroken")
    rng, outcomes = np.random.default_rng(seed), Counter[str]()
    sweeps, before = 0, Stored()
    while outcomes.total() < kills or before:
        workdir = scratch / f"sweep_{sweeps}"
        moment = rng.uniform(0, 0.8 * seconds) if outcomes.total() < kills else None
        ended, now = launch(study, workdir, moment), stored(workdir)
        check_begins(whole, now)
        check_begins(now, before)
        if ended:
            check_begins(now, whole)
            assert (workdir / "report.html").exists()
            sweeps, before = sweeps + 1, {}
        else:
            outcomes[
                _interrupted(workdir, sum(len(steps) for steps, _ in now.values()), whole)
            ] += 1
            before = now
    return outcomes


def _interrupted(workdir: Path, entries: int, whole: Stored) -> str:
    if any(workdir.glob("*/*tmp*")) or any(workdir.glob("*/*.draft")):
        return "with a save half written"
    if entries == sum(len(steps) for steps, _ in whole.values()):
        return "after training"
    return "between saves" if entries else "before the first save"


def main(_: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        probes = {"drift": 9, "sharpness": 50}  # The second has a memory.
        if flags.FLAGS.kills:
            outcomes = stress(Path(scratch), flags.FLAGS.kills, flags.FLAGS.seed, probes)
            print(f"Nothing was lost or changed in {outcomes.total()} kills: {dict(outcomes)}")
        if lost := loop_kills.stress(Path(scratch), flags.FLAGS.loop_kills, flags.FLAGS.seed):
            print(
                f"In {len(lost)} kills, a recorded loop lost at most {max(lost):.2f} s, "
                f"and {np.median(lost):.2f} s in the median."
            )


if __name__ == "__main__":
    flags.DEFINE_integer("kills", 100, "How many, of a sweep.")
    flags.DEFINE_integer("loop_kills", 30, "How many, of a recorded loop.")
    flags.DEFINE_integer("seed", 0, "Of their moments.")
    app.run(main)

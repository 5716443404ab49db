"""Kills, exceptions, full disks and damage."""

import resource
import signal
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest

import research
from benchmarks import kills
from research.cli import main
from research.models.activations import ACTIVATIONS, Activation

LAUNCH = Path(__file__).parent.parent / "launch.py"


def test_kills_at_random_moments_lose_and_change_nothing(tmp_path):
    assert kills.stress(tmp_path, kills=3, seed=0, probes={}).total() == 3


def test_a_run_that_raises_is_reported_and_the_others_finish(
    pictures, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(ACTIVATIONS, "broken", Activation(lambda x: jnp.no_such_function(x)))
    flags = f"--config=mlp --workdir={tmp_path} --set data.name={pictures} --set steps=3"
    assert main([*flags.split(), "--set=batch_size=8", "--sweep=activation=broken,relu"]) == 1
    broken, sound = research.load(tmp_path)
    assert (broken.status, sound.status, sound.error) == ("unfinished", "finished", None)
    for text in (broken.error, capsys.readouterr().err, (tmp_path / "report.html").read_text()):
        assert "no_such_function" in text and "test_failures.py, line" in text


def test_a_save_that_finds_no_room_leaves_the_earlier_ones_whole(pictures, tmp_path):
    flags = f"--config=mlp --workdir={tmp_path} --set data.name={pictures} --set batch_size=8"
    flags += " --set hidden=64 --set steps=40 --set weights_every=2 --set checkpoint_every=20"
    command = [sys.executable, LAUNCH, *flags.split()]
    # After the first save, no file may grow past 100 kB, which the system reports like a quota.
    limited = f"""
import resource, signal, sys
from research import cli
from research.store.folder import Folder
append = Folder.append
def append_then_fill(*args, **kwargs):
    append(*args, **kwargs)
    resource.setrlimit({resource.RLIMIT_FSIZE}, (10**5, 10**5))
Folder.append = append_then_fill
signal.signal({int(signal.SIGXFSZ)}, signal.SIG_IGN)
sys.exit(cli.main(sys.argv[1:]))
"""
    full = [sys.executable, "-c", limited, *command[2:]]
    done = subprocess.run(full, cwd=LAUNCH.parent, capture_output=True, text=True)
    assert done.returncode == 1 and "Make room" in done.stderr and "Traceback" not in done.stderr
    before = kills.stored(tmp_path)
    assert research.load(tmp_path)[0].step == 20 and not list(tmp_path.glob("*/*tmp*"))
    (run,) = research.run_sweep([research.load(tmp_path)[0].config], tmp_path)
    kills.check_begins(kills.stored(tmp_path), before)
    assert (run.status, run.error, len(run.series("train/loss"))) == ("finished", None, 41)


def test_a_file_cut_short_is_named_and_its_run_trained_again_beside_it(small, tmp_path):
    hurt, _ = research.run_sweep([small, small.set(seed=1)], tmp_path)
    largest = max(hurt.path.glob("segment_*/**/d/*"), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    with pytest.warns(UserWarning, match=hurt.path.name):
        assert [run.config.seed for run in research.load(tmp_path)] == [1]
        (again,) = research.run_sweep([small], tmp_path)
    assert again.status == "finished" and again.path != hurt.path and largest.exists()


def test_too_many_runs_or_states_are_refused_from_python(small, tmp_path):
    with pytest.raises(research.InputError, match="limit is 100,000"):
        research.run_sweep([small] * 100_001, tmp_path)
    with pytest.raises(research.InputError, match="weights_every="):
        research.run_sweep([small.set(hidden=(999,), steps=10**9, weights_every=1)], tmp_path)

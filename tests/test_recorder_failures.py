"""The recorder is a guest in a long job: it never stops that job, and loses little if killed."""

import contextlib
import itertools
import resource
import signal
import threading
import time
import warnings
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import research
from benchmarks import loop_kills
from research import recorder as recording
from research.launching import reporting
from research.measurements import PROBES, Probe
from research.store import loop_writer
from research.store.folder import Folder, exclusive


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(reporting, "analyze", lambda *_, **__: 0)


def mean(params, x):
    return params["w"].mean() * x


def at(step, size=3):
    """Weights at which the loss is 100 - step. They are noise, which does not compress."""
    noise = np.random.default_rng(step).normal(size=size)
    return {"w": jnp.asarray(noise - noise.mean() + 100 - step)}


def assert_has_losses(run, steps):
    np.testing.assert_allclose(run.series("train/loss"), 100 - np.arange(steps), atol=1e-3)


@contextlib.contextmanager
def files_limited_to(size):
    """The system reports it like a full quota. Python ignores the signal that comes with it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_loop_that_stalls_and_is_then_killed_keeps_its_steps(tmp_path):
    assert loop_kills.kill_once(tmp_path, 6, stalls_at=3, how=signal.SIGTERM) == 0


def test_a_step_that_is_still_being_computed_holds_no_earlier_one_back(tmp_path, no_report):
    go_on = threading.Event()

    class Slow:
        shape, nbytes, is_ready = (), 8, staticmethod(go_on.is_set)

        def __array__(self, *_, **__):
            return np.array(float(go_on.wait(60)))

    with research.Recorder(tmp_path, mean) as recorder:
        for step in range(3):
            recorder.step(at(step), 1.0)
        recorder._writer.add(2, {"slow@0": Slow()})
        while research.load(tmp_path)[0].step < 2:
            time.sleep(0.05)
        assert research.load(tmp_path)[0].series_names == ["train/loss"]
        go_on.set()
    assert recorder.run.series("slow").item() == 1


def test_checkpoint_every_is_honoured_and_many_saves_keep_the_store_small(
    tmp_path, no_report, monkeypatch
):
    monkeypatch.setattr(loop_writer, "JOURNAL_SECONDS", 999)
    monkeypatch.setattr(loop_writer, "MAX_ENTRIES", 50)
    with research.Recorder(tmp_path, mean, checkpoint_every=3, weights_every=100) as recorder:
        for step in range(360):
            recorder.step(at(step), 1.0)
            if step % 20 == 1:
                (run,) = research.load(tmp_path)
                assert (run.step, run.config.train.steps) == (step // 3 * 3, max(run.step, 1))
                assert_has_losses(run, run.step + 1)
                assert run.weights("w").steps.tolist() == list(range(0, run.step + 1, 100))
    assert_has_losses(run, run.step + 1)  # What a reader has opened outlasts the journal.
    assert_has_losses(recorder.run, 360)
    segments = [f"segment_00000{number}" for number in range(3)]
    assert sorted(path.name for path in run.path.iterdir()) == ["run.json", *segments]


@pytest.mark.parametrize("full", [range(0, 6), range(3, 6)], ids=["from the start", "midway"])
def test_saves_recover_when_the_disk_has_room_again(full, tmp_path, no_report, monkeypatch):
    monkeypatch.setattr(loop_writer, "MAX_ENTRIES", 4)
    recorder = research.Recorder(tmp_path, mean, checkpoint_every=1, weights_every=1)
    with pytest.warns(UserWarning, match="could not save.*too large") as told, recorder:
        for step in range(10):
            with files_limited_to(100) if step in full else contextlib.nullcontext():
                recorder.step(at(step), 1.0)
                if writing := recorder._writer._writing:
                    writing.result()
            if step == 6:
                assert_has_losses(research.load(tmp_path)[0], 7)
    (run,) = research.load(tmp_path, latest=True)
    assert_has_losses(run, 10)
    np.testing.assert_array_equal(run.weights("w"), [at(step)["w"] for step in range(10)])
    assert (run.status, len(told), list(run.findings)) == ("finished", 1, [0, 9])


def test_weights_that_never_fit_cost_neither_the_series_nor_the_memory(
    tmp_path, no_report, monkeypatch
):
    monkeypatch.setattr(loop_writer, "SEGMENT_BYTES", 10**7)
    recorder = research.Recorder(tmp_path, mean, weights_every=1)
    with pytest.warns(UserWarning, match="could not save"), files_limited_to(2 * 10**6), recorder:
        for step in range(15):
            recorder.step(at(step, 10**6), 1.0)
            assert sum(entry.nbytes for entry in recorder._writer._left_over) <= 10**7
    assert (recorder.run.status, recorder.run.weight_names) == ("finished", [])
    assert_has_losses(recorder.run, 15)


def fail(*_, **__):
    raise RuntimeError("out of luck")


@pytest.mark.parametrize("broken", ["probe", "segment", "diagnosis", "report"])
def test_no_failure_reaches_the_loop_even_where_warnings_are_errors(
    broken, tmp_path, no_report, monkeypatch
):
    PROBES["own"] = Probe(lambda step: {"rate": 1.0 if broken != "probe" else fail()})
    parts = {"segment": (Folder, "append"), "diagnosis": (recording, "findings")}
    if broken != "probe":
        monkeypatch.setattr(*parts.get(broken, (reporting, "analyze")), fail)
    recorder = research.Recorder(tmp_path, mean, probes={"own": 1, "layer_stats": 1})
    with warnings.catch_warnings(action="error"):
        monkeypatch.setattr(warnings, "showwarning", shown := mock.Mock())
        with recorder:
            for step in range(4):
                recorder.step(at(step), 1.0)
    assert shown.call_count == 1 and "out of luck" in shown.call_args[0][0]
    assert recorder.run.status == "finished" and len(recorder.run.series("layer_stats/update_norm"))
    assert_has_losses(recorder.run, 4)
    assert recorder.run.weights("w").steps.tolist() == [0, 1, 2, 3]


def test_a_step_that_cannot_be_recorded_is_left_out(tmp_path, no_report):
    recorder = research.Recorder(tmp_path, mean, probes={"layer_stats": 1})
    with pytest.warns(UserWarning, match="could not record a step"), recorder:
        for step in range(5):
            recorder.step(at(step), np.ones(2) if step == 2 else 1.0)
    assert recorder.run.series("train/loss").step.values.tolist() == [0, 1, 3, 4]
    assert recorder.run.series("layer_stats/update_norm").step.values.tolist() == [0, 3]


def test_a_busy_work_directory_does_not_hold_the_loop_up(tmp_path, no_report):
    with research.Recorder(tmp_path, mean) as recorder, exclusive(tmp_path):
        recorder.step(at(0), 1.0)
    assert research.load(tmp_path, latest=True)[0].path == recorder.run.path
    assert (tmp_path / "launch.json").exists()


def test_an_interrupted_rerun_leaves_the_report(tmp_path, small, monkeypatch):
    workdir = tmp_path / "[a] b*"
    with research.Recorder(workdir, mean) as recorder:
        recorder.step(at(0), 1.0)
    before = [(workdir / name).read_bytes() for name in ("report.html", "claims.json")]
    with pytest.raises(KeyboardInterrupt), research.Recorder(workdir, mean) as recorder:
        recorder.step(at(0), 1.0)
        raise KeyboardInterrupt
    monkeypatch.setattr("research.training.sweep.Sweep.train", fail)
    with pytest.raises(RuntimeError, match="out of luck"):
        research.run_sweep([small], workdir)
    assert [(workdir / name).read_bytes() for name in ("report.html", "claims.json")] == before


def test_weights_are_in_the_journal_while_their_segment_is_being_written(
    tmp_path, no_report, monkeypatch
):
    monkeypatch.setattr(loop_writer, "SEGMENT_BYTES", 100)
    is_read, append = threading.Event(), Folder.append
    monkeypatch.setattr(Folder, "append", lambda *a, **k: is_read.wait() and append(*a, **k))
    with research.Recorder(tmp_path, mean, weights_every=1, checkpoint_every=1) as recorder:
        try:
            for step in itertools.count():
                recorder.step(at(step), 1.0)
                if recorder._writer._writing:
                    break
            (run,) = research.load(tmp_path)  # As after a kill.
            assert run.weights(run.weight_names[0]).steps.tolist() == list(range(step + 1))
        finally:
            is_read.set()

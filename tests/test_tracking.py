"""What can be seen of runs while they train, and how they are read afterwards."""

import itertools
import threading
import time

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing import event_accumulator
from test_report import BASE, FALLING, stored

import research
from research import cli
from research.launching import terminal
from research.store import tracking
from research.store.tracking import Board, Tracker

STUDY = """
import research
from test_tracking import watch as on_record

def runs(scale):
    xor = research.RunConfig().set({"data.name": "xor"}, batch_size=None, hidden=(4,), steps=300)
    xor = xor.set(probes={"layer_stats": 100}, checkpoint_every=0)
    return [xor.set(learning_rate=rate, seed=seed) for rate in (0.5, 0) for seed in range(3)]
"""
watch = None  # The callback of that study. A test puts its own here.


def read_events(folder):
    return event_accumulator.EventAccumulator(str(folder), {"scalars": 0}).Reload()


def wait_for(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.01)
    raise TimeoutError


@pytest.fixture(autouse=True)
def quick_flushes(monkeypatch):
    monkeypatch.setattr(tracking, "FLUSH_SECONDS", 0.01)


def test_a_launch_is_seen_while_it_trains(tmp_path, monkeypatch, capsys):
    calls, seen_early, printed = [], [], []
    monkeypatch.setattr("test_tracking.watch", lambda *record: calls.append(record))
    monkeypatch.setattr(terminal, "LINE_SECONDS", 0.01)
    (tmp_path / "study.py").write_text(STUDY)
    workdir, add = tmp_path / "runs", Tracker.add

    def losses_so_far():
        for folder in workdir.glob("tensorboard/study-learning_rate=0.5-*"):
            if "train/loss" in (events := read_events(folder)).Tags()["scalars"]:
                return events.Scalars("train/loss")

    def is_printed():
        printed.append(capsys.readouterr().out)
        return "study: learning_rate=0.5, median of 3 seeds: loss 0." in "".join(printed)

    def add_and_pause(tracker, name, steps, *rest):
        """Holds up training at step 200, until both the events and the terminal show a loss."""
        add(tracker, name, steps, *rest)
        if (
            tracker.label.endswith("0.5")
            and np.ndim(steps) == 0
            and steps == 200
            and not seen_early
        ):
            seen_early.extend(wait_for(losses_so_far))
            wait_for(is_printed)

    monkeypatch.setattr(Tracker, "add", add_and_pause)
    began = time.time()
    assert cli.main([f"--config={tmp_path / 'study.py'}", f"--workdir={workdir}"]) == 0
    runs = research.load(workdir)
    assert 0 < len(seen_early) <= 200

    # The report adds histograms to the same folder, and no second copy of the scalars.
    (folder,) = workdir.glob("tensorboard/study-learning_rate=0.5-*")
    events, first = read_events(folder), runs.where(learning_rate=0.5, seed=0)[0]
    losses = events.Scalars("train/loss")
    assert [event.value for event in losses] == first.series("train/loss").values.tolist()
    times = [event.wall_time for event in losses]
    assert began < times[0] < times[-1] < time.time()
    assert times == sorted(times)
    norms = events.Scalars("layer_stats/weight_norm/layer_2")
    assert [event.step for event in norms] == [0, 100, 200, 300]
    assert "weights/layer_1/kernel" in events.Tags()["histograms"]

    for run in runs:
        mine = [(step, values) for config, step, values in calls if config == run.config]
        assert [step for step, _ in mine] == list(range(301))
        assert [x["train/loss"] for _, x in mine] == run.series("train/loss").values.tolist()
        norm = run.series("layer_stats/weight_norm").sel(step=100, layer="layer_1")
        assert mine[100][1]["layer_stats/weight_norm/layer_1"] == norm
    # At rate 0 no seed learns, and each gets its own diagnosis.
    assert all(run.findings for run in runs.where(learning_rate=0))


def test_a_recorded_loop_is_seen_while_it_runs(tmp_path):
    def losses_so_far():
        for folder in tmp_path.glob("tensorboard/*"):
            if "train/loss" in (events := read_events(folder)).Tags()["scalars"]:
                return events.Scalars("train/loss")

    calls, began = {}, time.time()
    with research.Recorder(
        tmp_path,
        lambda params, x: (params["w"] * x).sum(),
        on_record=lambda config, step, values: calls.setdefault(step, values),
    ) as recorder:
        for step in range(4):
            recorder.step({"w": np.full(2, 4.0 - step, np.float32)}, np.ones(2, np.float32))
            recorder.log({"optimizer/rate": step / 2})
            if step == 1:
                assert wait_for(losses_so_far)[0].value == 8
                paused = time.time()
    losses = losses_so_far()
    assert [(event.step, event.value) for event in losses] == [(0, 8), (1, 6), (2, 4), (3, 2)]
    assert began < losses[1].wall_time < paused < losses[2].wall_time
    assert calls == {i: {"train/loss": 8 - 2 * i, "optimizer/rate": i / 2} for i in range(4)}


def test_each_step_of_a_chunk_gets_its_own_time(tmp_path, monkeypatch):
    clock = itertools.count(100, 4)
    main, true_time = threading.current_thread(), time.time
    monkeypatch.setattr(
        time, "time", lambda: next(clock) if threading.current_thread() is main else true_time()
    )
    tracker = Tracker(Board("study", "arm", 1))
    with tracker.following(tmp_path / "run", [BASE, BASE.set(seed=1)], []):
        tracker.add("train/loss", np.arange(4), np.arange(8.0).reshape(4, 2))
        tracker.add("train/loss", np.arange(4, 6), np.ones((2, 2)))
    (folder,) = tmp_path.glob("tensorboard/*")
    found = [(x.wall_time, x.value) for x in read_events(folder).Scalars("train/loss")]
    assert found == [(101, 1), (102, 3), (103, 5), (104, 7), (106, 1), (108, 1)]


def test_a_resumed_run_keeps_one_curve_under_its_latest_name(tmp_path):
    for arm, start, stop in (("all runs", 0, 8), ("relu", 5, 10)):  # The first was killed.
        tracker = Tracker(Board("study", arm, 0))
        with tracker.following(tmp_path / "run", [BASE], [], start):
            tracker.add("train/loss", np.arange(start, stop), np.full((stop - start, 1), start))
        time.sleep(0.002)
    (folder,) = tmp_path.glob("tensorboard/*")
    assert folder.name.startswith("study-relu-")
    assert [x.value for x in read_events(folder).Scalars("train/loss")] == [0] * 5 + [5] * 5


def test_a_tracker_that_fails_stops_neither_training_nor_the_others(tmp_path, small, caplog):
    def broken(config, step, values):
        raise ConnectionError("The service is down.")

    (run,) = research.run_sweep([small], tmp_path / "runs", on_record=broken)
    assert run.status == "finished"
    assert caplog.text.count("The service is down.") == 1

    (tmp_path / "tensorboard").touch()
    steps = []
    tracker = Tracker(Board("study", "arm", 0), lambda config, step, values: steps.append(step))
    with tracker.following(tmp_path / "run", [BASE], []):
        tracker.add("train/loss", 0, np.ones(1))
    assert steps == [0]
    assert "Could not write TensorBoard's events for run" in caplog.text


def test_params_are_those_that_training_had(tmp_path, small):
    (run,) = research.run_sweep([small.set(norm="batch", weights_every=10)], tmp_path)
    for step in research.replay(run):
        found = run.params(int(step.number))
        assert jax.tree.structure(found) == jax.tree.structure(step.params)
        jax.tree.map(np.testing.assert_array_equal, found, step.params)
    with pytest.raises(research.MissingRuns, match=r"Step 14 .* Try 10 or 20"):
        run.params(14)


def test_several_directories_give_one_table_of_numbers(tmp_path):
    def config(depth, rate):
        return BASE.set({"model.name": "mine", "model.options.depth": depth}, learning_rate=rate)

    tracks = {"test/score": 3 * FALLING, "drift/l2": (np.ones((2, 2)), ("layer",))}
    for name in "ab":
        (tmp_path / name).mkdir()
    stored(tmp_path / "a/1", config(2, 0.1), tracks, seeds=2, diverged_at=[None, 4])
    stored(tmp_path / "b/1", config(3, 0.5), done=False, step=5)
    frame = research.load([tmp_path / "a", str(tmp_path / "b"), tmp_path / "a/1"]).to_frame()
    assert frame.pop("status").tolist() == ["finished", "diverged", "unfinished"]
    fields = ["model.options.depth", "optimizer.learning_rate", "seed"]
    expected = [[2, 0.1, 0, 0.1, 0.3], [2, 0.1, 1, np.inf, np.nan], [3, 0.5, 0, np.nan, np.nan]]
    assert sorted(frame) == [*fields, "test/score", "train/loss"]
    np.testing.assert_allclose(frame[[*fields, "train/loss", "test/score"]], expected, 1e-6)
    for wrong in ([], [tmp_path / "a", tmp_path / "absent"]):
        with pytest.raises(research.InputError, match="--workdir"):
            research.load(wrong)

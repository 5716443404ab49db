import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest

import research
from research.errors import InputError, MissingRuns
from research.store import journal
from research.store.folder import Folder, exclusive
from research.store.records import Track
from research.store.runs import DataFacts
from research.training.plan import Planner
from research.training.sweep import Sweep

SAMPLES = Path(__file__).parent / "stored"
KERNELS = np.random.default_rng(0).normal(size=(10, 2, 6, 5)).astype(np.float32)
KERNELS[3, 1, 0, :3] = np.nan, -0.0, 1e-42
FACTS = DataFacts("xor", "digest", "", 4, [2], [0.5, 0.5], 0.69, [])._asdict()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("store") / "[a] #1 100% 한글"
    workdir.mkdir()
    configs = [research.RunConfig(seed=seed) for seed in range(2)]
    folder = Folder.create(workdir / "run", configs, data=FACTS, code_digest="", layers=["layer_1"])
    for steps in np.split(np.arange(10), [3, 4]):
        tracks = {
            "weights/layer_1/kernel": Track(steps, KERNELS[steps], ()),
            "train/loss": Track(steps, KERNELS[steps, :, 1, 1], ()),
        }
        folder.append(tracks, {"x": steps}, step=int(steps[-1]), done=bool(steps[-1] == 9))
    return workdir


@pytest.fixture
def copy(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "moved")


@pytest.mark.parametrize(
    "index",
    [
        np.s_[:],
        np.s_[-1],
        np.s_[:, 4, :],
        np.s_[:, 2, 3],
        np.s_[8:1:-3, ::2, [4, 0]],
        np.s_[[9, 0, 3, 3]],
        np.s_[..., 1],
        np.s_[5:5],
        np.s_[2, 1, 1],
    ],
)
def test_a_trajectory_indexes_like_numpy_bit_for_bit(stored, index):
    found, expected = (
        research.load(stored)[1].weights("layer_1/kernel")[index],
        KERNELS[:, 1][index],
    )
    assert found.shape == expected.shape and found.tobytes() == expected.tobytes()


def test_plain_orbax_restores_a_segment(stored):
    tree = ocp.PyTreeCheckpointer().restore(stored / "run" / "segment_000000")
    np.testing.assert_array_equal(
        tree["weights.layer_1.kernel.values"].ravel(), KERNELS[:3].ravel()
    )


def test_seeds_stack_and_other_differences_do_not(stored, copy):
    runs = research.load(stored)
    np.testing.assert_array_equal(runs.series("train/loss"), KERNELS[:, :, 1, 1].T)
    with pytest.raises(MissingRuns, match="one arm"):
        research.Runs([*runs, *research.load(copy)]).series("train/loss")
    with pytest.raises(MissingRuns, match="Did you mean 'train/loss'"):
        runs[0].series("loss/train")


def test_a_save_that_was_cut_short_is_invisible_and_then_replaced(copy):
    shutil.copytree(copy / "run" / "segment_000000", copy / "run" / "segment_000003")
    assert len(research.load(copy)[0].series("train/loss")) == 10
    track = Track(np.array([10]), np.ones((1, 2), np.float32), ())
    Folder(copy / "run").append({"train/loss": track}, {"x": np.ones(1)}, step=10)
    assert research.load(copy)[0].series("train/loss").step.values.tolist() == list(range(11))
    assert len(list(copy.glob("run/checkpoint_*"))) == 1


def test_a_damaged_folder_is_named_and_the_rest_load(copy):
    shutil.copytree(copy / "run", copy / "hurt")
    shutil.rmtree(copy / "hurt" / "segment_000001")
    with pytest.warns(UserWarning, match="hurt"):
        assert len(research.load(copy)) == 2


def test_a_newer_format_is_refused_by_name(copy):
    path = copy / "run" / "run.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}))
    with pytest.raises(InputError, match="format version 99"):
        research.load(copy)


def test_a_second_writer_is_turned_away(tmp_path):
    with (
        exclusive(tmp_path),
        pytest.raises(InputError, match="Another launch"),
        exclusive(tmp_path),
    ):
        pass


@pytest.mark.parametrize("version", [1, 2])
def test_a_stopped_run_of_each_format_opens_and_resumes(version, tmp_path):
    workdir = shutil.copytree(SAMPLES / f"format_{version}_stopped", tmp_path / "moved")
    (stopped,) = research.load(workdir / ".." / "moved")
    assert (stopped.status, stopped.step) == ("unfinished", 2)
    assert stopped.folder.manifest["format"] == version
    (run,) = research.run_sweep([stopped.config], workdir)
    assert run.path.name == stopped.path.name and [p["from_step"] for p in run.provenance] == [0, 2]
    np.testing.assert_allclose(run.series("train/loss")[[0, 4]], [0.6320588, 0.5171332], rtol=1e-5)


@pytest.mark.parametrize("lost", ["checkpoint_*/manifest.ocdbt", "run.json"])
def test_a_run_that_cannot_resume_is_named_and_starts_again(lost, tmp_path):
    workdir = shutil.copytree(SAMPLES / "format_2_stopped", tmp_path / "moved")
    (stopped,) = research.load(workdir)
    next(stopped.path.glob(lost)).unlink()
    with pytest.warns(UserWarning, match=stopped.path.name):
        sweep = Sweep(workdir)
    sweep.add(Planner().plan([stopped.config]))
    (job,) = sweep.jobs
    assert job.step == 0 and job.path != stopped.path


def test_format_1_opens_and_replays():
    run = research.load(SAMPLES / "format_1")[1]
    assert (run.status, run.config.seed, run.config.optimizer.name) == ("finished", 1, "momentum")
    np.testing.assert_allclose(run.series("train/loss")[[0, 4]], [0.6320588, 0.5171332], rtol=1e-6)
    history = run.weights("layer_1/kernel")[::2, 1, 2]
    np.testing.assert_allclose(history, [0.8051226, 0.7993042, 0.7825983], rtol=1e-6)
    assert run.series("drift/l2").shape == (3, 2) and run.series("step_sweep/beta").shape == (5,)
    after = research.replay(run)[2].new_params()["layer_1"]["kernel"]
    np.testing.assert_allclose(after, run.weights("layer_1/kernel")[3], rtol=1e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_a_whole_work_directory_opens_with_what_its_own_release_read(version):
    def listed(steps, values):
        return {"steps": np.asarray(steps).tolist(), "values": np.asarray(values).tolist()}

    found = {
        f"{run.path.name[-10:]}:{run.config.seed}": {
            "status": run.status,
            "step": run.step,
            "findings": {str(step): found for step, found in run.findings.items()},
            "series": {n: listed(run.series(n).step, run.series(n)) for n in run.series_names},
            "weights": {n: listed(run.weights(n).steps, run.weights(n)) for n in run.weight_names},
        }
        for run in research.load(SAMPLES / f"workdir_{version}", latest=True)
    }
    expected = json.loads((SAMPLES / f"workdir_{version}.json").read_text())["stored"]
    assert list(found) == list(expected) and len(found) == 3 * version
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_refused_and_keeps_no_marker(number, tmp_path):
    with (
        mock.patch("fcntl.flock", side_effect=OSError(number, "no")),
        pytest.raises(InputError, match="has no locks"),
        exclusive(tmp_path),
    ):
        pass
    with exclusive(tmp_path):
        pass


@pytest.mark.parametrize(
    "name", ["[2027] 실험", "hidden=[64,64]", "a*?{b}", "a:b|c%20#", "it's $x"]
)
def test_any_characters_may_be_in_the_path(name, tmp_path):
    folder = Folder.create(tmp_path / name, [research.RunConfig()], data=FACTS, layers=[])
    for step in range(2):
        track = Track(np.array([step]), np.full((1, 1), step + 0.5), ())
        folder.append({"train/loss": track}, {"x": np.full(2, step)}, step=step)
    (run,) = research.load(tmp_path / name)
    assert run.series("train/loss").values.tolist() == [0.5, 1.5]
    assert run.folder.restore(["x"])["x"].tolist() == [1, 1]


def test_a_backslash_in_the_path_is_refused_before_anything_is_written(small, tmp_path):
    with pytest.raises(InputError, match="backslash"):
        research.run_sweep([small], tmp_path / "a\\b")
    assert not list(tmp_path.iterdir())


def test_a_journal_that_is_cut_anywhere_gives_its_whole_entries(tmp_path):
    folder = Folder.create(
        tmp_path / "run", [research.RunConfig()], data=FACTS, layers=[], journal=0
    )
    ends = []
    for step in range(3):
        track = Track(np.array([step]), np.full((1, 1, 2), step, ml_dtypes.bfloat16), ("axis_0",))
        journal.append(folder.path, 0, {"weights/w": track}, {"step": step})
        ends.append((folder.path / "journal_000000").stat().st_size)
    for size in range(ends[-1], ends[0] - 1, -1):
        os.truncate(folder.path / "journal_000000", size)
        (run,) = research.load(tmp_path)
        whole = sum(end <= size for end in ends)
        assert run.step == whole - 1 and run.weights("w").dtype == ml_dtypes.bfloat16
        assert run.weights("w")[:, 1].tolist() == list(range(whole))

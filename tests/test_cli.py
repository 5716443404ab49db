import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import research
from research.cli import main
from research.registry import REGISTRIES, registry

LAUNCH = Path(__file__).parent.parent / "launch.py"
STUDY = """
import research
from research.models.activations import ACTIVATIONS, Activation
from slopes import SLOPE

ACTIVATIONS["mine"] = Activation(lambda x: SLOPE * x)

def runs(scale):
    base = research.RunConfig().set(hidden=(4,), steps=3, batch_size=8, checkpoint_every=0)
    return [base.set({"data.name": "data.npz"}, activation="mine")]
"""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=zeroinit", "Did you mean 'zero_init'"),
        ("--config=absent.py", "no file absent.py"),
        ("--config=mlp --set activation=rleu", "Did you mean 'relu'"),
        ("--config=mlp --set model.layer_init.layer_9=he", "layer_1, layer_2, layer_3"),
        ("--config=mlp --set precision=tensorfloat32", "only float32"),
        ("--scale=huge", "quick|small|paper"),
        ("--confg=mlp", "Did you mean: config"),
        ("--steps=3", "--set steps=VALUE"),
        ("--set lr=1", "Use optimizer.learning_rate"),
        ("--config=mlp --set activation=tanh,relu", "use --sweep"),
        ("mlp", "--config=NAME"),
        ("--config=mlp --set optimizer.learning_rate=-1", "must be 0 or more"),
        ("--config=mlp --set seed=1 --sweep seed=1,2", "given twice"),
        ("--config=mlp --set momentum=0.5", "optimizer.momentum changes nothing"),
        ("--config=mlp --set train.batch_size=5000", "only 4000"),
        ("--config=mlp --set data.name=absent.npz", "absent.npz"),
        ("--config=mlp --set data.name=linear", "train.loss=squared_error"),
        ("--config=vgg --set data.name=xor --set batch_size=4", "needs images"),
        ("--config=mlp --set model.hidden=99999,99999", "the limit is"),
        ("--config=mlp --probe=surfce", "Did you mean 'surface'"),
        ("--config=mlp --workdir=file/runs", "Cannot write to"),
        ("--config=mlp --analyze_only", "Nothing was launched"),
        ("--config=mlp --set steps=1e9 --set weights_every=1", "train.weights_every="),
    ],
)
def test_bad_input_gets_one_message_and_trains_nothing(
    flags, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    assert main(flags.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not list(tmp_path.rglob("run.json"))


def test_help_and_a_mistyped_field_need_no_jax():
    code = "import sys, research.cli as c; [c.main([flag]) for flag in sys.argv[1:]]"
    code += "; assert 'jax' not in sys.modules"
    command = [sys.executable, "-c", code, "--help", "--set=stps=3", "--set=steps=ten"]
    done = subprocess.run(command, cwd=LAUNCH.parent, capture_output=True, text=True)
    assert done.returncode == 0 and "--sweep" in done.stdout and "'train.steps'?" in done.stderr


def test_the_list_names_every_part(capsys):
    assert main(["--list"]) == 0
    out = capsys.readouterr().out
    for path in REGISTRIES:
        listed = re.search(rf"^  {path} = .*?(   of (.*))?$", out, re.MULTILINE)[2]
        assert (listed.split(", ") if listed else []) == [*filter(None, registry(path))]


def test_list_and_dry_run_write_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["--list"]) == main(["--config=zero_init", "--dry_run"]) == 0
    out = capsys.readouterr().out
    assert "noisy_batch" in out and "39 runs to train" in out and "178,110" in out
    assert main(["--config=mlp", "--set=precision=tensorfloat32", "--dry_run"]) == 0
    assert not list(tmp_path.iterdir())


def test_a_config_file_that_has_moved_is_found_through_the_flag(
    pictures, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("data.npz").write_bytes(pictures.read_bytes())
    Path("study.py").write_text(STUDY.replace("from slopes import SLOPE", "SLOPE = 1"))
    assert main(["--config=study.py", "--workdir=w"]) == 0
    Path("study.py").rename("renamed.py")
    assert main(["--analyze_only", "--workdir=w"]) == 2
    assert "Give --config its new path" in capsys.readouterr().err
    assert main(["--config=renamed.py", "--analyze_only", "--workdir=w", "--probe=drift"]) == 0
    assert main(["--analyze_only", "--workdir=w"]) == 0
    assert "drift/l2" in research.load("w")[0].series_names


def test_a_sweep_gives_a_report_and_a_second_launch_trains_nothing(pictures, tmp_path, capsys):
    flags = f"--config=mlp --workdir={tmp_path} --set data.name={pictures} --set steps=10"
    flags += " --set batch_size=8 --sweep model.activation=sigmoid,relu --set checkpoint_every=0"
    assert main(flags.split()) == 0
    out = capsys.readouterr().out
    assert "Training 2 of 2" in out and "\x1b" not in out and "\r" not in out
    assert out.splitlines()[-1] == f"Report: {tmp_path / 'report.html'}"
    assert json.loads((tmp_path / "claims.json").read_text()) == []
    assert main([*flags.split(), "--probe=surface", "--probe=trajectory"]) == 0
    assert "Training 0 of 2" in capsys.readouterr().out
    run = research.load(tmp_path)[1]
    assert len(run.weights("layer_1/bias")) == len(run.series("test/loss")) == 11
    replay = research.replay(run)
    loss = replay.loss(training=False)
    centre = loss(replay[-1].params, replay.examples(60)).item()
    assert run.series("surface/loss").values[0, 12, 12] == pytest.approx(centre, rel=1e-5)
    assert main([*flags.split(), "--analyze_only", "--set=surface_points=7"]) == 2
    again = [*flags.split(), "--analyze_only", "--probe=surface"]
    assert main([*again, "--set=width=5"]) == 2
    assert main([*again, "--set=surface_points=3"]) == 0
    assert research.load(tmp_path)[1].series("surface/loss").shape == (1, 3, 3)
    assert run.series("trajectory/path_loss").values[0, -1] == pytest.approx(centre, rel=1e-5)


def test_changed_code_or_data_gives_new_runs_and_keeps_the_old(pictures, tmp_path):
    def launch():
        command = [sys.executable, "-B", LAUNCH, "--config=study.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return [run.final_loss for run in research.load(tmp_path / "runs" / "study")]

    data = dict(np.load(pictures))
    np.savez(tmp_path / "data.npz", **data)
    (tmp_path / "study.py").write_text(STUDY)
    (tmp_path / "slopes.py").write_text("SLOPE = 1")
    first = launch()
    (tmp_path / "slopes.py").write_text("SLOPE = 2")
    second = launch()
    np.savez(tmp_path / "data.npz", **data | {"x_train": 255 - data["x_train"]})
    third = launch()
    assert len(set(third)) == 3 and second[1:] == first and third[0] not in second
    assert len(research.load(tmp_path / "runs" / "study", latest=True)) == 1

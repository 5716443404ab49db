"""Several devices, several processes, and programs for devices that are not here."""

import functools
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from test_own_models import Residual

import research
from benchmarks.kills import check_begins, stored
from research.measurements import PROBES
from research.models.own import MODELS
from research.training import loops
from research.training.plan import Planner
from research.training.trainer import Trainer

ROOT = Path(__file__).parent.parent
STUDY = """
import research
from research.report import Study

study = Study("Devices", "Does it matter where a run trains?")

def runs(scale):
    base = research.RunConfig().set(hidden=(24,), batch_size=16, steps=STEPS, checkpoint_every=50)
    base = base.set({"data.name": DATA}, norm="batch", eval_every=0, weights_every=50)
    return [base.set(seed=seed) for seed in range(4)]
"""
FOUR_DEVICES = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}


def start(study, workdir, *flags, **environment):
    command = [sys.executable, ROOT / "launch.py", f"--config={study}", f"--workdir={workdir}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.Popen([*command, *flags], env=environment, **pipes)


def finish(process, status=0):
    try:
        out = process.communicate(timeout=280)[0]
    finally:
        process.kill()
    assert process.returncode == status, out
    return out


def start_two(study, *workdirs):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--process_count=2"
    flags = "--distributed", *cluster
    return [start(study, workdirs[-i], *flags, f"--process_index={i}") for i in range(2)]


def wait_for_a_save(workdir, processes):
    while not any(workdir.glob("*/segment_000001")):
        assert all(process.poll() is None for process in processes)
        time.sleep(0.02)


@pytest.fixture(scope="module")
def study(pictures, tmp_path_factory):
    path = tmp_path_factory.mktemp("devices") / "study.py"
    path.write_text(STUDY.replace("DATA", repr(str(pictures))).replace("STEPS", "600"))
    return path


@pytest.fixture(scope="module")
def alone(study):
    finish(start(study, study.parent / "alone"))
    return stored(study.parent / "alone")


def check_same(workdir, alone):
    check_begins(alone, stored(workdir))
    check_begins(stored(workdir), alone)


def test_runs_spread_over_four_devices(study, alone, tmp_path):
    process = start(study, tmp_path, **FOUR_DEVICES)
    wait_for_a_save(tmp_path, [process])
    check_begins(alone, stored(tmp_path))  # While it is being written.
    finish(process)
    check_same(tmp_path, alone)
    assert {run.provenance[0]["device_ids"][0] for run in research.load(tmp_path)} == {0, 1, 2, 3}


def test_two_processes_share_a_sweep_through_a_kill_and_a_sigterm(study, alone, tmp_path):
    first, second = start_two(study, tmp_path)
    wait_for_a_save(tmp_path, [first, second])
    first.kill()
    for process in (first, second):  # JAX ends the second, since the coordinator is gone.
        process.communicate(timeout=200)
        assert process.returncode
    check_begins(alone, stored(tmp_path))

    first, second = start_two(study, tmp_path)
    while "Training" not in (line := second.stdout.readline()):
        assert line
    second.send_signal(signal.SIGTERM)
    assert all("Stopped, and saved" in finish(process, 130) for process in (first, second))

    outs = [finish(process) for process in start_two(study, tmp_path)]
    assert ["Report:" in out for out in outs] == [True, False]
    check_same(tmp_path, alone)
    runs = research.load(tmp_path)
    assert len(runs) == 4 and len({p["device_ids"][0] for r in runs for p in r.provenance}) == 2


def test_processes_that_share_no_work_directory_say_so(study, tmp_path):
    for process in start_two(study, tmp_path / "a", tmp_path / "b"):
        assert "shared file system" in finish(process, 2)


SHARDED = """
import sys, jax, research
from research.training.plan import Planner
from research.training.trainer import Trainer
from research.training import loops

probes = dict.fromkeys(["drift", "step_sweep", "activations", "sharpness"], 4)
config = research.RunConfig().set(
    {"data.name": sys.argv[1]}, conv=(4,), hidden=(), norm="noisy_batch", activation="tanh",
    batch_size=18, steps=4, learning_rate=0.01, checkpoint_every=0, probes=probes,
)
for shard in (False, True):
    research.run_sweep([config], f"{sys.argv[2]}/{shard}", shard_batch=shard)
(run,) = Planner().plan([config.set(conv=(), hidden=(8,), batch_size=16)])
t = Trainer([run.config], run.programs, jax.sharding.Mesh(jax.devices(), ("batch",)))
advance = jax.jit(lambda *given: loops.advance(t.options._replace(tiny_on_cpu=False), *given))
lowered = advance.lower((t.state, t.feed()), run.programs.update, t.batch, t.train, 0, 1)
assert "all-reduce" in lowered.compile().as_text()

def narrow(w, x):
    return jax.numpy.tanh(jax.numpy.tanh(x @ w) @ w).mean()

w, x = jax.device_get((jax.numpy.eye(8), jax.random.normal(jax.random.key(0), (128, 8))))
expected = research.step_sweep(narrow, w, [1.0], batch=x).loss.item()
with jax.set_mesh(jax.make_mesh((4,), ("d",))):
    found = research.step_sweep(narrow, w, [1.0], batch=jax.device_put(x, jax.P("d")))
assert abs(found.loss.item() - expected) < 1e-6
"""


def test_a_sharded_batch_gives_whole_batch_statistics_and_probes(pictures, tmp_path):
    command = [sys.executable, "-c", SHARDED, pictures, tmp_path]
    subprocess.run(command, env=os.environ | FOUR_DEVICES, cwd=ROOT, check=True, timeout=280)
    whole, sharded = (research.load(tmp_path / name)[0] for name in ("False", "True"))
    assert sharded.provenance[0]["device_ids"] == [0, 1, 2, 3]
    for name in whole.weight_names:
        np.testing.assert_allclose(sharded.weights(name), whole.weights(name), atol=1e-5)
    compared = "train/loss test/loss drift/l2 step_sweep/beta activations/std sharpness/value"
    for name in compared.split():
        np.testing.assert_allclose(sharded.series(name), whole.series(name), rtol=2e-3)


@pytest.mark.parametrize("own", [False, True], ids=["built-in", "own"])
@pytest.mark.parametrize(("backend", "platform"), [("gpu", "cuda"), ("tpu", "tpu")])
def test_every_program_lowers_for_an_accelerator(backend, platform, own, small, monkeypatch):
    MODELS["residual"] = Residual
    built_in = {"conv": (8, 8), "hidden": (4,), "norm": "noisy_batch"}
    residual = {"model.name": "residual", "hidden": research.RunConfig().model.hidden}
    config = small.set(residual if own else built_in, dropout=0.1, augment=True)
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    (run,) = Planner().plan([config.set(probes={"sharpness": 1})])
    programs = run.programs
    at = Trainer([run.config], programs, jax.devices()[0])
    own_arrays, shared = (at.state, at.feed()), (at.batch, at.train, 0)
    names = [name for name in PROBES if not (own and name == "norm_gradient")]
    calls = [
        (loops.advance, 0, (own_arrays, programs.update, *shared, 1)),
        (loops.advance, 4, (own_arrays, programs.update, *shared, 1)),
        (loops.evaluate, 0, (at.state, programs.evaluate, at.test)),
        *(
            (loops.measure, 0, ((*own_arrays, at.memory.get(n)), programs.probe(n), *shared))
            for n in names
        ),
    ]
    for loop, kept, arguments in calls:
        program = jax.jit(functools.partial(loop, at.options._replace(kept_states=kept)))
        text = program.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        products = [line for line in text.splitlines() if "stablehlo.convolution" in line]
        assert products and all("HIGHEST" in line for line in products)
        assert "lapack" not in text
    jax.clear_caches()

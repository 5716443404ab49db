"""A stored run is used again exactly when today's code computes it."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import research
from research.data import batches
from research.errors import InputError, MissingRuns
from research.launching import cache
from research.losses import LOSSES
from research.measurements import PROBES, Probe
from research.models import network, norms
from research.models.activations import ACTIVATIONS, Activation
from research.models.initializers import INITIALIZERS, Initializer
from research.models.own import MODELS
from research.optimizers import OPTIMIZERS, SCHEDULES
from research.training import identity, task
from research.training.plan import Planner
from research.training.trainer import Trainer

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests" / "stored"
XOR = research.RunConfig().set(
    {"data.name": "xor", "optimizer.name": "momentum"},
    hidden=(4,),
    norm="batch",
    batch_size=3,
    steps=8,
    weights_every=4,
    checkpoint_every=0,
    probes={"size": 4},
)


def half_slope(x):
    return jax.nn.relu(x) / 2 + jax.lax.stop_gradient(jax.nn.relu(x) / 2)


EDITS = {
    "activation": (ACTIVATIONS, "relu", Activation(jax.nn.elu)),
    "derivative": (ACTIVATIONS, "relu", Activation(half_slope)),
    "initializer": (INITIALIZERS, "glorot", Initializer(jax.random.normal)),
    "constant": (vars(norms), "EPSILON", 1e-2),
    "statistics": (vars(network), "STATISTICS_MOMENTUM", 0.5),
    "loss": (LOSSES, "cross_entropy", LOSSES["squared_error"]),
    "optimizer": (OPTIMIZERS, "momentum", lambda config: optax.trace(0.5)),
    "schedule": (SCHEDULES, "constant", lambda *_: lambda step: 1.0 - 0.5 * (step >= 5)),
    "data order": (vars(task), "batch_indices", lambda *a: 3 - batches.batch_indices(*a)),
    "probe": (PROBES, "size", Probe(lambda step: {"size": 2 * size(step)["size"]})),
}


def size(step):
    return {"size": jnp.abs(step.params["layer_1"]["kernel"]).sum()}


@pytest.fixture(autouse=True)
def size_probe():
    PROBES["size"] = Probe(size)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("identity")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PROBES, "size", Probe(size))
        research.run_sweep([XOR], workdir)
    return workdir


@pytest.fixture
def workdir(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs")


def upgrade(monkeypatch):
    """As a new JAX would, this gives every program another digest."""
    digest = identity.digest
    monkeypatch.setattr(identity, "digest", lambda value: digest([value, "new"]))


@pytest.mark.parametrize("upgraded", [False, True], ids=["same libraries", "new libraries"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_gives_a_new_run_and_replay_refuses_the_old(edit, upgraded, workdir, monkeypatch):
    (old,) = research.load(workdir)
    if upgraded:
        upgrade(monkeypatch)
    monkeypatch.setitem(*EDITS[edit])
    (new,) = research.run_sweep([XOR], workdir)
    assert new.path != old.path and len(research.load(workdir)) == 2
    with pytest.raises(InputError, match="has changed"):
        research.replay(old).probe("size")


def test_undoing_an_edit_finds_the_first_run_and_seeds_of_both_are_never_pooled(workdir):
    (old,) = research.load(workdir)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(norms), "EPSILON", 1.0001e-5)
        research.run_sweep([XOR.set(seed=1)], workdir)
    with pytest.raises(MissingRuns, match="different code"):
        research.load(workdir).series("train/loss")
    runs = research.run_sweep([XOR, XOR.set(seed=1)], workdir)
    assert runs[0].path == old.path and runs.series("train/loss").sizes["seed"] == 2


def test_new_libraries_keep_the_run_and_then_see_even_a_tiny_edit(workdir, monkeypatch):
    (old,) = research.load(workdir)
    upgrade(monkeypatch)
    runs = research.run_sweep([XOR, XOR.set(seed=1)], workdir)
    assert runs[0].path == old.path and runs.series("train/loss").sizes["seed"] == 2
    monkeypatch.setitem(vars(norms), "EPSILON", 1.0001e-5)
    assert research.run_sweep([XOR], workdir)[0].path != old.path


def test_a_model_that_calls_back_into_python_is_judged_by_its_numbers(tmp_path):
    def build(factor):
        def apply(params, x):
            x = jax.pure_callback(lambda x: factor * x, x, x, vmap_method="sequential")
            return x @ params["w"]

        return lambda config, shape, outputs, rngs: ({"w": rngs.normal((2, 2))}, apply)

    config = XOR.set({"model.name": "mine"}, hidden=(200, 100), norm="none", probes={})
    paths = []
    for factor in (1, 1, 2):
        MODELS["mine"] = build(factor)
        paths.append(research.run_sweep([config], tmp_path)[0].path)
    assert paths[0] == paths[1] != paths[2]


STUDY = """
import os, research, nets.mlp
from research.models.own import MODELS

MODELS["mine"] = lambda config, shape, outputs, rngs: nets.mlp.build(rngs, os.environ["SLOPE"])

def runs(scale):
    fields = {"model.name": "mine", "data.name": "xor"}
    return [research.RunConfig().set(fields, batch_size=None, steps=3, checkpoint_every=0)]
"""
NET = """
from flax import nnx

def build(rngs, slope):
    bend = lambda x: nnx.leaky_relu(x, float(slope))
    return nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), bend, nnx.Linear(4, 2, rngs=rngs))
"""


def test_launches_follow_a_package_and_the_environment_but_not_a_move(tmp_path):
    site = tmp_path / "site-packages"
    (site / "nets").mkdir(parents=True)  # Installed, and with no __init__.py.

    def left_to_train(config, slope, net=NET):
        (site / "nets" / "mlp.py").write_text(net)
        command = [sys.executable, "-B", ROOT / "launch.py", f"--config={config}", "--workdir=w"]
        environment = os.environ | {"PYTHONPATH": str(site), "SLOPE": slope}
        flags = ["--dry_run"] * (tmp_path / "w").exists()
        out = subprocess.check_output(command + flags, cwd=tmp_path, env=environment, text=True)
        return "0 runs to train" not in out

    (tmp_path / "study.py").write_text(STUDY)
    assert left_to_train("study.py", "0.1")
    assert left_to_train("study.py", "0.2")
    assert left_to_train("study.py", "0.1", NET.replace("leaky_relu", "elu"))
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved" / "renamed.py").write_text("# A comment.\n" + STUDY)
    assert not left_to_train("moved/renamed.py", "0.1", NET.replace("bend", "activation"))


def test_an_edit_in_a_clone_of_the_package_gives_a_new_run(workdir, tmp_path):
    clone = shutil.copytree(ROOT / "research", tmp_path / "clone" / "research")
    source = clone / "models" / "activations.py"
    source.write_text(source.read_text().replace("(jax.nn.relu)", "(jax.nn.relu6)"))
    config = XOR.set(probes={})
    (old,) = research.run_sweep([config], workdir)
    code = f"from research.config import *; import research; research.run_sweep([{config}], 'runs')"
    environment = os.environ | {"PYTHONPATH": str(clone.parent)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert research.load(workdir, latest=True)[0].path != old.path


@pytest.mark.parametrize("version", [1, 2])
def test_old_formats_resume_where_the_code_computes_the_same(version, tmp_path, monkeypatch):
    workdir = shutil.copytree(STORED / f"workdir_{version}", tmp_path / "runs")
    configs = runpy.run_path(str(STORED / f"study_{version}.py"))["runs"]("quick")
    expected = json.loads((STORED / f"workdir_{version}.json").read_text())
    known = expected["stored"] | expected["unbroken"]
    before = {run.path for run in research.load(workdir)}
    with monkeypatch.context() as patch:
        patch.setitem(*EDITS["optimizer"])
        patch.setitem(OPTIMIZERS, "adam", lambda config: optax.scale_by_adam(b1=0.5))
        edited = research.run_sweep(configs[-1:], workdir)
    assert edited[0].path not in before
    for run in research.run_sweep(configs, workdir):
        assert run.path in before and run.status == "finished"
        for name, series in known[f"{run.path.name[-10:]}:{run.config.seed}"]["series"].items():
            np.testing.assert_allclose(run.series(name), series["values"], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("fields", "path", "values"),
    [
        ({"schedule": "cosine"}, "optimizer.drops", [(0.5,), (0.25,)]),
        ({"optimizer.name": "sgd"}, "optimizer.momentum", [0.5, 0.9]),
        ({}, "optimizer.name", ["adam", "adamw"]),
        ({}, "model.dense_pieces", [2, 3]),
        ({"hidden": ()}, "model.activation", ["relu", "tanh"]),
        ({}, "train.batch_size", [4, None]),
        ({}, "probe_options.step_sizes", [(1.0,), (2.0,)]),
    ],
)
def test_sweeping_a_field_that_changes_nothing_is_refused(fields, path, values, tmp_path):
    configs = [XOR.set(fields).set({path: v}, seed=seed) for v in values for seed in (0, 1)]
    with pytest.raises(InputError, match=f"{path} changes nothing"):
        research.run_sweep(configs, tmp_path)


def test_a_field_that_matters_in_part_of_a_grid_is_accepted():
    grid = [XOR.set(schedule=s, drops=(d,)) for s in ("cosine", "step") for d in (0.25, 0.5)]
    assert len(Planner().plan(grid)) == 4


def test_the_disk_cache_drops_cut_entries_and_the_oldest_over_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = tmp_path / "dynamics-lab" / "programs"

    def compile_three():
        with cache.programs_on_disk():
            for power in (2, 3, 4):
                jax.jit(lambda x, power=power: x**power)(np.ones(7, np.float32))
        return {entry: entry.stat().st_size for entry in folder.glob("*-cache")}

    whole = compile_three()
    cut, oldest, newest = whole
    cut.write_bytes(cut.read_bytes()[:50])
    assert compile_three().keys() == whole.keys() and cut.stat().st_size > 50
    assert jax.config.values["jax_compilation_cache_dir"] is None

    os.utime(oldest, (0, 0))
    monkeypatch.setattr(cache, "MAX_BYTES", cut.stat().st_size + whole[newest])
    cache.tidy(folder)
    assert set(folder.glob("*-cache")) == {cut, newest}


LINEAR = XOR.set({"model.name": "mine"}, hidden=(200, 100), norm="none", probes={})


class Scaler:
    def __init__(self, factor):
        self.factor = np.float32(factor)

    def __repr__(self):
        return "Scaler"

    def __call__(self, x):
        return self.factor * np.asarray(x)


def test_code_that_no_trace_shows_is_still_told_apart(tmp_path):
    def launch(factor, seed=0, **fields):
        def apply(params, x):
            return jax.pure_callback(Scaler(factor), x, x, vmap_method="sequential") @ params

        MODELS["mine"] = lambda config, shape, outputs, rngs: (rngs.normal((2, 2)), apply)
        return research.run_sweep([LINEAR.set(seed=seed, **fields)], tmp_path)[0].path

    assert launch(1) == launch(1)
    launch(1, seed=1)
    assert research.load(tmp_path).series("train/loss").sizes["seed"] == 2
    launch(3, seed=2)
    with pytest.raises(MissingRuns, match="different code"):
        research.load(tmp_path).series("train/loss")
    assert launch(1) != launch(3)
    # The trace still tells an edit that the steps which are taken again would not reach.
    before = launch(1, steps=40, weights_every=0)
    SCHEDULES["constant"] = lambda *_: lambda step: 1.0 - 0.5 * (step == 39)
    assert launch(1, steps=40, weights_every=0) != before


def test_a_builder_that_draws_without_a_seed_keeps_its_run(tmp_path):
    MODELS["mine"] = lambda *_: (np.random.default_rng().normal(size=(2, 2)), lambda w, x: x @ w)
    first, again = (research.run_sweep([LINEAR], tmp_path)[0] for _ in range(2))
    assert first.path == again.path


def test_a_bias_that_only_rounding_moves_does_not_hide_an_unchanged_run(tmp_path, monkeypatch):
    def build(config, shape, outputs, rngs):
        return nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))

    MODELS["mine"], config = build, LINEAR.set({"optimizer.name": "adam"}, weights_every=2)
    (run,) = research.run_sweep([config], tmp_path)
    programs = Planner().plan([config])[0].programs
    state = Trainer([config], programs, jax.devices()[0]).state
    adrift = identity._adrift(programs, state, programs.task.source.train)
    weights = {name for name in adrift if name.startswith("weights/")}
    assert weights == {"weights/layers/0/bias", "weights/layers/1/mean"}
    # Another order of the examples in a batch changes nothing but the rounding.
    monkeypatch.setattr(task, "batch_indices", lambda *a: batches.batch_indices(*a)[:, ::-1])
    monkeypatch.setattr(identity, "versions", lambda: "another release")
    assert research.run_sweep([config], tmp_path)[0].path == run.path


def test_an_idle_option_is_refused_beside_one_that_matters():
    MODELS["mine"] = lambda *_, scale, idle: (jnp.ones((2, 2)), lambda w, x: scale * x @ w)
    configs = [LINEAR.set(options={"scale": a, "idle": b}) for a in (1, 2) for b in (1, 2)]
    with pytest.raises(InputError, match=r"options\.idle changes nothing"):
        Planner().plan(configs)

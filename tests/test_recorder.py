import contextlib
import dataclasses
import functools
import os
import re
import types
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import research
from research.launching import reporting
from research.measurements import PROBES, Probe
from research.store import loop_writer
from research.training import live_loss

X = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
BATCH = {"x": X, "y": X[:, :1] * X[:, 1:2]}


@pytest.fixture(autouse=True)
def no_failure_is_passed_over(monkeypatch):
    """Where warnings are errors, the recorder only shows its own."""
    monkeypatch.setattr(warnings, "showwarning", lambda message, *_: pytest.fail(str(message)))


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(reporting, "analyze", lambda *_, **__: 0)


def product(params, x):
    return params["a"] * params["b"] * x


def start():
    return {"a": jnp.array(2.0), "b": jnp.array(3.0)}


@functools.partial(jax.jit, donate_argnums=0)
def descend(params):
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, jax.grad(product)(params, 1.0))


def test_a_loop_that_donates_is_recorded_in_closed_form(tmp_path, no_report):
    params, probes = start(), {"drift": 2, "step_sweep": 1, "sharpness": 5}
    with research.Recorder(tmp_path, product, probes=probes) as recorder:
        for step in range(7):
            recorder.step(params, 1.0)
            params = descend(params)
            recorder.log({"recall@5": step, "optimizer/rate": 0.1})
    (run,) = research.load(tmp_path)
    a, b = np.array(
        [np.linalg.matrix_power([[1, -0.1], [-0.1, 1]], n) @ [2, 3] for n in range(7)]
    ).T
    assert (run.status, run.step, run.config.train.steps) == ("finished", 6, 6)
    np.testing.assert_allclose(run.series("train/loss"), a * b, rtol=1e-5)
    assert run.weights("a").steps.tolist() == [0, 1, 2, 4, 6]
    np.testing.assert_allclose(run.weights("a")[:], a[[0, 1, 2, 4, 6]], rtol=1e-5)
    np.testing.assert_allclose(run.series("drift/l2").sel(layer="b"), 0.1 * b[:5:2], rtol=1e-5)
    np.testing.assert_allclose(run.series("step_sweep/step_size").sel(size=1), [0.1] * 6, rtol=1e-5)
    np.testing.assert_allclose(run.series("sharpness/value"), [1] * 3, rtol=1e-3)
    assert run.series("recall@5").values.tolist() == list(range(7))
    assert "optimizer/rate" in run.series_names and run.weight_names == ["a", "b"]
    with pytest.raises(research.InputError, match="your own loop"):
        research.replay(run)


def test_a_loop_may_refill_its_batch_and_change_or_donate_what_it_logs(tmp_path, no_report):
    def mean(params, batch):
        return batch.mean() + 0 * jnp.tanh(batch @ params).mean()

    add_one = jax.jit(lambda count: count + 1, donate_argnums=0)
    params, batch = jnp.ones((784, 16)), np.zeros((128, 784), np.float32)
    counts = {"numpy": np.zeros(()), "jax": jnp.zeros(()), "nnx": nnx.Variable(jnp.zeros(()))}
    with research.Recorder(tmp_path, mean) as recorder:
        for step in range(40):
            batch[:] = step
            recorder.step(params + step, batch)
            recorder.log(counts)
            counts["numpy"] += 1
            counts["nnx"][...] += 1
            counts["jax"] = add_one(counts["jax"])
    for name in ("train/loss", *counts):
        np.testing.assert_allclose(recorder.run.series(name), range(40), rtol=1e-4, err_msg=name)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.stem, self.norm = nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.drop, self.head = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.stem(x)))))


def squared_error(model, batch):
    return jnp.mean((model(batch["x"]) - batch["y"]) ** 2)


@nnx.jit
def train_step(model, optimizer):
    loss, gradient = nnx.value_and_grad(squared_error)(model, BATCH)
    optimizer.update(model, gradient)
    return loss


def test_an_nnx_loop_gets_a_report_and_trains_as_it_would_have(tmp_path):
    def train(record):
        model = Net(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        return [(record(model, BATCH), train_step(model, optimizer))[1].item() for _ in range(20)]

    probes = {"drift": 5, "layer_stats": 5, "activations": 5}
    with research.Recorder(tmp_path, squared_error, probes=probes, tag="<b>") as recorder:
        losses = train(recorder.step)
    assert losses == train(lambda *_: None)
    run = recorder.run
    np.testing.assert_allclose(run.series("train/loss"), losses, rtol=1e-5)
    assert run.layers == ["stem", "norm", "head"] and list(run.findings) == [0, 19]
    expected = {"mode": "training", "batch_size": 16, "precision": "float32"}
    assert run.series("drift/cosine").attrs == expected
    assert "Gradient drift" in (tmp_path / "report.html").read_text()


ADAM = optax.adam(0.01)


def test_a_loop_that_raises_keeps_what_it_had(tmp_path, no_report):
    with pytest.raises(ZeroDivisionError), research.Recorder(tmp_path, product) as recorder:
        for step in range(5):
            recorder.step(start(), 1 / (3 - step))
    (run,) = research.load(tmp_path)
    assert run.status == "unfinished" and "ZeroDivisionError" in run.error
    np.testing.assert_allclose(run.series("train/loss"), [2, 3, 6])


@pytest.mark.filterwarnings("ignore:No weight")
def test_only_a_loss_that_stays_broken_is_a_divergence(tmp_path, no_report):
    for tag, last in [("skips", 0.5), ("diverges", np.inf), ("skips", 0.25)]:
        with research.Recorder(tmp_path, product, tag=tag) as recorder:
            for x in (1.0, np.nan, 1.0, np.inf, last):
                recorder.step(start(), x)
    diverges, skips = research.load(tmp_path, latest=True)
    assert (diverges.status, diverges.step) == ("diverged", 3)
    assert (skips.status, skips.final_loss) == ("finished", 1.5)
    assert len(research.load(tmp_path)) == 3


def test_a_loop_that_never_updates_has_not_converged_whatever_its_batches(tmp_path, no_report):
    with pytest.warns(UserWarning, match="No weight"), research.Recorder(tmp_path, product) as loop:
        for x in (3.0, 2.0, 1.0):
            loop.step(start(), x)
    assert not loop.run.converged


def test_given_the_optimizer_it_names_a_step_that_is_too_large(tmp_path, no_report):
    def bowl(params, x):
        return jnp.square(x @ params["w"]).mean()

    params = {"w": jnp.eye(3)}
    with research.Recorder(tmp_path, bowl, optimizer=optax.sgd(9.0)) as recorder:
        for _ in range(4):
            recorder.step(params, X)
            params = {"w": params["w"] - 9 * jax.grad(bowl)(params, X)["w"]}
    assert [found["kind"] for found in recorder.run.findings[0]] == ["step_too_large"]


def test_a_loss_that_reads_a_global_model_gets_the_current_one(tmp_path, no_report, monkeypatch):
    params = {"a": jnp.array(2.0)}
    for power, curvature in [(2, 2), (3, 12)]:
        monkeypatch.setitem(globals(), "MODEL", lambda params, x, n=power: (params["a"] * x) ** n)
        with research.Recorder(tmp_path, of_global_model, probes={"sharpness": 1}) as recorder:
            recorder.step(params, 1.0)
        assert recorder.run.series("train/loss").item() == 2**power
        assert recorder.run.series("sharpness/value").item() == pytest.approx(curvature)
        found = research.sharpness(of_global_model, params, batch=1.0)
        assert found.value == pytest.approx(curvature)


def of_global_model(params, x):
    return MODEL(params, x)


def test_misuse_is_explained(tmp_path, no_report):
    with pytest.raises(research.InputError, match="Did you mean 'drift'"):
        research.Recorder(tmp_path, product, probes={"drif": 1})
    recorder = research.Recorder(tmp_path, product)
    with pytest.raises(research.InputError, match="with research"):
        recorder.step(start(), 1.0)
    with recorder:
        with pytest.raises(research.InputError, match="outside your jitted"):
            jax.jit(recorder.step)(start(), 1.0)
        with pytest.raises(research.InputError, match="needs the batch"):
            recorder.step(start(), None)
        recorder.step(start(), 1.0)
        with pytest.raises(research.InputError, match="single numbers"):
            recorder.log({"losses": np.ones(3)})
    (tmp_path / "file").touch()
    with pytest.raises(research.InputError, match="Cannot write"):
        research.Recorder(tmp_path / "file" / "runs", product).__enter__()


def two_layers(params, x):
    return jnp.mean((jnp.tanh(x @ params["a"]["w"]) @ params["b"]["w"] - x[:, :1]) ** 2)


def two_layers_start():
    return {"a": {"w": jnp.eye(3, 4) + 0.1}, "b": {"w": jnp.linspace(-1, 2, 4)[:, None]}}


@pytest.mark.parametrize(
    ("updates_at", "probed_at", "activations_at"),
    [
        (range(3, 12, 4), [3, 7, 11], [3, 7, 11, 12]),  # Accumulation over four batches.
        ([0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11], [0, 6, 10], [0, 6, 10, 12]),  # A skipped step.
        ([11], [11], [5, 10, 11, 12]),  # A frozen phase.
    ],
)
def test_a_probe_waits_for_a_real_update(
    updates_at, probed_at, activations_at, tmp_path, no_report
):
    params, history = two_layers_start(), []
    probes = {"drift": 5, "step_sweep": 5, "sharpness": 5, "activations": 5}
    with research.Recorder(tmp_path, two_layers, probes=probes) as recorder:
        for step in range(13):
            recorder.step(params, X)
            history.append(params)
            if step in updates_at:
                params = jax.tree.map(lambda w, g: w - 0.1 * g, params, GRADIENT(params, X))
    drift = recorder.run.series("drift/l2").sel(layer="b")
    assert drift.step.values.tolist() == probed_at
    for step in probed_at:
        moved = history[step] | {"a": history[step + 1]["a"]}
        change = GRADIENT(moved, X)["b"]["w"] - GRADIENT(history[step], X)["b"]["w"]
        np.testing.assert_allclose(drift.sel(step=step), np.linalg.norm(change), rtol=1e-3)
    sizes = recorder.run.series("step_sweep/step_size").sel(size=1)
    np.testing.assert_allclose(sizes, [0.1] * len(probed_at), rtol=1e-3)
    assert recorder.run.series("sharpness/value").step.values.tolist() == [0, 5, 10, 12]
    assert recorder.run.series("activations/dead").step.values.tolist() == activations_at


GRADIENT = jax.jit(jax.grad(two_layers))


def test_a_probe_of_ones_own_sees_the_number_the_batches_and_any_loss(tmp_path, no_report):
    def look(step):
        half = step.loss(step.params, step.batch[:2])
        return {"number": step.number, "half": half, "next": step.following().batch.sum()}

    PROBES["look"] = Probe(look)
    loss = lambda params, x: params["a"] * x.sum()  # noqa: E731
    with research.Recorder(tmp_path, loss, probes={"look": 1}) as recorder:
        for step in range(3):
            recorder.step({"a": jnp.array(step + 1.0)}, np.full(4, step + 1.0))
    found = [recorder.run.series(f"look/{k}").values.tolist() for k in ("number", "half", "next")]
    assert found == [[0, 1], [2, 8], [8, 12]]


def test_what_the_loop_did_not_state_is_unknown(tmp_path):
    for stated in ({}, {"learning_rate": 0.1, "optimizer.name": "adam"}):
        with research.Recorder(tmp_path, product, **stated) as recorder:
            for step in range(3):
                recorder.step({"a": jnp.array(2.0 - step / 2), "b": jnp.array(3.0)}, 1.0)
                recorder.log({"step": step, "tokens": 2**60 + step, "mixed": step * 0.5 or 0})
    silent, stated = research.load(tmp_path)
    old = research.load(Path(__file__).parent / "stored" / "workdir_2").where(tag="loop")[0]
    unseen = ["optimizer.name", "learning_rate", "momentum", "hidden", "activation", "train.loss"]
    assert {run.config.get(path) for run in (silent, old) for path in unseen} == {None}
    assert (old.config.train.steps, old.config.probes) == (4, {"drift": 2})
    assert (stated.config.get("learning_rate"), stated.config.optimizer.momentum) == (0.1, None)
    for path in [silent.path / "run.json", tmp_path / "report.html", *tmp_path.rglob("*.csv")]:
        assert not re.search(r"\bsgd\b|glorot|cross_entropy", path.read_text()), path
    with pytest.raises(research.InputError, match="learning_rate must be a finite number"):
        research.RunConfig().set(learning_rate=None)


def test_logged_numbers_keep_their_precision(tmp_path, no_report, monkeypatch):
    monkeypatch.setattr(loop_writer, "MAX_ENTRIES", 2)  # So that the types differ by segment.
    logs = {
        "time": [1.8e9 + 0.001 * step for step in range(5)],
        "tokens": [2**62 + step for step in range(5)],
        "count": [jnp.int32(2**30 + step) for step in range(5)],
        "grows": [0, 1, 2, 2.5, 10**30],
        "narrow": [jnp.bfloat16(0.5), np.float16(0.25), np.array([True]), 1e-300, np.nan],
    }
    with research.Recorder(tmp_path, product, checkpoint_every=1) as recorder:
        for step in range(5):
            recorder.step(start() | {"a": 1.0 + step}, 1.0)
            recorder.log({"time": -1.0})  # The later number at one step counts.
            recorder.log({name: values[step] for name, values in logs.items()})
    logs |= {"grows": [0, 1, 2, 2.5, 1e30], "narrow": [0.5, 0.25, 1, 1e-300, np.nan]}
    logs["count"] = [2**30 + step for step in range(5)]
    for name, values in logs.items():
        np.testing.assert_equal(recorder.run.series(name).values.tolist(), values)


def test_a_bad_name_or_value_is_refused_at_once_and_loses_nothing(tmp_path, no_report):
    names = ["val.loss", "train.loss", "weights/a", "drift/l2", "", "a\0b", "\ud800", "x" * 999, 3]
    values = [None, "1", 1j, [1, 2], jnp.ones(2), {}]
    with research.Recorder(tmp_path, product, probes={"drift": 9}) as recorder:
        recorder.step(start(), 1.0)
        recorder.log({"val/loss": 1, "x": 2, "x@0": 3, "../up": 4, "weights/norm": 5})
        for bad in [*({name: 0} for name in names), *({"y": value} for value in values)]:
            with pytest.raises(research.InputError):
                recorder.log(bad | {"good": 6})
    run = recorder.run
    assert [run.series(name).item() for name in run.series_names] == [6, 1, 2, 3, 4, 5, 6]


class Trainer:
    """A loss that is a method, and reads its weight from a nested setting."""

    def __init__(self):
        self.settings, self.steps = types.SimpleNamespace(weight=1.0), 0

    def loss(self, params, x):
        return self.weight() * params["a"] * x

    def weight(self):
        return self.settings.weight


@dataclasses.dataclass(slots=True)
class Slotted:
    w: float


def changing(kind, monkeypatch):
    """A loss that is weight * a * x, and the way to set its weight."""
    held, array, layer = {}, np.ones(1, np.float32), nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    trainer, weight = Trainer(), None

    slotted, many, mask = Slotted(1.0), {}, np.ones(2**17, np.float32)
    anchor = target = jnp.ones(())

    def retarget(value):
        nonlocal target
        target = anchor if value == 1 else jnp.array(value)

    def rebind(value):
        nonlocal weight
        if weight is not None:
            weight.delete()  # As a step that donates it would.
        weight = jnp.full(1, value)

    return {
        "global": (
            of_global_model,
            lambda w: monkeypatch.setitem(globals(), "MODEL", lambda p, x: w * p["a"] * x),
        ),
        "dict": (lambda p, x: held["w"] * p["a"] * x, lambda w: held.update(w=w)),
        "numpy": (lambda p, x: (array * 1)[0] * p["a"] * x, array.fill),
        "slots": (
            lambda p, x: getattr(slotted, "w", 0) * p["a"] * x,
            lambda w: setattr(slotted, "w", w),
        ),
        "many": (
            lambda p, x: many[0] * p["a"] * x,
            lambda w: many.update(dict.fromkeys(range(99), w)),
        ),
        "large": (lambda p, x: (mask * 1)[5] * p["a"] * x, mask.fill),
        "alias": (lambda p, x: anchor * target * p["a"] * x, retarget),
        "donated": (lambda p, x: weight[0] * p["a"] * x, rebind),
        "teacher": (
            lambda p, x: layer(jnp.ones(1))[0] * p["a"] * x,
            lambda w: layer.kernel.set_value(jnp.full((1, 1), w)),
        ),
        "method": (trainer.loss, lambda w: setattr(trainer.settings, "weight", w)),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    ["global", "dict", "numpy", "donated", "teacher", "method", "slots", "many", "large", "alias"],
)
def test_what_the_loss_closes_over_never_goes_stale(kind, tmp_path, no_report, monkeypatch):
    loss, set_weight = changing(kind, monkeypatch)
    weights = [1.0, 1.0, 1.0, 2.0, 2.0, 3.0, 4.0, 5.0, 5.0]
    with research.Recorder(tmp_path, loss, probes={"layer_stats": 3}) as recorder:
        for step, weight in enumerate(weights):
            set_weight(weight)
            recorder.step({"a": jnp.array(step + 1.0)}, 1.0)
    np.testing.assert_allclose(recorder.run.series("train/loss"), np.arange(1, 10) * weights)
    gradients = recorder.run.series("layer_stats/gradient_norm").values.ravel()
    np.testing.assert_allclose(gradients, weights[::3])


def test_a_change_that_only_a_trace_can_see_is_found_and_told(tmp_path, no_report, monkeypatch):
    def loss(params, x):
        return float(os.getenv("WEIGHT")) * params["a"] * x

    weights = [1, 1, 1, 1, 2, 3, 4]
    with pytest.warns(UserWarning, match="unnoticed"), research.Recorder(tmp_path, loss) as loop:
        for step, weight in enumerate(weights):
            monkeypatch.setenv("WEIGHT", str(weight))
            loop.step({"a": jnp.array(step + 1.0)}, 1.0)
    np.testing.assert_allclose(loop.run.series("train/loss"), np.arange(1, 8) * weights)


def test_a_steady_loop_is_seldom_traced_though_it_replaces_its_state(
    tmp_path, no_report, monkeypatch
):
    monkeypatch.setattr(live_loss, "CHECK_SHARE", 1e-9)
    traced = mock.Mock(wraps=live_loss.pure)
    monkeypatch.setattr(live_loss, "pure", traced)
    state = TrainState.create(apply_fn=two_layers, params=two_layers_start(), tx=optax.sgd(0.1))
    with research.Recorder(tmp_path, lambda params, x: state.apply_fn(params, x)) as recorder:
        for step in range(40):
            recorder.step(state.params, X[: 8 + step % 2])
            state = state.apply_gradients(grads=GRADIENT(state.params, X))
    assert traced.call_count == len([0, 1, 2, 4, 8, 16, 32, "the end"])


def test_a_model_that_changes_its_mode_is_recorded_in_each(tmp_path, no_report):
    model, expected = Net(nnx.Rngs(0)), []
    with research.Recorder(tmp_path, squared_error) as recorder:
        for mode in ("train", "train", "train", "eval", "train", "eval"):
            getattr(model, mode)()
            recorder.step(model, BATCH | {"names": np.array(["a", "b"])})
            expected.append(squared_error(model, BATCH))
            model.head.bias[...] += 0.1
    np.testing.assert_allclose(recorder.run.series("train/loss"), expected, rtol=1e-5)


@pytest.mark.parametrize("kind", ["nnx", "masked", "accumulating", "lbfgs", "plateau", "broken"])
def test_no_optimizer_loses_the_findings(kind, tmp_path, no_report):
    model = Net(nnx.Rngs(0))
    model.head.kernel[...] = model.head.kernel[...].at[0].set(np.nan)
    healthy = Net(nnx.Rngs(0))
    mask = jax.tree.map(lambda leaf: leaf.ndim > 1, nnx.state(healthy, nnx.Param))
    optimizer = {
        "nnx": nnx.Optimizer(healthy, ADAM, wrt=nnx.Param),
        "masked": optax.adamw(0.01, mask=mask),
        "accumulating": optax.MultiSteps(ADAM, 2),
        "lbfgs": optax.lbfgs(),
        "plateau": optax.chain(ADAM, optax.contrib.reduce_on_plateau()),
        "broken": optax.GradientTransformation(lambda _: 1 / 0, None),
    }[kind]
    told = pytest.warns(match="try the optimizer") if kind == "broken" else contextlib.nullcontext()
    with told, research.Recorder(tmp_path, squared_error, optimizer=optimizer) as recorder:
        recorder.step(healthy, BATCH)
        recorder.step(model, BATCH)
    findings = recorder.run.findings
    assert list(findings) == [0, 1] and findings[1][0]["kind"] == "non_finite"


@pytest.mark.parametrize("stored_as", [jnp.float32, jnp.bfloat16])
def test_a_16_bit_loop_is_measured_in_the_precision_that_is_stored(stored_as, tmp_path, no_report):
    def bowl(params, x):
        return jnp.square(x.astype(jnp.bfloat16) @ params["w"].astype(jnp.bfloat16)).mean()

    start = np.array([1.0, -2.0, 0.5])
    fields = {"probes": {"step_sweep": 1, "sharpness": 1}, "learning_rate": 0.01}
    with research.Recorder(tmp_path, bowl, **fields) as recorder:
        for scale in (1, 0.5):
            recorder.step({"w": jnp.asarray(scale * start, stored_as)}, X)
    hessian, run = 2 * np.float64(X).T @ X / len(X), recorder.run
    gradient = hessian @ start
    expected = {
        "train/loss": start @ gradient / 2,
        "step_sweep/beta": np.linalg.norm(hessian @ gradient) / np.linalg.norm(gradient),
        "sharpness/value": np.linalg.eigvalsh(hessian)[-1],
    }
    for name, value in expected.items():
        assert run.series(name).attrs["precision"] == "float32"
        np.testing.assert_allclose(run.series(name)[0], value, rtol=2e-4, err_msg=name)
    assert run.weights("w").dtype == stored_as and list(run.findings) == [0, 1]


def test_the_diagnosis_sees_an_overflow_of_float16(tmp_path, no_report):
    def loss(params, x):
        return jnp.square(x.astype(jnp.float16) @ params["w"].astype(jnp.float16)).mean()

    with research.Recorder(tmp_path, loss) as recorder:
        recorder.step({"w": jnp.full((3, 2), 1e3)}, X)
    assert recorder.run.findings[0][0]["kind"] == "non_finite"

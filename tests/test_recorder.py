import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import research
from research.launching import reporting

X = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
BATCH = {"x": X, "y": X[:, :1] * X[:, 1:2]}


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

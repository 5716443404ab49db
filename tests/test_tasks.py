"""Launches with a loss and batches of the user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from test_training import everything, same

import research
from research import data
from research.data.batches import batch_indices
from research.losses import LOSSES, Loss
from research.measurements import PROBES, Probe
from research.models.own import MODELS
from research.training.plan import Planner
from research.training.sweep import Sweep

RNG = np.random.default_rng(0)
POINTS = {"x": RNG.normal(size=(50, 3)), "more": (RNG.uniform(size=50), np.arange(50) % 3)}
HELD_OUT = jax.tree.map(lambda array: array[:21], POINTS)
BASE = research.RunConfig().set(
    {"model.name": "mine", "data.name": "mine"}, loss="mine", batch_size=8, steps=12
)


def weighted_error(params, batch):
    weight, column = batch["more"]
    error = batch["x"] @ params["w"] - batch["x"][jnp.arange(len(column)), column]
    return (weight * error**2).mean(), {"bias": error.mean()}


@pytest.fixture(autouse=True)
def parts():
    MODELS["mine"] = lambda config, shape, outputs, rngs: {"w": rngs.normal(shape["x"])}
    LOSSES["mine"] = weighted_error
    data.DATASETS["mine"] = lambda _: data.from_examples(POINTS, HELD_OUT)


def test_a_pytree_batch_and_its_metrics_match_a_float64_loop(tmp_path):
    run = research.run_sweep([BASE.set(seed=seed) for seed in (0, 1)], tmp_path)[1]
    x, (weight, column) = POINTS["x"], POINTS["more"]
    w, targets = run.weights("w")[0].astype(float), x[np.arange(50), column]
    for step, rows in enumerate(batch_indices(1, range(12), 50, 8)):
        error = x[rows] @ w - targets[rows]
        assert run.series("train/bias").values[step] == pytest.approx(error.mean(), abs=1e-5)
        w = w - 0.1 * 2 * x[rows].T @ (weight[rows] * error) / 8
    np.testing.assert_allclose(run.weights("w")[-1], w, atol=1e-5)
    error = (x @ w - targets)[:21]
    assert run.final("test/loss") == pytest.approx((weight[:21] * error**2).mean(), rel=1e-4)
    assert run.final("test/bias") == pytest.approx(error.mean(), abs=1e-5)


def test_guessing_is_unknown_unless_the_loss_states_it(tmp_path):
    LOSSES["stated"] = Loss(weighted_error, guessing=1e-3)
    (unknown,) = research.run_sweep([BASE.set(steps=60, batch_size=None)], tmp_path)
    (stated,) = research.run_sweep([unknown.config.set(loss="stated")], tmp_path)
    assert (unknown.data.chance_loss, unknown.converged) == (None, True)
    assert (stated.data.chance_loss, stated.converged) == (1e-3, False)


class Tower(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(not train, momentum=0.5, name="norm")(linen.Dense(6, name="stem")(x))
        return linen.Dense(4, name="head")(linen.Dropout(0.1)(linen.tanh(x), not train))


def contrastive(model, batch, key, mode):
    views = batch["x"] + 0.1 * jax.random.normal(key, (2, *batch["x"].shape))
    logits = model(views[0], **mode) @ model(views[1], **mode).T
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits))).mean()


def test_a_contrastive_linen_model_on_generated_data_is_probed_resumed_and_replayed(tmp_path):
    def draw(key, size, step):
        return {"x": jax.random.normal(key, (size, 3)), "step": step}

    MODELS["mine"], LOSSES["mine"] = lambda *_: Tower(), contrastive
    data.DATASETS["mine"] = lambda _: data.from_function(draw)
    config = BASE.set(probes={"drift": 4}, weights_every=4, checkpoint_every=4)
    (whole,) = research.run_sweep([config], tmp_path / "whole")
    assert whole.layers == ["stem", "norm", "head"] and whole.series("drift/l2")[:, 2].min() > 0
    assert whole.weights("batch_stats/norm/mean")[-1].any()

    (tmp_path / "stopped").mkdir()
    sweep = Sweep(tmp_path / "stopped")
    sweep.add(Planner().plan([config]))
    sweep.stopping.is_set = lambda: sweep.jobs[0].step >= 4
    sweep.train()
    (resumed,) = research.run_sweep([config], tmp_path / "stopped")
    assert [launch["from_step"] for launch in resumed.provenance] == [0, 4]
    same(everything(resumed), everything(whole))

    first, second = research.replay(whole)[1:3]
    assert (first.batch["step"], second.batch["step"]) == (4, 8)
    assert (first.batch["x"] != second.batch["x"]).all()
    stored = whole.series("train/loss").sel(step=4).item()
    assert first.loss(first.params) == pytest.approx(stored, rel=1e-5)


def test_the_built_in_net_takes_a_loss_of_the_users_own(small, tmp_path):
    def by_hand(model, batch):
        assert isinstance(model, nnx.Module)
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()

    LOSSES["mine"] = by_hand
    config = small.set(norm="batch", dropout=0.3)
    ours, theirs = (
        research.run_sweep([config.set(loss=n)], tmp_path)[0] for n in ("cross_entropy", "mine")
    )
    for name in ("train/loss", "test/loss"):
        np.testing.assert_allclose(theirs.series(name), ours.series(name), rtol=1e-4)


def test_a_probe_sees_the_number_the_batch_and_the_optimizers_state(tmp_path):
    def look(step):
        halved = jax.tree.map(lambda x: x[:4], step.batch)
        return {
            "number": step.number,
            "count": step.optimizer_state[0].count,
            "half": step.loss(step.params, halved) - weighted_error(step.params, halved)[0],
            "moved": jnp.abs(step.new_params()["w"] - step.params["w"]).max(),
        }

    PROBES["look"] = Probe(look)
    config = BASE.set({"optimizer.name": "adam"}, probes={"look": 6})
    (run,) = research.run_sweep([config], tmp_path)
    assert run.series("look/number").values.tolist() == [0, 6, 12]
    assert run.series("look/count").values.tolist() == [0, 6, 12]
    np.testing.assert_allclose(run.series("look/half"), 0, atol=1e-6)
    assert run.series("look/moved").values[0] == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize(
    ("registry", "entry", "message"),
    [
        (LOSSES, lambda params, batch: batch["x"] @ params["w"], "must be a scalar"),
        (LOSSES, lambda params, x, y: 0.0, r"loss\(model, batch\)"),
        (LOSSES, lambda params, _: (params["w"].sum(), params["w"]), "name: number"),
        (LOSSES, lambda params, _: (params["w"].sum(), params), "'w' has shape"),
        (LOSSES, LOSSES["squared_error"], "no targets"),
        (MODELS, MODELS[""], "labelled data"),
        (data.DATASETS, lambda _: data.from_examples((np.ones(3), np.ones(4))), "one row"),
        (data.DATASETS, lambda _: data.from_examples(np.array(["a", "b"])), "strings"),
        (data.DATASETS, lambda _: data.from_examples(np.array([1, 2**40])), "32 bits"),
        (data.DATASETS, lambda _: data.from_function(lambda key: key), r"draw\(key, size\)"),
        (data.DATASETS, lambda _: data.from_function(lambda _, n: RNG.random(n)), "jax.random"),
    ],
)
def test_mistakes_are_explained(registry, entry, message):
    registry["mine"] = entry
    with pytest.raises(research.InputError, match=message):
        Planner().plan([BASE])


def test_every_part_of_a_pytree_is_trained_but_for_running_statistics(tmp_path):
    start = {"params": {"w": 1.0}, "temperature": 1.0, "batch_stats": {"var": jnp.ones(())}}
    MODELS["mine"] = lambda *_: start
    LOSSES["mine"] = lambda model, batch: sum(jax.tree.leaves(model))
    (run,) = research.run_sweep([BASE.set(steps=2)], tmp_path)
    last = {name: run.weights(name)[-1] for name in run.weight_names}
    assert last == pytest.approx({"params/w": 0.8, "temperature": 0.8, "batch_stats/var": 1})


def test_a_pair_of_modules_is_one_model_with_a_mode():
    MODELS["mine"] = lambda c, s, o, rngs: (
        nnx.Linear(3, 9, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    LOSSES["mine"] = lambda model, batch: model[1](model[0](batch["x"])).var()
    task = Planner().plan([BASE])[0].task
    given = *task.init(0, task.source.train), HELD_OUT
    for training, distinct in ((True, 2), (False, 1)):
        losses = {task.loss(*given, jax.random.key(i), training)[0].item() for i in range(2)}
        assert len(losses) == distinct


def test_rows_that_numpy_draws_would_never_change_and_are_refused():
    def draw(key, size):
        return {"x": POINTS["x"][RNG.integers(50, size=size)] + jax.random.normal(key, (size, 3))}

    data.DATASETS["mine"] = lambda _: data.from_function(draw)
    with pytest.raises(research.InputError, match=r"only with jax\.random"):
        Planner().plan([BASE])

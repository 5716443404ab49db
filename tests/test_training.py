import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import research
from research.data.batches import augment, batch_indices, channel_statistics
from research.measurements import PROBES, Probe
from research.optimizers import OPTIMIZERS, Optimizer, rate_multiple
from research.training.plan import Planner
from research.training.sweep import Sweep
from research.training.trainer import Trainer


def same(a, b):
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_array_equal(a[name], b[name], err_msg=name)


def everything(run):
    series = {name: run.series(name) for name in run.series_names}
    steps = {f"{name} steps": values.step for name, values in series.items()}
    return series | steps | {name: run.weights(name)[:] for name in run.weight_names}


@pytest.fixture(scope="module")
def noisy(small):
    fields = {"optimizer.name": "adam"}
    return small.set(fields, norm="noisy_batch", dropout=0.3, learning_rate=0.01, weights_every=5)


@pytest.fixture(scope="module")
def plain_and_probed(noisy, tmp_path_factory):
    probed = noisy.set(probes=dict.fromkeys(PROBES, 1) | {"step_sweep": 3})
    return research.run_sweep([noisy, probed], tmp_path_factory.mktemp("runs"))


def test_probes_leave_training_untouched(plain_and_probed):
    plain, probed = plain_and_probed
    names = list(plain.folder.manifest["tracks"])
    state = [name for name in names if name.startswith(("weights/", "optimizer/"))]
    assert {"weights/layer_1/centre", "optimizer/0/mu/layer_1/kernel"} < set(state)
    same(plain.folder.restore(state), probed.folder.restore(state))
    same(everything(plain), {name: everything(probed)[name] for name in everything(plain)})


def test_each_probe_has_its_own_cadence(plain_and_probed):
    probed = plain_and_probed[1]
    assert probed.series("drift/l2").step.values.tolist() == list(range(21))
    assert probed.series("step_sweep/beta").step.values.tolist() == [0, 3, 6, 9, 12, 15, 18, 20]
    assert probed.series("drift/cosine").layer.values.tolist() == ["layer_1", "layer_2"]
    assert probed.series("drift/l2").attrs == {
        "mode": "training",
        "batch_size": 16,
        "precision": "float32",
    }
    assert probed.series("test/loss").attrs["mode"] == "evaluation"


def test_probes_see_the_steps_own_batch_noise_and_update(plain_and_probed):
    probed = plain_and_probed[1]
    step = research.replay(probed)[1]
    assert step.loss(step.params) == pytest.approx(probed.series("train/loss").values[5], rel=1e-5)
    moments = [probed.series(f"activations/{prefix}_mean") for prefix in ("unit", "next_unit")]
    np.testing.assert_allclose(moments[0][1:], moments[1][:-1], atol=1e-5)


def test_theorem_4_1_holds_where_there_is_batchnorm(plain_and_probed):
    measured, predicted = (
        plain_and_probed[1].series(f"norm_gradient/{side}") for side in ("measured", "predicted")
    )
    np.testing.assert_allclose(measured[:, 0], predicted[:, 0], rtol=1e-3)
    assert measured[:, 0].notnull().all() and measured[:, 1].isnull().all()


def test_a_probe_taken_afterwards_equals_one_taken_in_training(plain_and_probed, noisy, tmp_path):
    (run,) = research.run_sweep([noisy], tmp_path)
    for handle in (run, research.load(tmp_path)[0]):
        research.replay(handle).probe("drift")
    later = research.load(tmp_path)[0].series("drift/l2")
    assert later.step.values.tolist() == [0, 5, 10, 15, 20]
    np.testing.assert_array_equal(
        later, plain_and_probed[1].series("drift/l2").sel(step=later.step)
    )


def test_a_zero_update_on_a_noisy_net_has_no_drift(noisy, tmp_path):
    config = noisy.set(hidden=(8, 8), learning_rate=0, steps=3, probes={"drift": 1})
    run, creeping = research.run_sweep([config, config.set(learning_rate=1e-6)], tmp_path)
    assert 0 < creeping.series("drift/l2").max() < 1e-3  # Fresh noise would give about 1.
    assert (run.series("drift/l2") == 0).all() and (run.series("drift/cosine") == 1).all()


@pytest.mark.parametrize("name", ["sgd", "momentum", "adam", "adamw", "variant"])
def test_training_matches_a_float64_loop(name, small, pictures, tmp_path):
    OPTIMIZERS["variant"] = Optimizer(OPTIMIZERS["adam"], decoupled=True)
    decoupled, b2, eps = name in ("adamw", "variant"), 0.9, 1e-3
    config = small.set(
        {"optimizer.name": name},
        hidden=(),
        learning_rate=0.02,
        weight_decay=0.1,
        clip_norm=1.5,
        schedule="cosine",
        warmup_steps=4,
        weights_every=1,
        b2=b2,
        eps=eps,
    )
    (run,) = research.run_sweep([config], tmp_path)
    data = np.load(pictures)
    x = np.c_[data["x_train"].reshape(60, -1) / 255, np.ones(60)]
    w = np.r_[run.weights("layer_1/kernel")[0], np.zeros((1, 3))]
    first = second = np.zeros_like(w)
    for step, rows in enumerate(batch_indices(0, range(20), 60, 16)):
        odds = np.exp(x[rows] @ w)
        p, target = odds / odds.sum(1, keepdims=True), np.eye(3)[data["y_train"][rows]]
        loss = -np.log((p * target).sum(1)).mean()
        assert run.series("train/loss").values[step] == pytest.approx(loss, rel=1e-3)
        g = x[rows].T @ (p - target) / 16
        decay = 0.1 * np.r_[w[:-1], np.zeros((1, 3))]
        g = g * min(1, 1.5 / np.linalg.norm(g)) + (not decoupled) * decay
        if name == "momentum":
            g = first = 0.9 * first + g
        elif name != "sgd":
            first, second = 0.9 * first + 0.1 * g, b2 * second + (1 - b2) * g**2
            g = first / (1 - 0.9 ** (step + 1)) / (np.sqrt(second / (1 - b2 ** (step + 1))) + eps)
        rate = 0.02 * min(1, (step + 1) / 4) * (1 + np.cos(np.pi * step / 20)) / 2
        w = w - rate * (g + decoupled * decay)
    np.testing.assert_allclose(run.weights("layer_1/kernel")[-1], w[:-1], atol=1e-4)
    guesses = (data["x_test"].reshape(30, -1) / 255 @ w[:-1] + w[-1]).argmax(1)
    assert run.final("test/accuracy") == pytest.approx((guesses == data["y_test"]).mean())


def test_an_optimizer_that_does_not_say_how_it_decays_is_refused_with_decay(small):
    OPTIMIZERS["bare"] = lambda config: optax.scale_by_adam()
    Planner().plan([small.set({"optimizer.name": "bare"})])
    with pytest.raises(research.InputError, match="decoupled=True"):
        Planner().plan([small.set({"optimizer.name": "bare"}, weight_decay=0.1)])


def test_a_narrow_net_on_many_examples_trains_like_a_float64_loop(tmp_path):
    fields = {"data.name": "linear", "loss": "summed_squared_error", "learning_rate": 1e-4}
    config = research.RunConfig().set(
        fields, hidden=(7,), activation="relu", bias=False, batch_size=None, steps=5
    )
    (run,) = research.run_sweep([config], tmp_path)
    first, second = (run.weights(f"layer_{i}/kernel")[0].astype(float) for i in (1, 2))
    x, y = research.replay(run).examples(1000)
    x, y = np.asarray(x, float), np.asarray(y, float)
    for _ in range(5):
        hidden = np.maximum(x @ first, 0)
        slope = 2e-4 * (hidden @ second - y)
        first, second = first - x.T @ (slope @ second.T * (hidden > 0)), second - hidden.T @ slope
    np.testing.assert_allclose(run.weights("layer_1/kernel")[-1], first, atol=1e-5)
    np.testing.assert_allclose(run.weights("layer_2/kernel")[-1], second, atol=1e-5)


def test_the_step_schedule_divides_by_ten(small):
    optimizer = small.set(schedule="step", drops=(0.25, 0.5)).optimizer
    found = [rate_multiple(optimizer, 8, step) for step in range(6)]
    np.testing.assert_allclose(found, [1, 1, 0.1, 0.1, 0.01, 0.01], rtol=1e-6)


def test_a_stopped_run_resumes_bit_for_bit(plain_and_probed, noisy, tmp_path):
    config = noisy.set(probes={"sharpness": 1})
    sweep = Sweep(tmp_path)
    sweep.add(Planner().plan([config]))
    sweep.stopping.is_set = lambda: sweep.jobs[0].step >= 8
    sweep.train()
    (stopped,) = research.load(tmp_path)
    assert (stopped.status, stopped.step) == ("unfinished", 8)
    (run,) = research.run_sweep([config], tmp_path)
    assert run.status == "finished" and [p["from_step"] for p in run.provenance] == [0, 8]
    whole = everything(plain_and_probed[1])
    same(everything(run), {name: whole[name] for name in everything(run)})


def test_seeds_trained_together_match_alone_and_survive_a_neighbours_divergence(tmp_path):
    config = research.RunConfig().set(
        {"data.name": "xor"},
        hidden=(2, 2),
        activation="linear",
        init="normal",
        loss="squared_error",
        batch_size=None,
        steps=600,
        checkpoint_every=0,
    )
    runs = research.run_sweep([config.set(seed=seed) for seed in range(12)], tmp_path / "all")
    assert len({run.path for run in runs}) == 1
    assert {run.status for run in runs} == {"finished", "diverged"}
    for status in ("finished", "diverged"):
        together = next(run for run in runs if run.status == status)
        (alone,) = research.run_sweep([together.config], tmp_path / status)
        assert (alone.status, alone.step) == (status, together.step)
        losses = [run.series("train/loss")[:-1] for run in (alone, together)]
        assert np.isfinite(losses[1]).all()
        np.testing.assert_allclose(*losses, rtol=1e-2)
    assert not together.converged and len(together.weights("layer_1/bias")) == 1


def test_runs_that_differ_in_seed_rate_or_start_share_a_program(small):
    configs = [small, small.set(seed=1), small.set(learning_rate=0.3), small.set(init="he")]
    trainers = [Trainer([r.config], r.programs, jax.devices()[0]) for r in Planner().plan(configs)]
    assert len({trainer.programs.update.code for trainer in trainers}) == 1
    kernels = [trainer.state.params["layer_1"]["kernel"] for trainer in trainers]
    assert [np.array_equal(kernels[0], kernel) for kernel in kernels] == [True, False, True, False]


def test_a_users_probe_reads_the_real_config_and_is_never_stale(small, tmp_path, monkeypatch):
    config = small.set(learning_rate=0.003, steps=2, probes={"mine": 1})
    for factor in (1, 2):

        def rate(step, factor=factor):
            return {"rate": jnp.array(factor * step.config.optimizer.learning_rate)}

        for name in ("mine", "later"):
            monkeypatch.setitem(PROBES, name, Probe(rate))
        plain, _ = research.run_sweep([config.set(probes={}), config], tmp_path)
        research.replay(plain).probe("later")
        runs = research.load(tmp_path)
        assert len(runs) == 1 + factor
        np.testing.assert_allclose(runs[0].series("later/rate"), [0.003 * factor] * 3)
        np.testing.assert_allclose(runs[1].series("mine/rate"), [0.003 * factor] * 3)


def test_a_conv_net_with_augmentation_learns(small, tmp_path):
    config = small.set(conv=((8, 8),), hidden=(), norm="batch", augment=True, scaling="standard")
    (run,) = research.run_sweep([config.set(steps=100, learning_rate=0.02)], tmp_path)
    assert run.converged and run.final("test/accuracy") > 0.6


def test_each_epoch_is_a_fresh_shuffle():
    epochs = batch_indices(3, range(6), 10, 3).reshape(2, 9)
    assert [len(set(epoch)) for epoch in epochs] == [9, 9] and (epochs[0] != epochs[1]).any()
    np.testing.assert_array_equal(batch_indices(3, range(4, 6), 10, 3).ravel(), epochs[1, 3:])


def test_channel_statistics():
    x = np.random.default_rng(0).integers(0, 256, (50, 4, 4, 3), np.uint8)
    expected = (x / 255).mean((0, 1, 2)), (x / 255).std((0, 1, 2))
    np.testing.assert_allclose(channel_statistics(x), expected, rtol=1e-6)


def test_augmentation_flips_and_shifts_by_up_to_four_pixels():
    images = np.zeros((2000, 12, 20, 1), np.float32)
    images[:, 5, 4] = 1
    _, rows, columns, _ = np.nonzero(np.asarray(augment(images, jax.random.key(0), True)))
    assert len(rows) == 2000 and set(rows) == set(range(1, 10))
    assert set(columns) == {*range(9), *range(11, 20)}

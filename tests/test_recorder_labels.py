"""What a recorded run ends with, and how several of them are told apart."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_recorder import X, no_failure_is_passed_over, no_report  # noqa: F401

import research
from research.measurements import PROBES, Probe
from research.report.grouping import arms
from research.report.overview import _value

pytestmark = pytest.mark.usefixtures("no_report")


def scaled(params, x):
    return sum(params.values()) * jnp.mean(x)


def record(path, batches, loss=scaled, names="a", logs=lambda step: {}, **fields):
    with research.Recorder(path, loss, **fields) as recorder:
        for step, batch in enumerate(batches):
            recorder.step({name: jnp.array(10.0 - step) for name in names}, batch)
            recorder.log(logs(step))
    return recorder.run


def test_the_last_step_has_a_loss_whatever_the_cadence(tmp_path):
    assert record(tmp_path, [1.0] * 4, log_every=50).final_loss == 7


def test_one_bad_batch_at_the_end_is_no_divergence(tmp_path):
    run = record(tmp_path, [1.0, 1.0, np.nan])
    assert (run.status, run.final_loss) == ("finished", 9)


def test_a_loops_own_loss_never_mixes_with_the_recorders(tmp_path):
    run = record(tmp_path, [1.0] * 5, logs=lambda step: {"train/loss": 100} if step % 2 else {})
    assert run.series("train/loss").to_series().to_dict() == {1: 100, 3: 100}


def test_a_bad_value_late_in_a_loop_only_warns(tmp_path):
    with pytest.warns(UserWarning, match="single numbers"):
        run = record(tmp_path, [1.0] * 3, logs=lambda step: {"score": [1, None, 3][step]})
    assert run.series("score").values.tolist() == [1, 3]


def test_a_change_after_the_last_check_is_told_at_the_end(tmp_path, monkeypatch):
    def logs(step):
        monkeypatch.setenv("WEIGHT", str(1 + (step > 4)))
        return {}

    monkeypatch.setattr("research.training.live_loss.CHECK_SHARE", 1e-9)
    logs(0)
    with pytest.warns(UserWarning, match="unnoticed"):
        record(tmp_path, [1.0] * 7, lambda p, x: int(os.environ["WEIGHT"]) * p["a"], logs=logs)


def test_a_stated_batch_size_stays_and_a_key_is_no_batch(tmp_path):
    assert record(tmp_path, [X] * 2, batch_size=64).config.train.batch_size == 64
    keyed = record(tmp_path, [(jax.random.PRNGKey(0), X)] * 2, lambda p, b: scaled(p, b[1]))
    assert keyed.config.train.batch_size == len(X)


def test_an_arm_holds_loops_of_any_length_but_of_one_model(tmp_path):
    for seed, (steps, names) in enumerate([(2, "a"), (3, "a"), (3, "ab")]):
        record(tmp_path, [1.0] * steps, names=names, seed=seed)
    found = arms(research.load(tmp_path)).values()
    assert sorted(sorted(run.config.seed for run in arm) for arm in found) == [[0, 1], [2]]


def test_only_a_rerun_that_ends_replaces_a_finished_run(tmp_path):
    first = record(tmp_path, [1.0] * 2)
    with pytest.raises(ZeroDivisionError):
        record(tmp_path, [1.0], logs=lambda step: 1 / 0)
    assert first.path in [run.path for run in research.load(tmp_path, latest=True)]
    last = record(tmp_path, [1.0] * 2)
    assert [run.path for run in research.load(tmp_path, latest=True)] == [last.path]


def test_probes_follow_changing_batches_and_the_order_of_the_calls(tmp_path):
    def measure(step):
        by_layer = [step.params[name].sum() for name in step.layers]
        return {
            "called": jnp.stack(by_layer),
            "sorted": jnp.stack([*map(jnp.sum, step.params.values())]),
        }

    def loss(params, x):
        return (jnp.tanh(x @ params["stem"]) @ params["head"]).var()

    PROBES["own"] = Probe(measure)
    with research.Recorder(tmp_path, loss, probes={"own": 1, "activations": 1}) as recorder:
        for size in (8, 5, 7):
            recorder.step({"stem": jnp.ones((3, 2)) / size, "head": jnp.ones((2, 1))}, X[:size])
    assert recorder.run.series("own/called").dims == ("step", "layer")
    assert recorder.run.series("own/sorted").dims == ("step", "axis_0")
    means = recorder.run.series("activations/next_unit_mean").values[:2, 0, 0]
    np.testing.assert_allclose(means, [X[:n].sum(1).mean() / n for n in (5, 7)], rtol=1e-4)


def test_an_accuracy_in_percent_is_shown_as_it_was_logged():
    assert [_value("test/accuracy", x) for x in (0.912, 91.2)] == ["91.2%", "91.2"]

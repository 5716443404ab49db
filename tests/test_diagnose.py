"""The findings of `diagnose`, and how it shows them."""

import json
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from research.diagnosis.diagnose import diagnose
from research.errors import InputError

ROOT = Path(__file__).parent.parent
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(32, 16)).astype(np.float32), RANDOM.integers(0, 16, 32)
ADAM = optax.adam(1e-2)


def mlp(depth=3, gain=1.4, **edits):
    """Layers l0, l1, ... of 16 units. An edit such as l1_b=-9 fills that parameter."""
    random = np.random.default_rng(1)
    params = {
        f"l{i}": {"w": random.normal(0, gain / 4, (16, 16)), "b": np.zeros(16)}
        for i in range(depth)
    }
    for name, value in edits.items():
        layer, leaf = name.split("_")
        old = params[layer][leaf]
        params[layer][leaf] = value(old) if callable(value) else np.full_like(old, value)
    return jax.tree.map(np.float32, params)


def loss_with(activation):
    def loss(params, batch):
        x, last = batch[0], len(params) - 1
        for i in range(last + 1):
            x = x @ params[f"l{i}"]["w"] + params[f"l{i}"]["b"]
            x = x if i == last else activation(x)
        return optax.softmax_cross_entropy_with_integer_labels(x, batch[1]).mean()

    return loss


RELU, TANH, SIGMOID, GELU = map(loss_with, (jax.nn.relu, jnp.tanh, jax.nn.sigmoid, jax.nn.gelu))


def found(params, loss, batch=(X, Y), **options):
    return [finding[:2] for finding in diagnose(params, loss, batch, **options).findings]


def first(count, value):
    return lambda array: np.where(np.arange(16) < count, value, array)


@pytest.mark.parametrize(
    ("params", "loss"),
    [
        (mlp(), RELU),
        (mlp(l2_w=0), RELU),
        (mlp(l1_w=0), TANH),
        (mlp(l2_w=lambda w: 1e-7 * w), RELU),
        (mlp(l0_b=first(5, -50)), RELU),
        (mlp(), SIGMOID),
    ],
)
def test_healthy_nets_get_no_finding(params, loss):
    assert found(params, loss, learning_rate=0.1) == []


@pytest.mark.parametrize("size", [1, 3])
def test_small_batches_are_not_taken_for_dead_units(size):
    assert found(mlp(), RELU, (X[:size], Y[:size])) == []


@pytest.mark.parametrize("factor", [1e-25, 1e6])
def test_the_scale_of_the_loss_changes_only_the_norms(factor):
    scaled = diagnose(mlp(), lambda p, batch: factor * RELU(p, batch), (X, Y))
    expected = factor * diagnose(mlp(), RELU, (X, Y)).table.gradient_norm
    assert scaled.findings == []
    np.testing.assert_allclose(scaled.table.gradient_norm, expected, 1e-4)


@pytest.mark.parametrize(
    ("params", "loss", "expected"),
    [
        (mlp(gain=0), SIGMOID, [("symmetric_units", "l0")]),
        (mlp(gain=0), RELU, [("symmetric_units", "l0"), ("no_gradient", "l0")]),
        (mlp(l1_w=0.1), TANH, [("symmetric_units", "l1")]),
        (mlp(l0_b=-9), RELU, [("dead_units", "l0")]),
        (mlp(l1_b=first(14, -9)), GELU, [("dead_units", "l1")]),
        (mlp(l1_w=lambda w: 20 * w), TANH, [("saturated_units", "l1")]),
        (mlp(l0_w=lambda w: 1e3 * w), SIGMOID, [("saturated_units", "l0")]),
        (mlp(gain=30), RELU, [("exploding_gradient", "l0")]),
        (mlp(l1_w=lambda w: 1e5 * w), RELU, [("exploding_gradient", "l1")]),
        (mlp(gain=1e-4), RELU, [("vanishing_gradient", "l0")]),
        (mlp(), loss_with(jnp.sign), [("no_gradient", "l0")]),
        (mlp(l1_w=first(1, np.nan), l2_b=np.inf), RELU, [("non_finite", "l1")]),
        (mlp(l0_w=lambda w: 1e25 * w, l1_w=lambda w: 1e25 * w), RELU, [("non_finite", "l1")]),
        (mlp(), lambda p, batch: jnp.log(-RELU(p, batch)), [("non_finite", "l2")]),
        (mlp(), lambda p, b: RELU(p, b) + jnp.linalg.norm(p["l1"]["b"]), [("non_finite", "l1")]),
    ],
)
def test_a_fault_is_named_with_its_layer_and_nothing_else(params, loss, expected):
    assert found(params, loss) == expected


def test_a_gradient_that_underflows_has_vanished():
    diagnosis = diagnose(mlp(7, gain=1e-8, l5_b=1, l6_w=lambda w: 1e8 * w), SIGMOID, (X, Y))
    arriving = diagnosis.table.arriving
    assert arriving.iloc[0] == 0 and 0 < arriving.iloc[2] < 1e-25
    (finding,) = diagnosis.findings
    assert finding.kind == "vanishing_gradient" and finding.layers[:3] == ("l0", "l1", "l2")


def test_bad_data_is_named():
    (finding,) = diagnose(mlp(), RELU, (np.where(X[3, 4] == X, np.nan, X), Y)).findings
    assert finding[:2] == ("non_finite", "l0")
    assert "batch/0 has NaN or infinity in 1 of 512 values" in finding.message


def wide_convolutions(params, x):
    for name in ("first", "second"):
        numbers = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, params[name], (1, 1), "SAME", dimension_numbers=numbers)
    return (x * 1e-30 @ params["head"]).mean()


@pytest.mark.parametrize("fault", ["input", "second", None])
def test_an_infinity_behind_wide_convolutions_is_traced_to_its_source(fault):
    """Each convolution copies its input, and the second may multiply it by 10."""
    copy, x = np.zeros((3, 3, 64, 64), np.float32), np.zeros((1, 8, 8, 64), np.float32)
    copy[1, 1] = np.eye(64)
    x[0, 4, 4, 0] = np.inf if fault == "input" else 2e38
    second = copy * (10 if fault == "second" else 1)
    params = {"first": copy, "second": second, "head": np.ones((64, 1), np.float32)}
    diagnosis = diagnose(params, wide_convolutions, x)
    messages = {f.layer: f.message for f in diagnosis.findings if f.kind == "non_finite"}
    if fault is None:
        assert messages == {} and diagnosis.loss == pytest.approx(2e8 / 64, 1e-5)
    elif fault == "second":
        assert "Its output has NaN or infinity in 1 of 4,096 values" in messages["second"]
    else:
        assert "batch has NaN or infinity in 1 of 4,096 values" in messages["first"]


def test_an_attention_mask_is_not_blamed_for_an_overflow():
    def loss(params, batch):
        return RELU(params, batch[:2]) + jax.nn.softmax(batch[2]).sum()

    params = mlp(l0_w=lambda w: 1e25 * w, l1_w=lambda w: 1e25 * w)
    (finding,) = diagnose(params, loss, (X, Y, np.float32([0, -np.inf]))).findings
    assert finding.layer == "l1" and finding.message.startswith("Its output")


@pytest.mark.parametrize(("dtype", "overflows"), [(jnp.float16, True), (jnp.bfloat16, False)])
def test_sixteen_bits_overflow_only_where_the_users_own_step_does(dtype, overflows):
    def loss(params, batch):
        return RELU(jax.tree.map(lambda x: x.astype(dtype), params), (batch[0].astype(dtype), Y))

    params = mlp(l0_w=lambda w: 1e3 * w, l1_w=lambda w: 1e3 * w, l2_w=lambda w: 1e-6 * w)
    assert np.isfinite(loss(params, (X, Y))) != overflows
    assert (("non_finite", "l1") in found(params, loss)) == overflows
    lifted, exact = (diagnose(mlp(), f, (X, Y)).table for f in (loss, RELU))
    np.testing.assert_allclose(lifted, exact, 1e-5)


def test_a_weight_penalty_does_not_hide_an_unused_layer():
    def loss(params, batch):
        penalty = sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(params))
        return RELU(params["net"], batch) + 1e-3 * penalty

    assert found({"net": mlp(), "spare": mlp()["l0"]}, loss) == [("no_gradient", "spare")]


def test_a_net_that_fits_exactly_needs_no_gradient():
    def loss(params, x):
        return jnp.square(x @ params["w"] - x).mean()

    assert found({"w": np.eye(16, dtype=np.float32)}, loss, X, learning_rate=0.1) == []


def test_steps_are_too_large_from_two_over_the_sharpness():
    def loss(params, x):
        return jnp.square(x @ params["w"]).sum() / 2

    limit = 2 / np.linalg.eigvalsh(X.T @ X)[-1]
    params = mlp()["l0"] | {"b": None}
    assert found(params, loss, X, learning_rate=0.9 * limit) == []
    assert found(params, loss, X, learning_rate=1.2 * limit) == [("step_too_large", "w")]


def test_the_trial_uses_the_optimizer_that_it_is_given():
    assert found(mlp(), RELU, learning_rate=1.0) == found(mlp(), RELU, optimizer=ADAM) == []
    assert [kind for kind, _ in found(mlp(), RELU, optimizer=optax.adam(1.0))] == ["step_too_large"]


def test_regrouped_layers_keep_the_faults_inside_them():
    layers = {"body": ["l0", "l1"], "head": ["l2"]}
    diagnosis = diagnose(mlp(l0_b=-9), RELU, (X, Y), layers=layers)
    assert diagnosis.table.dead["body"] == 1 and list(diagnosis.table.index) == ["body", "head"]
    assert [finding[:2] for finding in diagnosis.findings] == [("dead_units", "body")]


def test_a_model_with_state_is_left_as_it_was():
    rngs, given = nnx.Rngs(0), {"kernel_init": lambda *_: jnp.asarray(X[:16] / 4)}
    norm = nnx.BatchNorm(16, scale_init=nnx.initializers.zeros, rngs=rngs)
    branch = nnx.Sequential(nnx.Linear(16, 16, **given, rngs=rngs), norm)
    model = nnx.Sequential(branch, nnx.Dropout(0.5, rngs=rngs))

    def bits():
        leaves = jax.tree.leaves(nnx.state(model))
        keys = [jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves]
        plain = (jax.random.key_data(x) if key else x for x, key in zip(leaves, keys, strict=True))
        return [np.asarray(leaf).tobytes() for leaf in plain]

    before = bits()
    diagnosis = diagnose(model, lambda m, x: jnp.square(x + m(x)).mean(), X, 0.1)
    assert diagnosis.findings == [] and "all-zero layers/0/layers/1/scale" in diagnosis.notes[0]
    assert bits() == before


def test_a_second_call_does_not_compile(caplog):
    def loss(params, batch):
        return RELU(params, batch)

    diagnose(mlp(), loss, (X, Y), optimizer=ADAM)
    with jax.log_compiles():
        assert found(mlp(l0_b=-9), loss, (-X, Y), optimizer=ADAM) == [("dead_units", "l0")]
        assert found(mlp(l2_w=0), loss, (-X, Y), learning_rate=0.1) == []
    assert "Compiling" not in caplog.text


def test_data_that_the_loss_closes_over_is_read_afresh():
    data = [X]

    def loss(params):
        return RELU(params, (data[0], Y))

    assert found(mlp(), loss, None) == []
    data[0] = X * np.nan
    assert found(mlp(), loss, None) == [("non_finite", "l0")]


def test_it_prints_plots_and_goes_to_json():
    diagnosis = diagnose(
        mlp(l0_b=-9), RELU, (X, Y), layers={"<b>$_$": ["l0"], "rest": ["l1", "l2"]}
    )
    (finding,) = diagnosis.findings
    assert json.loads(json.dumps(finding._asdict()))["layers"] == ["<b>$_$"]
    assert str(diagnosis) == repr(diagnosis) and "dead_units in <b>$_$" in str(diagnosis)
    assert max(map(len, str(diagnosis).splitlines())) <= 100
    assert "<b>$" not in diagnosis._repr_html_() and "&lt;b&gt;$" in diagnosis._repr_html_()
    figure = diagnosis.plot()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["<b>$_$", "rest"]
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: diagnose(RELU, mlp(), (X, Y)), "The order is"),
        (lambda: diagnose(mlp(), RELU, (X, Y), -1.0), "positive number"),
        (lambda: diagnose(mlp(), RELU, (X, Y), ADAM), "pass optimizer="),
        (lambda: diagnose(mlp(), RELU, (X, Y), 0.1, optimizer=ADAM), "not both"),
        (lambda: diagnose(mlp(), RELU, (X, Y), optimizer="adam"), "optax optimizer"),
        (lambda: diagnose(mlp(), RELU, (X[:0], Y[:0])), "batch is empty"),
        (lambda: diagnose(mlp(), RELU, (X, Y), layers="l0"), "must list paths"),
        (lambda: diagnose(mlp(), RELU, (X, Y), layers=["l9"]), "l9"),
        (lambda: diagnose(mlp(), lambda p, x: x @ p["l0"]["w"], X), "must be a scalar"),
        (lambda: diagnose(mlp(), lambda _, batch: RELU(mlp(), batch), (X, Y)), "does not depend"),
        (lambda: jax.jit(lambda p: diagnose(p, RELU, (X, Y)))(mlp()), "outside jax.jit"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_example_finds_the_fault_and_its_fix_learns(capsys):
    runpy.run_path(str(ROOT / "examples/stuck_network.py"), run_name="__main__")
    stuck, fixed = capsys.readouterr().out.split("Fixed")
    assert "vanishing_gradient in hidden/0" in stuck and "No findings" in fixed
    assert float(stuck.split()[-1]) > 0.6 and float(fixed.split()[-1]) < 0.2


def test_the_docs_show_what_is_printed(capsys):
    page = (ROOT / "docs/diagnose.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert re.search(r"^\w+_units in .*$", page, re.MULTILINE)[0] in capsys.readouterr().out

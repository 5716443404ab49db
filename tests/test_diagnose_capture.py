"""Finding each layer's output and the gradient there, whatever way the model is written."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from research.config import RunConfig
from research.cpu.passes import fast_convolutions
from research.diagnosis.diagnose import diagnose
from research.measurements import PROBES
from research.models.activations import ACTIVATIONS, Activation
from research.models.architecture import layer_specs
from research.models.network import Network
from research.probes.layer_activations import activation_stats, layer_activations
from research.probes.layer_stats import layer_stats


def normal(*shape, seed=0):
    scale = np.prod(shape[:-1]) ** -0.5
    return np.random.default_rng([seed, *shape]).normal(0, scale, shape).astype(np.float32)


X = 5 * normal(24, 6)
BIAS = np.array([-30, -30, 0, 0, 0, 0, 0, 0], np.float32)
PARAMS = {"hidden": {"w": normal(6, 8), "b": BIAS}, "head": {"w": normal(8, 3)}}


@jax.custom_vjp
def own_relu(x):
    return jnp.maximum(x, 0)


own_relu.defvjp(lambda x: (jnp.maximum(x, 0), x), lambda x, g: (g * (x > 0),))


def hidden(p, x):
    return x @ p["hidden"]["w"] + p["hidden"]["b"]


def plain(p, x):
    return jax.nn.relu(hidden(p, x)) @ p["head"]["w"]


def as_convolution(p, x):
    """The examples become the places of one channel-first image."""
    kernel, bias = p["hidden"]["w"].T[..., None], p["hidden"]["b"][:, None]
    maps = jax.nn.relu(jax.lax.conv(x.T[None], kernel, (1,), "VALID") + bias)
    return maps[0].T @ p["head"]["w"]


def with_heads(p, x):
    y = jnp.einsum("ni,ihd->nhd", x, p["hidden"]["w"].reshape(6, 2, 4))
    y = jax.nn.relu(y + p["hidden"]["b"].reshape(2, 4))
    return jnp.einsum("nhd,hdo->no", y, p["head"]["w"].reshape(2, 4, 3))


def by_broadcasting(p, x):
    y = jnp.maximum((x[:, :, None] * p["hidden"]["w"]).sum(1) + p["hidden"]["b"], 0)
    return (y[:, :, None] * p["head"]["w"]).sum(1)


def one_example(p, x):
    return p["head"]["w"].T @ jax.nn.relu(p["hidden"]["w"].T @ x + p["hidden"]["b"])


FORMS = {
    "plain": plain,
    "jit and remat": jax.jit(jax.checkpoint(plain)),
    "custom_vjp": lambda p, x: own_relu(hidden(p, x)) @ p["head"]["w"],
    "where": lambda p, x: jnp.where((y := hidden(p, x)) > 0, y, 0) @ p["head"]["w"],
    "masked": lambda p, x: plain({**p, "head": {"w": p["head"]["w"] * (x[:8, :3] < 99)}}, x),
    "vmap": jax.vmap(one_example, (None, 0)),
    "convolution": as_convolution,
    "heads": with_heads,
    "broadcast": by_broadcasting,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_to_write_a_net_matches_backpropagation_by_hand(form):
    def loss(p, x):
        penalty = sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(p))
        return jnp.square(FORMS[form](p, x)).sum() / 2 + penalty

    before = hidden(PARAMS, X.astype(np.float64))
    outputs = np.maximum(before, 0) @ PARAMS["head"]["w"]
    arriving = outputs @ PARAMS["head"]["w"].T * (before > 0)
    diagnosis = diagnose(PARAMS, loss, X)
    table = diagnosis.table.loc[["hidden", "head"]]
    assert (diagnosis.findings, diagnosis.notes) == ([], [])
    assert table.units.to_dict() == {"hidden": 8, "head": 3}
    np.testing.assert_allclose(table["mean"], [before.mean(), outputs.mean()], 1e-4)
    np.testing.assert_allclose(table["std"], [before.std(), outputs.std()], 1e-4)
    np.testing.assert_allclose(table.arriving, list(map(np.linalg.norm, (arriving, outputs))), 1e-4)
    np.testing.assert_allclose(table.dead, [0.25, np.nan])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_over_layers_is_read_layer_by_layer(reverse):
    def loss(p, x):
        def layer(x, w):
            return jax.nn.sigmoid(x @ w), x.mean()

        x, means = jax.lax.scan(layer, x, p["stack"], reverse=reverse)
        return (x @ p["head"]).mean() + 1e-12 * means[0]

    params = {"stack": 3 * normal(9, 6, 6), "head": normal(6, 1)}
    diagnosis = diagnose(params, loss, X)
    assert diagnosis.loss == pytest.approx(float(jax.jit(loss)(params, X)), 1e-5)
    assert [found[:2] for found in diagnosis.findings] == [("vanishing_gradient", "stack")]


def test_a_stuck_layer_in_a_scan_is_not_hidden_by_the_last_one():
    def loss(p, x):
        x = jax.lax.scan(lambda x, w: (x + jax.nn.relu(x @ w), None), x, p["stack"])[0]
        return jnp.square(x @ p["head"]).mean()

    stack = np.abs(normal(3, 6, 6))
    stack[0] = -1
    params, x = {"stack": stack, "head": normal(6, 1)}, np.abs(X)
    table = diagnose(params, loss, x).table
    assert layer_activations(loss, params, batch=x).dead[0] == table.dead["stack"] == 1
    distinct = layer_stats(loss, params, params, batch=x).distinct_units[0]
    assert distinct == table.distinct["stack"] == 1


def test_a_recurrent_net_may_forget_its_first_inputs():
    def loss(p, xs):
        def cell(h, x):
            return jnp.tanh(x @ p["input"] + h @ p["state"]), None

        return jnp.square(jax.lax.scan(cell, xs[0], xs)[0] @ p["head"]).mean()

    params = {"input": normal(6, 6), "state": 0.1 * normal(6, 6, seed=1), "head": normal(6, 1)}
    assert diagnose(params, loss, X.reshape(8, 3, 6)).findings == []


def test_two_scales_with_one_product_both_get_its_gradient():
    def loss(p, x):
        return (((x * p["left"]) * (x * p["right"])) @ p["head"]).mean()

    params = {"left": normal(6), "right": normal(6, seed=1), "head": normal(6, 1)}
    arriving = diagnose(params, loss, X).table.arriving
    expected = np.linalg.norm(params["head"]) / np.sqrt(len(X))
    np.testing.assert_allclose(arriving[["left", "right"]], expected, 1e-5)


def test_layers_out_of_sight_are_said_to_be():
    def loss(p, x):
        return jax.lax.cond(x.sum() < 1e9, lambda: plain(p, x).mean(), lambda: 0.0)

    diagnosis = diagnose(PARAMS, loss, X)
    assert diagnosis.findings == [] and "No output was found for" in diagnosis.notes[0]
    assert diagnosis.table["std"].isna().all() and (diagnosis.table.gradient_norm > 0).all()
    stats = layer_activations(loss, PARAMS, batch=X)
    assert np.isnan(stats.dead).all() and not np.any(stats.histogram)


def test_a_transformer_with_a_tied_embedding_is_healthy():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            embed = linen.Embed(40, 8, name="embed")
            x = embed(tokens)
            attend = linen.MultiHeadAttention(2, name="attend")
            x += attend(linen.RMSNorm(name="norm")(x), mask=linen.make_causal_mask(tokens))
            return embed.attend(x)

    def loss(model, tokens):
        return -(jax.nn.log_softmax(model(tokens)) * jax.nn.one_hot(tokens[::-1], 40)).mean()

    tokens = np.arange(20).reshape(4, 5) % 7
    shapes = jax.eval_shape(Model().init, jax.random.key(0), tokens)
    seeds = iter(range(99))
    variables = jax.tree.map(lambda leaf: normal(*leaf.shape, seed=next(seeds)), shapes)
    diagnosis = diagnose(Model().bind(variables), loss, tokens)
    assert (diagnosis.findings, diagnosis.notes) == ([], [])
    attention = {f"attend/{name}": 8 for name in ("query", "key", "value", "out")}
    assert diagnosis.table.units.to_dict() == {"embed": 40, "norm": 8, **attention}


@pytest.mark.parametrize("form", ["added", "looked up", "after a class token", "channel-first"])
def test_a_position_embedding_has_the_units_of_its_input(form):
    def loss(p, x):
        x, place = x @ p["stem"], p["place"]
        if form == "channel-first":
            x = jnp.einsum("ij,nti->njt", p["turn"], x)
            return (x + place.T).var()
        if form == "looked up":
            place = jnp.take(place, jnp.arange(3), axis=0)
        if form == "after a class token":
            x = jnp.concatenate([jnp.tile(p["token"], (8, 1, 1)), x[:, 1:]], axis=1)
        return (x + place).var()

    params = {"stem": (6, 8), "place": (3, 8), "turn": (8, 8), "token": (1, 1, 8)}
    params = {name: normal(*shape) for name, shape in params.items()}
    assert diagnose(params, loss, X.reshape(8, 3, 6)).table.units["place"] == 8


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2,), {"hidden": (5, 5), "activation": "tanh", "init_scale": 40.0}),
        ((2,), {"hidden": (4,), "activation": "maxout", "bias": False}),
        ((6,), {"hidden": (48,), "activation": "relu", "norm": "noisy_batch"}),
        ((6,), {"hidden": (20, 9), "activation": "maxout", "norm": "noise", "dropout": 0.3}),
        ((6,), {"hidden": (20, 1), "activation": "linear", "norm": "linf", "dropout": 0.3}),
        ((6,), {"hidden": (20,), "activation": "gelu", "norm": "layer"}),
        ((4, 4, 8), {"conv": (8,), "hidden": (), "activation": "linear", "bias": False}),
        ((4, 4, 64), {"conv": (64,), "hidden": (), "activation": "linear", "bias": False}),
        ((3, 3, 2), {"conv": (4,), "hidden": (), "activation": "linear", "norm": "noisy_batch"}),
    ],
)
def test_the_probe_sees_what_a_built_in_net_gives_its_activations(shape, options, monkeypatch):
    model = RunConfig().set(**options).model
    specs = layer_specs(model, shape, 3)
    kernels = {
        name: model.init_scale
        * normal(*spec.kernel_shape[:-1], spec.kernel_shape[-1] * spec.pieces)
        for name, spec in specs.items()
    }
    seen, activate = [], Activation.__call__
    monkeypatch.setattr(Activation, "__call__", lambda f, *x: seen.append(x[0]) or activate(f, *x))

    @jax.jit
    def both(kernels, x, key):
        network = Network(specs, kernels)
        network.noise_key = key
        graph, params, rest = nnx.split(network, nnx.Param, ...)

        def loss(params):
            return jnp.square(nnx.merge(graph, params, rest, copy=True)(x) - 1).mean()

        loss(params)
        inputs = [y.reshape(-1, y.shape[-1]) for y in seen]
        stats = [
            activation_stats(y, lambda y, s=spec: ACTIVATIONS[s.activation](y, s.pieces))
            for y, spec in zip(inputs, specs.values(), strict=True)
        ]
        step = SimpleNamespace(loss=loss, params=params, layers=list(specs), following=lambda: step)
        return PROBES["activations"].measure(step), inputs, stats

    found, inputs, expected = both(kernels, 4 * np.abs(normal(4, *shape)), jax.random.key(0))
    for field in ("mean", "std", "dead", "saturated", "low", "high"):
        wanted = [getattr(layer, field) for layer in expected]
        if field in ("dead", "saturated"):
            unmeasured = [spec.activation in ("linear", "maxout") for spec in specs.values()]
            wanted = np.where(unmeasured, np.nan, wanted)
        np.testing.assert_allclose(found[field], wanted, 1e-4, 1e-6, err_msg=field)
    for i, y in enumerate(map(np.float64, inputs)):
        assert (found["histogram"][i].sum(), found["unit_histogram"][i].sum()) == (y.size, len(y))
        for field, wanted in {"unit_mean": y.mean(0), "unit_variance": y.var(0)}.items():
            wanted = np.append(wanted, np.full(16, np.nan))[:16]
            np.testing.assert_allclose(found[field][i], wanted, 1e-4, 1e-5, err_msg=field)


@pytest.mark.parametrize(
    ("activation", "dead", "saturated"),
    [(jax.nn.gelu, 0.25, 0), (jax.nn.relu, 0.25, 0), (jax.nn.sigmoid, 0, 0.25)],
)
def test_dead_and_saturated_have_one_meaning(activation, dead, saturated):
    def loss(p, x):
        return jnp.square(activation(hidden(p, x)) @ p["head"]["w"]).mean()

    params, x = {**PARAMS, "hidden": {"w": normal(6, 8), "b": BIAS / 4}}, X / 5
    found = (
        activation_stats(hidden(params, jnp.asarray(x)), activation),
        jax.tree.map(lambda by_layer: by_layer[0], layer_activations(loss, params, batch=x)),
        diagnose(params, loss, x).table.loc["hidden"],
    )
    assert [(stats.dead, stats.saturated) for stats in found] == [(dead, saturated)] * 3


@pytest.mark.parametrize("form", FORMS)
def test_distinct_has_one_meaning_wherever_the_units_lie(form):
    def loss(p, x):
        return jnp.square(FORMS[form](p, x)).mean()

    kernel = normal(6, 8)[:, [0, 1, 0, 1, 0, 1, 0, 1]]
    kernel[3, 7] = np.nextafter(kernel[3, 7], 9)
    params = {**PARAMS, "hidden": {"w": kernel, "b": 0 * BIAS}}
    stats = layer_stats(loss, params, params, ["hidden"], batch=X)
    diagnosis = diagnose(params, loss, X)
    assert stats.distinct_units[0] == diagnosis.table.distinct["hidden"] == 3
    assert [found[:2] for found in diagnosis.findings] == [("symmetric_units", "hidden")]


def test_equal_weights_with_different_biases_are_no_copies():
    params = {**PARAMS, "hidden": {"w": np.full((6, 8), 0.1, np.float32), "b": normal(8)}}
    assert diagnose(params, lambda p, x: jnp.square(plain(p, x)).mean(), X).findings == []


def test_activations_are_found_after_convolutions_were_rewritten():
    def loss(p, x):
        numbers = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, p["conv"], (1, 1), "SAME", dimension_numbers=numbers)
        return (jax.nn.relu(y) @ p["head"]).mean()

    kernel = np.abs(normal(3, 3, 8, 8)) * np.where(BIAS < 0, -1, 1).astype(np.float32)
    params, x = {"conv": kernel, "head": normal(8, 1)}, np.abs(normal(2, 4, 4, 8))
    dead = layer_activations(fast_convolutions(loss), params, batch=x).dead
    np.testing.assert_array_equal(dead, [0.25, np.nan])

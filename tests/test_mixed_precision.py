"""Probes compute in float32, whatever 16-bit types the model uses, and wherever it uses them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import research
from research.objective import pure

RANDOM = np.random.default_rng(0)
# Eighths are exact in every type, so that only the arithmetic differs.
W, X = (np.float32(np.round(4 * RANDOM.normal(size=shape)) / 8) for shape in [(4, 4), (6, 4)])


def layer(w, x):
    return jnp.tanh(x @ w)


@jax.custom_jvp
def doubled_tangent(w, x):
    return layer(w, x)


doubled_tangent.defjvp(lambda xs, ts: (layer(*xs), 2 * jax.jvp(layer, xs, ts)[1]))


@jax.custom_vjp
def doubled_cotangent(w, x):
    return layer(w, x)


doubled_cotangent.defvjp(lambda *xs: jax.vjp(layer, *xs), lambda back, g: back(2 * g))


def attention(w, x):
    heads = layer(w, x)[None, :, None]
    return jax.nn.dot_product_attention(heads, heads, heads)


def on_one_device(w, x):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    return jax.shard_map(layer, mesh=mesh, **specs)(w, x)


NESTINGS = {
    "plain": layer,
    "jit": jax.jit(layer),
    "remat": jax.checkpoint(layer),
    "scan": lambda w, x: lax.scan(lambda h, x: (layer(w, h) + x,) * 2, jnp.ones_like(x[0]), x)[1],
    "cond": lambda w, x: lax.cond(x[0, 0] < 9, layer, lambda w, x: jnp.zeros_like(x), w, x),
    "while": lambda w, x: layer(w, lax.while_loop(lambda x: x.max() < 2, lambda x: x + 0.5, x)),
    "custom_jvp": doubled_tangent,
    "custom_vjp": doubled_cotangent,
    "relu": lambda w, x: jax.nn.relu(layer(w, x)),
    "scatter": lambda w, x: x.at[jnp.array([0, 0, 1])].add(layer(w, x)[:3]),
    "convolution": lambda w, x: lax.conv(
        x[None], jnp.tanh(w[:, :2].reshape(1, -1)[:, :6, None]), (1,), "SAME"
    ),
    "attention": attention,
    "shard_map": on_one_device,
}


def loss_in(dtype, net):
    return lambda w, x: jnp.square(net(w.astype(dtype), x.astype(dtype)) - 1).mean()


@pytest.mark.parametrize("nesting", NESTINGS)
def test_beta_is_that_of_float32_arithmetic(nesting):
    plain, sizes = loss_in(jnp.float32, NESTINGS[nesting]), [1e-2, 1e-1]
    found = research.step_sweep(loss_in(jnp.bfloat16, NESTINGS[nesting]), W, sizes, batch=X)
    gradient = jax.jit(jax.grad(plain))
    g = gradient(W, X)
    changes = [np.linalg.norm(gradient(W - size * g, X) - g) for size in sizes]
    np.testing.assert_allclose(found.gradient_norm, np.linalg.norm(g), rtol=1e-5)
    np.testing.assert_allclose(found.gradient_change, changes, rtol=1e-3)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_parameters_and_batches_of_16_bits_are_lifted(dtype):
    def loss(p, x):
        return jnp.square(layer(p["b"], layer(p["a"], x))).mean()

    def measure(dtype):
        old, new = ({"a": (W + step).astype(dtype), "b": W.T.astype(dtype)} for step in (0, 1 / 64))
        options, key = {"batch": X.astype(dtype)}, jax.random.key(0)
        return [
            research.gradient_drift(loss, old, new, **options),
            research.sharpness(loss, old, chunk_size=4, **options)[:1],
            research.loss_line(loss, old, key, points=3, span=1e-3, **options),
            research.interpolate_loss(loss, old, new, points=3, **options),
            research.trajectory_plane(loss, [old, new], points=2, **options).path_loss,
        ]

    for found, wanted in zip(*map(jax.tree.leaves, map(measure, (dtype, np.float32))), strict=True):
        assert found.dtype == wanted.dtype
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


def test_a_backward_rule_that_rounds_is_lifted_too():
    rounded = jax.custom_vjp(lambda x: x)
    rounded.defvjp(lambda x: (x, None), lambda _, g: (g.astype("bfloat16").astype("float32"),))
    found = research.step_sweep(lambda w: rounded(w) / 3, jnp.array(1.0), [0.1])
    assert found.gradient_norm == pytest.approx(1 / 3, rel=1e-6)


def test_noise_of_16_bits_keeps_its_draws():
    def draw(key):
        return jax.random.uniform(key, (), jnp.bfloat16)

    loss, params, batch = pure(lambda w, key: w * draw(key), jnp.ones(()), jax.random.key(0))
    assert loss(params, batch) == draw(jax.random.key(0))


def test_lifting_can_be_left_out_to_see_an_overflow():
    def value(**options):
        loss, params, batch = pure(jnp.square, jnp.float16(300), **options)
        return loss(params, batch)

    assert (value(), value(lift=False)) == (90_000, np.inf)

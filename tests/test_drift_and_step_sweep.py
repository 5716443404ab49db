import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import research
from research.cpu.staged_drift import MAX_LAYERS_STAGED, MAX_LAYERS_UNROLLED
from research.errors import InputError


def tanh_net(depth, seed):
    rng = np.random.default_rng(seed)
    params = {f"w{i}": rng.normal(size=(3, 3)) * 0.8 for i in range(depth)}
    return params, (rng.normal(size=(5, 3)), rng.normal(size=(5, 3)))


def tanh_loss(params, batch):
    hidden, target = batch
    for i in range(len(params)):
        hidden = jnp.tanh(hidden @ params[f"w{i}"])
    return ((hidden - target) ** 2).sum()


def by_hand(weights, batch):
    """The loss and its gradients by backpropagation in NumPy."""
    values = [batch[0]]
    for w in weights:
        values.append(np.tanh(values[-1] @ w))
    upstream, gradients = 2 * (values[-1] - batch[1]), []
    for w, x, y in zip(weights[::-1], values[-2::-1], values[::-1], strict=False):
        upstream = upstream * (1 - y**2)
        gradients.insert(0, x.T @ upstream)
        upstream = upstream @ w.T
    return ((values[-1] - batch[1]) ** 2).sum(), gradients


@pytest.mark.parametrize("depth", [1, 4, MAX_LAYERS_UNROLLED + 2, MAX_LAYERS_STAGED + 1])
@given(seed=st.integers(0, 10**6), rate=st.floats(1e-4, 0.1))
@settings(max_examples=10)
def test_drift_matches_a_naive_loop(depth, seed, rate):
    params, batch = tanh_net(depth, seed)
    old = list(params.values())
    before = by_hand(old, batch)[1]
    new = [w - rate * g for w, g in zip(old, before, strict=True)]
    with jax.enable_x64():
        new_params = dict(zip(params, new, strict=True))
        found = jax.device_get(research.gradient_drift(tanh_loss, params, new_params, batch=batch))
    for i, g in enumerate(before):
        after = by_hand(new[:i] + old[i:], batch)[1][i]
        cosine = (g * after).sum() / np.linalg.norm(g) / np.linalg.norm(after)
        assert found.l2[i] == pytest.approx(np.linalg.norm(g - after), rel=1e-6, abs=1e-10)
        assert found.cosine[i] == pytest.approx(cosine, abs=1e-8)


@given(seed=st.integers(0, 10**6))
@settings(max_examples=10)
def test_step_sweep_matches_a_naive_loop(seed):
    params, batch = tanh_net(3, seed)
    sizes, weights = np.array([0.001, 0.05, 2.0]), list(params.values())
    with jax.enable_x64():
        found = jax.device_get(research.step_sweep(tanh_loss, params, sizes, batch=batch))
    gradient = np.array(by_hand(weights, batch)[1])
    there = [by_hand(list(weights - size * gradient), batch) for size in sizes]
    changes = np.array([np.linalg.norm(g - gradient) for _, g in there])
    np.testing.assert_allclose(found.loss, [loss for loss, _ in there], rtol=1e-10)
    np.testing.assert_allclose(found.gradient_change, changes, rtol=1e-9)
    np.testing.assert_allclose(found.beta, (changes / sizes).max() / np.linalg.norm(gradient))


def test_a_narrow_net_on_many_examples_matches_a_naive_loop():
    def loss(params, x):
        hidden = jax.nn.relu(x @ params["w0"])
        hidden = (hidden - hidden.mean(0)) / jnp.sqrt(hidden.var(0) + 1)
        hidden = jnp.cumsum(jnp.tanh(hidden @ params["w1"].T), axis=1)
        return (jax.nn.log_softmax(hidden @ params["w2"]) * jnp.sin(x)).mean()

    params, x = tanh_net(3, 0)[0], np.random.default_rng(0).normal(size=(64, 3))
    with jax.enable_x64():
        gradient = jax.jit(jax.grad(loss))
        before = jax.device_get(gradient(params, x))
        new = {name: params[name] - before[name] for name in params}
        drift = research.gradient_drift(loss, params, new, batch=x)
        sweep = research.step_sweep(loss, params, [1.0], batch=x)
        after = gradient({**new, "w2": params["w2"]}, x)["w2"]
        np.testing.assert_allclose(drift.l2[2], np.linalg.norm(after - before["w2"]), rtol=1e-10)
        np.testing.assert_allclose(sweep.loss[0], jax.jit(loss)(new, x), rtol=1e-10)


@pytest.mark.parametrize("shape", [(64, 8, 8), (64, 5, 8), (64, 3, 3, 8)])
def test_a_narrow_net_that_pools_or_broadcasts_has_the_true_gradient(shape):
    def loss(params, x):
        hidden = x.mean(range(1, x.ndim - 1))
        hidden = jnp.tanh((hidden[:, :2, None] * params["a"]).sum(1))
        for _ in range(12):
            hidden = jnp.tanh(hidden @ params["b"]) + hidden.max(1, keepdims=True)
        return jnp.sin(hidden).mean()

    rng = np.random.default_rng(0)
    params = {"a": rng.normal(size=(2, 2)), "b": rng.normal(size=(2, 2)) / 4}
    x = rng.normal(size=shape)
    with jax.enable_x64():
        found = research.step_sweep(loss, params, [0.0], batch=x)
        value, gradient = jax.jit(jax.value_and_grad(loss))(params, x)
        expected = value, np.linalg.norm(list(gradient.values()))
        np.testing.assert_allclose([found.loss[0], found.gradient_norm], expected, rtol=1e-10)


def product(p):
    return p["a"] * p["b"] * p["c"]


def test_drift_of_a_product_in_closed_form():
    old, new = {"a": 2.0, "b": 3.0, "c": 5.0}, {"a": 1.0, "b": -4.0, "c": 9.0}
    found = research.gradient_drift(product, old, new, layers=["a", "b", "c"])
    np.testing.assert_allclose(found.l2, [0, (2 - 1) * 5, 2 * 3 + 4])
    np.testing.assert_allclose(found.cosine, [1, 1, -1])


def test_step_sweep_of_a_quadratic_in_closed_form():
    curvature, w, sizes = np.array([1.0, 4.0]), np.array([3.0, 1.0]), np.array([0, 0.1, 0.7])
    found = research.step_sweep(lambda w: (curvature * w**2).sum() / 2, w, sizes)
    gradient = curvature * w
    moved = w - sizes[:, None] * gradient
    np.testing.assert_allclose(found.loss, (curvature * moved**2).sum(1) / 2, rtol=1e-5)
    beta = np.linalg.norm(curvature * gradient) / np.linalg.norm(gradient)
    assert found.beta == pytest.approx(beta, rel=1e-5)


def test_a_zero_gradient_has_no_cosine_and_no_beta():
    old, new = {"a": 2.0, "b": 0.0, "c": 0.0}, {"a": 1.0, "b": 0.0, "c": 0.0}
    found = research.gradient_drift(product, old, new)
    assert (found.l2 == 0).all() and np.isnan(found.cosine).all()
    assert np.isnan(research.step_sweep(product, old, [0.1]).beta)
    assert np.isnan(research.step_sweep(jnp.square, 1.0, [0.0]).beta)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_gradients_whose_squares_leave_float32(scale):
    def loss(p):
        return scale * (p["a"] * p["b"]).sum()

    old = {"a": jnp.array([3.0, 4.0]), "b": jnp.ones(2)}
    new = {"a": 2 * old["a"], "b": old["b"]}
    drift = research.gradient_drift(loss, old, new)
    np.testing.assert_allclose(drift.l2, [0, 5 * scale], rtol=1e-5)
    np.testing.assert_allclose(drift.cosine, [1, 1], rtol=1e-6)
    sweep = research.step_sweep(loss, old, [1 / scale])
    assert sweep.gradient_norm / scale == pytest.approx(27**0.5, rel=1e-5)
    assert sweep.beta / scale == pytest.approx(1, rel=1e-5)
    norms = research.layer_stats(loss, old, new).gradient_norm
    np.testing.assert_allclose(norms, [2**0.5 * scale, 5 * scale], rtol=1e-5)


def test_a_step_that_overflows_makes_beta_infinite():
    found = research.step_sweep(lambda w: jnp.cosh(w).sum(), jnp.ones(2), [0.1, 1e4])
    assert found.beta == np.inf


def test_a_new_batch_does_not_compile_again(caplog):
    def measure(x):
        research.gradient_drift(lambda p, x: tanh_loss(p, (x, 0)), params, params, batch=x)
        research.step_sweep(lambda p, x: tanh_loss(p, (x, 0)), params, [0.1, 1.0], batch=x)

    params, (x, _) = tanh_net(2, 0)
    measure(x)
    with jax.log_compiles():
        for i in range(20):
            measure(x + i)
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_a_closure_sees_its_new_data():
    data = [1.0]

    def loss(w):
        return data[0] * w**2

    assert research.step_sweep(loss, 1.0, [0.1]).beta == pytest.approx(2)
    data[0] = 3.0
    assert research.step_sweep(loss, 1.0, [0.1]).beta == pytest.approx(6)


def test_linen_layers_are_in_call_order_even_under_jit():
    model = linen.Sequential([linen.Dense(2) for _ in range(12)])
    x = jnp.ones((1, 2))
    params = jax.eval_shape(model.init, jax.random.key(0), x)["params"]
    loss = jax.jit(lambda params: model.apply({"params": params}, x).sum())
    assert research.layer_names(loss, params) == [f"layers_{i}" for i in range(12)]


@pytest.mark.parametrize("names", ["abc", "cba"])
def test_a_tied_layer_is_listed_where_it_is_called(names):
    model = nnx.Dict({name: nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for name in names})
    model[names[2]].kernel = model[names[0]].kernel

    def loss(model):
        return functools.reduce(lambda x, name: model[name](x), names, jnp.ones((4, 2))).sum()

    assert research.layer_names(loss, model) == list(names)


def test_a_penalty_or_a_cast_that_comes_first_does_not_set_the_order():
    def loss(params):
        params = jax.tree.map(lambda w: w.astype(jnp.float16), params)
        penalty = sum(0.1 * jnp.square(w).sum() for w in jax.tree.leaves(params))
        return penalty + (np.ones((4, 2)) @ params["stem"] @ params["head"].T).sum()

    params = {"head": jnp.ones((2, 2)), "stem": jnp.ones((2, 2))}
    assert research.layer_names(loss, params) == ["stem", "head"]


@pytest.mark.parametrize(
    ("layers", "message"), [(["w0", "ww1"], "Did you mean 'w1'"), (["w0", "w0"], "two layers")]
)
def test_bad_layers_are_named(layers, message):
    params, batch = tanh_net(2, 0)
    with pytest.raises(InputError, match=message):
        research.gradient_drift(tanh_loss, params, params, layers, batch=batch)

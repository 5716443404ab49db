import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from research.models import convolution
from research.models.convolution import convolve, max_pool


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def reference(x, kernel):
    """`lax.conv` in its default layout, which shares no layout code with `convolve`."""
    y = lax.conv(x.transpose(2, 3, 0, 1), kernel.transpose(3, 2, 0, 1), (1, 1), "SAME")
    return y.transpose(2, 3, 0, 1)


def draw(height, width, batch, inputs, outputs):
    """An input, a kernel and a cotangent."""
    rng = np.random.default_rng(0)
    maps = (height, width, batch)
    return [
        rng.normal(size=s) for s in [(*maps, inputs), (3, 3, inputs, outputs), (*maps, outputs)]
    ]


def value_and_gradients(function, x, kernel, cotangent):
    @jax.jit
    def run(x, kernel, cotangent):
        y, backward = jax.vjp(function, x, kernel)
        return y, *backward(cotangent)

    return run(x, kernel, cotangent)


def assert_close(actual, expected, tolerance=1e-12):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * np.abs(np.asarray(e)).max())


EDGE_SHAPES = [(1, 1, 1, 8, 1), (1, 1, 2, 1, 3), (2, 2, 3, 9, 4), (1, 6, 2, 8, 3), (5, 2, 2, 8, 3)]
MNIST_SHAPES = [(28, 28, 2, 1, 4), (28, 28, 1, 8, 2), (7, 7, 3, 12, 5)]
RANDOM_SHAPES = np.random.default_rng(0).integers(1, [14, 14, 5, 20, 9], (7, 5)).tolist()


@pytest.mark.parametrize("shape", EDGE_SHAPES + MNIST_SHAPES + RANDOM_SHAPES, ids=str)
def test_values_and_gradients_match_lax_conv(shape):
    arrays = draw(*shape)
    assert_close(value_and_gradients(convolve, *arrays), value_and_gradients(reference, *arrays))


@pytest.mark.parametrize("shape", [(32, 32, 4, 3, 16), (16, 16, 4, 64, 32), (2, 2, 4, 128, 64)])
def test_float32_error_is_small(shape):
    x, kernel, cotangent = draw(*shape)
    arrays = np.maximum(x, 0), kernel, cotangent
    with jax.default_matmul_precision("highest"):
        actual = value_and_gradients(convolve, *(a.astype(np.float32) for a in arrays))
    assert all(a.dtype == jnp.float32 for a in actual)
    assert_close(actual, value_and_gradients(reference, *arrays), 1e-4)


def test_accelerators_take_the_native_convolution(monkeypatch):
    arrays = draw(5, 4, 2, 8, 3)
    monkeypatch.setattr(convolution.jax, "default_backend", lambda: "gpu")
    assert "conv_general_dilated" in str(jax.make_jaxpr(lambda: convolve(*arrays[:2]))())
    assert_close(value_and_gradients(convolve, *arrays), value_and_gradients(reference, *arrays))


@pytest.mark.parametrize("inputs", [3, 8])
def test_the_cpu_takes_no_convolution_primitive(monkeypatch, inputs):
    x, kernel, _ = draw(5, 4, 2, inputs, 3)
    monkeypatch.setattr(convolution.jax, "default_backend", lambda: "cpu")
    jaxpr = jax.make_jaxpr(jax.grad(lambda k: convolve(x, k).sum()))(kernel)
    assert "conv_general_dilated" not in str(jaxpr)


def reference_pool(x):
    window = (2, 2, 1, 1)
    return lax.reduce_window(x, -jnp.inf, lax.max, window, window, "SAME")


@pytest.mark.parametrize("inputs", [3, 8])
def test_transformations_compose(inputs):
    x, kernel, _ = draw(6, 3, 2, inputs, inputs)
    kernels = np.stack([kernel, kernel[::-1]]) / 10

    def transformed(conv, pool):
        def loss(k):
            return jnp.sum(pool(conv(jnp.tanh(conv(x, k)), k)) ** 2)

        return (
            jax.jvp(loss, (kernels[0],), (kernels[1],)),
            jax.jvp(jax.grad(loss), (kernels[0],), (kernels[1],)),
            jax.vmap(jax.grad(loss))(kernels),
            lax.scan(lambda k, _: (k - 1e-3 * jax.grad(loss)(k), None), kernels[0], length=2),
        )

    def plain_pool(y):
        y = jnp.pad(y, ((0, 0), (0, 1), (0, 0), (0, 0)), constant_values=-jnp.inf)
        return y.reshape(3, 2, 2, 2, 2, inputs).max((1, 3))

    run = jax.jit(transformed, static_argnums=(0, 1))
    assert_close(run(convolve, max_pool), run(reference, plain_pool))


@pytest.mark.parametrize("sides", [(1, 1), (2, 2), (7, 7), (4, 5), (1, 6)])
def test_pooling_matches_reduce_window_even_on_ties(sides):
    x = np.random.default_rng(0).integers(-3, 0, (*sides, 8, 4)).astype(float)

    def run(pool):
        return jax.jit(lambda x: (pool(x), jax.grad(lambda x: jnp.sum(pool(x) ** 2))(x)))(x)

    assert_close(run(max_pool), run(reference_pool))


def test_pooling_sends_the_gradient_to_the_first_maximum():
    x = jnp.array([[0.0, 1.0], [1.0, 1.0]]).reshape(2, 2, 1, 1)
    assert jax.grad(lambda x: max_pool(x).sum())(x).ravel().tolist() == [0, 1, 0, 0]


def test_pooling_does_not_hide_divergence():
    x = np.where(np.eye(4), np.nan, 1).reshape(2, 2, 4, 1)
    assert np.isnan(max_pool(jnp.asarray(x))).all()

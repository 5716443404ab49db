import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.core import jaxprs_in_params

import research
from research.cpu import accelerate
from research.cpu.passes import fast_convolutions
from research.cpu.winograd import winograd
from research.models.convolution import convolve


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
LONG_SHAPES = [(50, 3, 2, 8, 3)]
MNIST_SHAPES = [(28, 28, 2, 1, 4), (28, 28, 1, 8, 2), (7, 7, 3, 12, 5)]
RANDOM_SHAPES = np.random.default_rng(0).integers(1, [14, 14, 5, 20, 9], (7, 5)).tolist()


@pytest.mark.parametrize("shape", EDGE_SHAPES + LONG_SHAPES + MNIST_SHAPES + RANDOM_SHAPES, ids=str)
def test_values_and_gradients_match_lax_conv(shape):
    arrays = draw(*shape)
    expected = value_and_gradients(reference, *arrays)
    assert_close(value_and_gradients(convolve, *arrays), expected)
    assert_close(value_and_gradients(winograd, *arrays), expected)  # Chosen for wider layers.


@pytest.mark.parametrize("shape", [(32, 32, 4, 3, 16), (16, 16, 4, 64, 64), (2, 2, 4, 128, 64)])
def test_float32_error_is_small(shape):
    x, kernel, cotangent = draw(*shape)
    arrays = np.maximum(x, 0), kernel, cotangent
    with jax.default_matmul_precision("highest"):
        actual = value_and_gradients(convolve, *(a.astype(np.float32) for a in arrays))
    assert all(a.dtype == jnp.float32 for a in actual)
    assert_close(actual, value_and_gradients(reference, *arrays), 1e-4)


def test_accelerators_take_the_native_convolution(monkeypatch):
    arrays = draw(5, 4, 2, 8, 3)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "conv_general_dilated" in str(jax.make_jaxpr(lambda: convolve(*arrays[:2]))())
    assert_close(value_and_gradients(convolve, *arrays), value_and_gradients(reference, *arrays))


@pytest.mark.parametrize("inputs", [3, 32])
def test_few_or_many_channels_take_no_convolution_primitive_on_cpu(monkeypatch, inputs):
    x, kernel, _ = draw(5, 4, 2, inputs, inputs)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    jaxpr = jax.make_jaxpr(jax.grad(lambda k: convolve(x, k).sum()))(kernel)
    assert "conv_general_dilated" not in str(jaxpr)


def reference_pool(x):
    window = (2, 2, 1, 1)
    return lax.reduce_window(x, -jnp.inf, lax.max, window, window, "SAME")


max_pool = accelerate(reference_pool)


@pytest.mark.parametrize("inputs", [3, 8, 32])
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


def derivatives(function, x, kernel):
    """The output, and the gradient and a Hessian product of a loss on it."""
    gradient = jax.grad(lambda *arrays: jnp.sin(function(*arrays) / 4).sum(), (0, 1))
    return function(x, kernel), jax.jvp(gradient, (x, kernel), (jnp.cos(x), jnp.cos(kernel)))


def assert_same_when_rewritten(function, x, kernel):
    def both(*arrays):
        return derivatives(fast_convolutions(function), *arrays), derivatives(function, *arrays)

    # Unoptimized code compiles several times sooner, and these arrays are tiny.
    run = jax.jit(both, compiler_options={"xla_backend_optimization_level": 0})
    assert_close(*run(x, kernel), 1e-10)


@st.composite
def convolutions(choose):
    def integers(low, high, count):
        return [choose(st.integers(low, high)) for _ in range(count)]

    rank, groups = choose(st.integers(1, 3)), choose(st.integers(1, 3))
    by_batch, inputs = choose(st.booleans()), choose(st.sampled_from([1, 2, 8]))
    taps, strides = integers(1, 3, rank), integers(1, 3, rank)
    dilations = integers(1, 2, rank), integers(1, 2, rank)
    padding = list(zip(integers(-1, 2, rank), integers(0, 2, rank), strict=True))
    sides = integers(6, [40, 14, 8][rank - 1], rank)
    batch_groups, feature_groups = (groups, 1) if by_batch else (1, groups)
    shapes = (2 * batch_groups, inputs * feature_groups, *sides), (2 * groups, inputs, *taps)
    axes = [tuple(choose(st.permutations(range(rank + 2)))) for _ in range(3)]
    rng = np.random.default_rng(0)
    arrays = [
        rng.normal(size=s).transpose(np.argsort(a)) for s, a in zip(shapes, axes[:2], strict=True)
    ]
    options = *dilations, lax.ConvDimensionNumbers(*axes), feature_groups, batch_groups
    return lambda x, k: lax.conv_general_dilated(x, k, strides, padding, *options), *arrays


@given(convolutions())
@settings(max_examples=8)
def test_any_rewritten_convolution_matches_lax_conv(case):
    assert_same_when_rewritten(*case)


def same(x, kernel, strides=(1, 1), padding="SAME", **options):
    axes = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=axes, **options)


def normal(*shapes):
    return [np.random.default_rng(len(shape)).normal(size=shape) for shape in shapes]


UNEVEN = {"strides": (2, 1), "padding": [(2, 0), (-1, 3)], "lhs_dilation": (1, 2)}
WAYS = {
    "winograd": (same, (2, 5, 6, 32), (3, 3, 32, 33)),
    "long rows": (
        lambda x, k: same(x, k, (1, 1), [(3, 0), (-1, 2)], rhs_dilation=(2, 3)),
        (3, 12, 13, 8),
        (4, 2, 8, 3),
    ),
    "canonical": (
        lambda x, k: same(x, k, rhs_dilation=(2, 3), **UNEVEN),
        (2, 14, 9, 8),
        (3, 2, 8, 3),
    ),
    "depthwise": (
        lambda x, k: same(x, k, feature_group_count=3, **UNEVEN),
        (2, 5, 4, 3),
        (2, 2, 1, 6),
    ),
    "long window": (
        lambda x, k: lax.conv_general_dilated(x, k, (1,), "SAME"),
        (2, 1, 30),
        (3, 1, 9),
    ),
    "transposed": (lambda x, k: lax.conv_transpose(x, k, (2,), "SAME"), (2, 20, 8), (4, 8, 3)),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_convolve_matches_lax_conv(way):
    function, *shapes = WAYS[way]
    assert_same_when_rewritten(function, *normal(*shapes))


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_a_rewritten_convolution_is_vectorized(axes):
    shapes = [(2, 6, 7, 8), (2, 2, 8, 3)]
    arrays = normal(*(s if axis is None else (3, *s) for s, axis in zip(shapes, axes, strict=True)))
    assert_close(jax.vmap(fast_convolutions(same), axes)(*arrays), jax.vmap(same, axes)(*arrays))


@jax.custom_jvp
def doubled_tangent(x, kernel):
    return same(x, kernel)


doubled_tangent.defjvp(lambda xs, ts: (same(*xs), 2 * jax.jvp(same, xs, ts)[1]))


@jax.custom_vjp
def doubled_cotangent(x, kernel):
    return same(x, kernel)


doubled_cotangent.defvjp(lambda *xs: (same(*xs), xs), lambda xs, g: jax.vjp(same, *xs)[1](2 * g))

NESTINGS = {
    "jit": jax.jit(same),
    "remat": jax.checkpoint(same),
    "scan": lambda x, k: lax.scan(lambda x, _: (same(x, k), None), x, length=2)[0],
    "cond": lambda x, k: lax.cond(x.sum() > 0, same, lambda x, k: -same(x, k), x, k),
    "grad": jax.grad(lambda x, k: jnp.sin(same(x, k)).sum()),
    "custom_jvp": doubled_tangent,
    "custom_vjp": doubled_cotangent,
    "shard_map": jax.shard_map(
        same,
        mesh=jax.sharding.Mesh(jax.devices()[:1], ("data",)),
        in_specs=(jax.P("data"), jax.P()),
        out_specs=jax.P("data"),
    ),
}


def primitives_in(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive
        for inner in jaxprs_in_params(equation.params):
            yield from primitives_in(inner)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only the CPU's are rewritten.")
@pytest.mark.parametrize("nesting", NESTINGS)
def test_nested_convolutions_are_rewritten_with_their_own_derivatives(nesting):
    arrays, function = normal((2, 3, 3, 2), (2, 2, 2, 2)), NESTINGS[nesting]

    def gradient(function):
        return jax.jit(jax.value_and_grad(lambda *a: jnp.sin(function(*a)).sum(), (0, 1)))

    fast = gradient(fast_convolutions(function))
    assert lax.conv_general_dilated_p not in primitives_in(fast.trace(*arrays).jaxpr)
    assert_close(fast(*arrays), gradient(function)(*arrays))


def test_low_precision_and_integers_keep_their_types():
    x, kernel = (np.round(a) for a in normal((1, 4, 4, 8), (3, 3, 8, 8)))
    for dtype in (jnp.bfloat16, jnp.int32):
        found = jax.jit(fast_convolutions(same))(x.astype(dtype), kernel.astype(dtype))
        assert found.dtype == dtype
        np.testing.assert_allclose(found.astype(float), same(x, kernel), atol=1e-3)


def test_a_rewritten_nnx_model_updates_its_state_as_usual():
    rngs, (x,) = nnx.Rngs(0), normal((4, 5, 2))
    layers = nnx.Conv(2, 3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    plain, x = nnx.Sequential(*layers), x.astype(np.float32)
    models = [nnx.clone(plain) for _ in range(2)]

    def run(call, model):
        value, gradient = nnx.jit(nnx.value_and_grad(lambda m: (call(m) ** 2).mean()))(model)
        return value, gradient.layers[0].kernel, nnx.state(model, (nnx.BatchStat, nnx.RngCount))

    expected = run(lambda m: m(x), plain)
    assert_close(run(lambda m: fast_convolutions(m)(x), models[0]), expected, 1e-5)
    assert_close(run(fast_convolutions(lambda m: m(x)), models[1]), expected, 1e-5)


def test_accelerators_keep_the_function_as_it_is(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert fast_convolutions(same) is same


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("window", [(1, 2, 2, 1), (1, 1, 2, 2), (1, 3, 3, 1)])
def test_a_rewritten_pooling_matches_xla_even_at_ties(window, padding):
    def loss(x):
        pooled = jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, padding)
        return jax.numpy.sin(pooled).sum()

    x = np.random.default_rng(0).integers(-3, 1, (2, 5, 4, 3)).astype(np.float32)
    fast = research.fast_convolutions(loss)
    assert ("reduce_window" in str(jax.make_jaxpr(fast)(x))) == (3 in window)
    for ours, xlas in zip(*(jax.jit(jax.value_and_grad(f))(x) for f in (fast, loss)), strict=True):
        np.testing.assert_allclose(ours, xlas, rtol=1e-5)


def test_a_rewritten_function_takes_any_arguments():
    def function(state, x, *, mode, sizes):
        assert mode == "train" and sizes == [2, None]
        return same(x, state.params["kernel"])

    x, kernel = normal((1, 4, 4, 2), (3, 3, 2, 2))
    state = TrainState.create(apply_fn=None, params={"kernel": kernel}, tx=optax.adam(0.1))
    found = fast_convolutions(function)(state, x, mode="train", sizes=[2, None])
    assert_close(found, same(x, kernel))


def kernel_of(kind, inputs, outputs, rng):
    kernel = rng.normal(size=(3, 3, inputs, outputs)) / np.sqrt(9 * inputs)
    if kind == "identity":
        return np.pad(np.eye(inputs, outputs)[None, None], ((1, 1), (1, 1), (0, 0), (0, 0)))
    return kernel * (rng.random(kernel.shape) < 0.02) if kind == "sparse" else kernel


@pytest.mark.parametrize("kind", ["dense", "sparse", "identity"])
@pytest.mark.parametrize(("side", "channels"), [(4, 8), (8, 40)])
def test_exact_zeros_and_ties_give_the_users_own_gradient(side, channels, kind):
    rng = np.random.default_rng(0)
    x = np.zeros((side, side, 3, channels), np.float32)
    x[0, 0, 0], x[:, :, 1] = rng.random(channels), rng.random(channels)  # A dot, and a flat image.
    x[:, :, 2] = rng.integers(0, 2, (side, side, 1))
    layers = [(kernel_of(kind, channels, channels, rng), np.zeros(channels)) for _ in range(2)]
    layers = jax.tree.map(np.float32, layers)
    weights = rng.normal(size=(side // 2, side // 2, 3, channels)).astype(np.float32)

    def loss(layers, x):
        for kernel, bias in layers:
            x = jax.nn.relu(reference(x, kernel) + bias)
        return (reference_pool(x) * weights).sum()

    found, wanted = (jax.jit(jax.grad(f, (0, 1)))(layers, x) for f in (accelerate(loss), loss))
    assert_close(found, wanted, 1e-4)


@pytest.mark.parametrize("shape", [(2, 2, 8), (4, 4, 8), (8, 8, 40), (8, 8, 8), (8, 8, 2)], ids=str)
def test_an_infinity_reaches_only_its_neighbours(shape):
    x, kernel, _ = draw(*shape[:2], 2, shape[2], shape[2])
    x[1, 1, 0, 0] = np.inf
    np.testing.assert_allclose(convolve(x, kernel), reference(x, kernel), atol=1e-10)


def test_pooling_has_jaxs_own_tangents_and_second_derivatives_at_ties():
    rng = np.random.default_rng(0)
    x, tangent = rng.integers(0, 2, (5, 6, 4, 3)).astype(float), rng.normal(size=(5, 6, 4, 3))

    def derivatives(pool):
        gradient = jax.grad(lambda x: jnp.exp(pool(x)).sum())
        return [jax.jvp(f, (x,), (tangent,))[1] for f in (pool, gradient)]

    assert_close(derivatives(max_pool), derivatives(reference_pool))

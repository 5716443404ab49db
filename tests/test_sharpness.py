import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree

from research.errors import InputError
from research.probes.sharpness import sharpness
from research.probes.spectrum import hessian_trace, spectral_density

KEY = jax.random.key(0)
N = 60  # More than a basis holds, so that long searches restart.


def quadratic(w, matrix):
    return w @ matrix @ w / 2


def diagonal(w, eigenvalues):
    return (eigenvalues * w**2).sum() / 2


def of_diagonal(eigenvalues, **options):
    eigenvalues = np.asarray(eigenvalues, np.float32)
    return sharpness(diagonal, np.ones_like(eigenvalues), batch=eigenvalues, **options)


def rotated(eigenvalues, seed):
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(N, N)))[0]
    return (rotation * eigenvalues @ rotation.T).astype(np.float32)


def net_loss(params, batch):
    hidden = jnp.tanh(batch["x"] @ params["stem"]["kernel"] + params["stem"]["bias"])
    return jnp.square(hidden @ params["head"]["kernel"] - batch["y"]).mean()


def net(seed=0):
    """30 parameters and ten examples."""
    rng = np.random.default_rng(seed)

    def draw(*shape):
        return rng.normal(size=shape).astype(np.float32)

    params = {"stem": {"kernel": draw(3, 5), "bias": draw(5)}, "head": {"kernel": draw(5, 2)}}
    return params, {"x": draw(10, 3), "y": draw(10, 2)}


@functools.partial(jax.jit, static_argnums=0)
def _hessian(loss, params, batch):
    flat, unravel = ravel_pytree(params)
    return jax.hessian(lambda flat: loss(unravel(flat), batch))(flat)


def dense_hessian(loss, params, batch):
    with jax.enable_x64():
        wide = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), (params, batch))
        return np.asarray(_hessian(loss, *wide))


def test_the_largest_eigenvalue_is_signed():
    result = of_diagonal([1, -5])
    assert result.value == pytest.approx(1, rel=1e-5) and result.converged
    assert of_diagonal([-1, -5]).value == pytest.approx(-1, rel=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_a_small_net_matches_its_dense_hessian(seed):
    params, batch = net(seed)
    values, vectors = np.linalg.eigh(dense_hessian(net_loss, params, batch))
    result = sharpness(
        net_loss, params, batch=batch, tolerance=1e-5, top_k=3, lowest=True, by_layer=True
    )
    assert result.converged
    np.testing.assert_allclose(result.top_values, values[:-4:-1], rtol=1e-4)
    assert result.lowest == pytest.approx(values[0], rel=1e-4)
    assert abs(ravel_pytree(result.vector)[0] @ vectors[:, -1]) == pytest.approx(1, abs=1e-4)
    head = np.square(vectors[:10, -1]).sum()  # First in the tree, but called last.
    np.testing.assert_allclose(result.layer_shares, [1 - head, head], atol=1e-4)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e20])
@pytest.mark.parametrize("seed", range(4))
def test_random_spectra_at_any_scale(seed, scale):
    values = scale * np.random.default_rng(seed).uniform(-3, 1, N)
    matrix = rotated(values, seed)
    result = sharpness(quadratic, np.ones(N, np.float32), batch=matrix, tolerance=1e-4)
    assert result.converged and result.iterations > 20
    assert float(result.value) / values.max() == pytest.approx(1, rel=1e-4)


def test_too_few_iterations_show_in_the_residual():
    matrix = rotated(np.linspace(0.5, 1, N), seed=0)
    result = sharpness(quadratic, np.ones(N, np.float32), batch=matrix, max_iterations=4)
    true_residual = np.linalg.norm(matrix @ result.vector - result.value * result.vector)
    assert not result.converged and result.iterations == 4
    assert result.residual == pytest.approx(true_residual, rel=1e-3) and result.residual > 1e-2


def test_an_all_zero_relu_net_breaks_down_cleanly():
    def loss(params, batch):
        logits = jax.nn.relu(batch[0] @ params[0]) @ params[1] + params[2]
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    params = [np.zeros(shape, np.float32) for shape in [(15, 2), (2, 10), (10,)]]
    batch = np.ones((10, 15), np.float32), np.arange(10)
    result = sharpness(loss, params, batch=batch)
    assert result.value == pytest.approx(0.1, rel=1e-5) and result.converged
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    # The eigenvalue is repeated nine times, and one start vector would find it once.
    repeats = sharpness(loss, params, batch=batch, top_k=3).top_values
    np.testing.assert_allclose(repeats, 0.1, rtol=1e-5)


def test_flat_and_non_finite_losses():
    flat = of_diagonal(np.zeros(N))
    assert flat.value == 0 and flat.converged
    broken = of_diagonal(np.full(N, np.nan))
    assert np.isnan(broken.value) and not broken.converged and broken.iterations == 1


def test_one_eigenvalue_above_many_equal_ones():
    assert of_diagonal(np.r_[np.ones(100_000), 1.1]).value == pytest.approx(1.1, rel=1e-3)


@pytest.mark.parametrize("n", [2, N, 100_001])
def test_a_stale_eigenvector_is_not_trusted(n):
    values = np.r_[np.zeros(n - 2), 1, 1.05]
    stale = (values == 1).astype(np.float32)
    assert of_diagonal(values, start=stale).value == pytest.approx(1.05, rel=1e-3)


@pytest.mark.parametrize("gap", [0.004, 0.02, 0.1])
@pytest.mark.parametrize("how", ["cold", "warm", "lowest", "two"])
def test_a_close_second_eigenvalue_is_never_taken_for_the_first(how, gap):
    values = np.float32(np.r_[np.linspace(0, 0.3, 497), 0.6, 1 - gap, 1])
    # The warm start is nearly the second eigenvector, as just after the two have crossed.
    start = np.float32(np.r_[np.full(498, 1e-3), 1, 0]) if how == "warm" else None
    eigenvalues = {"lowest": np.r_[2, -values], "two": np.r_[2, values]}.get(how, values)

    def measure(key):
        options = {"lowest": how == "lowest", "top_k": 1 + (how == "two"), "start": start}
        found = of_diagonal(eigenvalues, key=key, **options)
        return -found.lowest if how == "lowest" else found.top_values[-1], found.converged

    found, converged = jax.lax.map(measure, jax.random.split(KEY, 300))
    assert converged.all()
    np.testing.assert_allclose(found, 1, rtol=1e-3)


def test_a_start_inside_an_invariant_subspace_leaves_it():
    start = (np.arange(N) < N - 1).astype(np.float32)
    assert of_diagonal(np.r_[np.linspace(0, 1, N - 1), 2], start=start).value == pytest.approx(
        2, rel=1e-3
    )


@pytest.mark.parametrize("fill", [0, np.nan, np.inf])
def test_an_empty_start_is_a_cold_start(fill):
    values = np.linspace(0, 1, N)
    result = of_diagonal(values, start=np.full(N, fill, np.float32))
    np.testing.assert_array_equal(result.vector, of_diagonal(values).vector)


def test_a_warm_start_saves_iterations():
    w, before = np.ones(N, np.float32), rotated(np.linspace(0, 1, N), seed=0)
    after = before + rotated(np.linspace(-0.03, 0.03, N), seed=1)
    start = sharpness(quadratic, w, batch=before).vector
    warm, cold = (sharpness(quadratic, w, batch=after, start=s) for s in (start, None))
    assert warm.value == pytest.approx(np.linalg.eigvalsh(after)[-1], rel=1e-3)
    assert warm.iterations < cold.iterations


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_ten_examples_in_chunks_of_four(transform):
    def measure(params, batch, **options):
        density = spectral_density(
            net_loss, params, KEY, batch=batch, samples=2, steps=4, **options
        )
        return (
            sharpness(net_loss, params, batch=batch, start=params, **options).value,
            hessian_trace(net_loss, params, KEY, batch=batch, samples=4, **options),
            density.nodes,
        )

    chunked = transform(functools.partial(measure, chunk_size=4))(*net())
    np.testing.assert_allclose(ravel_pytree(chunked)[0], ravel_pytree(measure(*net()))[0], 1e-3)


def test_an_nnx_model_with_convolutions_and_unused_and_twice_called_layers():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.unused = nnx.Linear(2, 2, rngs=rngs)
            self.twice = nnx.Conv(2, 2, (2,), use_bias=False, rngs=rngs)
            self.frozen = nnx.Linear(2, 2, use_bias=False, rngs=rngs)

        def __call__(self, x):
            x = x + jnp.tanh(self.twice(x + jnp.tanh(self.twice(x))))
            return x @ jax.lax.stop_gradient(self.frozen.kernel[...])

    graph, params = nnx.split(Model(nnx.Rngs(0)))

    def loss(params, batch):
        return jnp.square(nnx.merge(graph, params)(batch["x"])).mean()

    batch = {"x": np.random.default_rng(0).normal(size=(4, 5, 2)).astype(np.float32)}

    def trained_loss(kernel, batch):
        return loss({**params, "twice": {"kernel": kernel}}, batch)

    result = sharpness(loss, params, batch=batch, by_layer=True)
    hessian = dense_hessian(trained_loss, params["twice"]["kernel"], batch)
    assert result.value == pytest.approx(np.linalg.eigvalsh(hessian)[-1], rel=1e-3)
    np.testing.assert_allclose(result.layer_shares, [1, 0, 0], atol=1e-4)


def test_new_batches_neither_compile_nor_leak(caplog):
    params, batch = net()
    start = sharpness(net_loss, params, batch=batch, start=params).vector
    live = len(jax.live_arrays())
    with jax.log_compiles():
        for seed in range(200):
            start = sharpness(net_loss, params, batch=net(seed)[1], start=start).vector
    assert not [record for record in caplog.records if "Compiling" in record.message]
    assert len(jax.live_arrays()) <= live


def test_a_closure_sees_its_data_change():
    data = {"eigenvalues": np.float32([1, 2])}

    def loss(w):
        return diagonal(w, data["eigenvalues"])

    assert sharpness(loss, np.ones(2, np.float32)).value == pytest.approx(2, rel=1e-5)
    data["eigenvalues"] = np.float32([1, 3])
    assert sharpness(loss, np.ones(2, np.float32)).value == pytest.approx(3, rel=1e-5)


def test_the_trace_and_its_error_match_the_dense_hessian():
    params, batch = net()
    hessian = dense_hessian(net_loss, params, batch)
    error = np.sqrt(2 * (np.square(hessian).sum() - np.square(hessian.diagonal()).sum()) / 1000)
    trace = hessian_trace(net_loss, params, KEY, batch=batch, samples=1000)
    assert trace.value == pytest.approx(np.trace(hessian), abs=3 * error)
    assert trace.standard_error == pytest.approx(error, rel=0.15)


def test_the_density_matches_the_dense_hessian():
    params, batch = net()
    values = np.linalg.eigvalsh(dense_hessian(net_loss, params, batch))
    result = spectral_density(net_loss, params, KEY, batch=batch, samples=200)
    grid, deviation = np.asarray(result.eigenvalue), 0.01 * np.ptp(values)
    bumps = np.exp(-np.square((grid[:, None] - values) / deviation) / 2)
    expected = bumps.mean(axis=1) / (deviation * np.sqrt(2 * np.pi))
    assert np.trapezoid(result.density, grid) == pytest.approx(1, abs=1e-3)
    assert np.trapezoid(np.abs(result.density - expected), grid) < 0.06


@pytest.mark.parametrize("value", [0, 3])
def test_the_density_of_one_repeated_eigenvalue(value):
    w = np.ones(30, np.float32)
    result = spectral_density(diagonal, w, KEY, batch=value * w, samples=200)
    assert np.trapezoid(result.density, result.eigenvalue) == pytest.approx(1, abs=1e-3)
    assert result.eigenvalue[result.density.argmax()] == pytest.approx(value, abs=1e-3)


def test_no_eigenvalue_falls_between_the_points_of_a_density():
    values = np.float32([0.3, 1, 1.02])
    result = spectral_density(diagonal, values, KEY, batch=values, samples=1, width=1e-4)
    assert np.trapezoid(result.density, result.eigenvalue) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 31}, "30 parameters"),
        ({"start": np.ones(30)}, "shaped like the parameters"),
        ({"chunk_size": 0}, "at least 1"),
        ({"chunk_size": 4, "batch": None}, "needs a batch"),
        ({"chunk_size": 4, "batch": {"x": np.ones((9, 3)), "y": np.ones((8, 2))}}, r"\[8, 9\]"),
    ],
)
def test_bad_options_are_explained(options, message):
    params, batch = net()
    with pytest.raises(InputError, match=message):
        sharpness(net_loss, params, **{"batch": batch, **options})

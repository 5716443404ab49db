import jax
import jax.numpy as jnp
import numpy as np
import pytest

from research.models.noise import add_noise, dropout
from research.models.norms import EPSILON, NORMS, normalize

NORMALIZING = [name for name, norm in NORMS.items() if norm.moments is not None]
SCALE, OFFSET = np.array([1.5, -0.5, 2.0]), np.array([0.0, 1.0, -1.0])
SPREADS = {
    "batch": lambda y, axes: y.std(axes, keepdims=True),
    "layer": lambda y, axes: y.std(axes, keepdims=True),
    "l1": lambda y, axes: abs(y).mean(axes, keepdims=True),
    "l2": lambda y, axes: (y**2).mean(axes, keepdims=True) ** 0.5,
    "linf": lambda y, axes: abs(y).max(axes, keepdims=True),
}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def draw(*shape):
    return np.random.default_rng(0).normal(1, 2, shape)


def derivatives(function, y):
    """A function's value, and a gradient and Hessian-vector product through it."""
    gradient = jax.grad(lambda y: jnp.sin(function(y)).sum())
    return jax.jit(lambda y: (function(y), *jax.jvp(gradient, (y,), (jnp.cos(y),))))(y)


def assert_close(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, e, atol=1e-10)


@pytest.mark.parametrize("shape", [(6, 3), (4, 5, 2, 3)])
@pytest.mark.parametrize("name", SPREADS)
def test_norms_and_two_derivatives_match_the_definition(name, shape):
    axes = (*range(len(shape) - 2), -1 if name == "layer" else -2)

    def definition(y):
        spread = (SPREADS[name](y, axes) ** 2 + EPSILON) ** 0.5
        return SCALE * (y - y.mean(axes, keepdims=True)) / spread + OFFSET

    actual = derivatives(lambda y: normalize(NORMS[name], y, SCALE, OFFSET)[0], draw(*shape))
    assert_close(actual, derivatives(definition, draw(*shape)))


@pytest.mark.parametrize("name", NORMALIZING)
def test_zeros_give_finite_values_and_derivatives(name):
    results = derivatives(lambda y: normalize(NORMS[name], y, SCALE, OFFSET)[0], np.zeros((6, 3)))
    assert all(np.isfinite(result).all() for result in results)


def test_running_moments_replace_those_of_the_batch():
    y = jnp.asarray(draw(2, 2, 5, 3))
    whole, moments = normalize(NORMS["batch"], y, SCALE, OFFSET)
    assert [moment.shape for moment in moments] == [(3,), (3,)]
    part, used = normalize(NORMS["batch"], y[:, :, :1], SCALE, OFFSET, moments)
    assert_close([part, *used], [whole[:, :, :1], *moments])


def test_variance_is_accurate_far_from_zero():
    y = (100 + 0.005 * draw(1000, 3)).astype(np.float32)
    ones = jnp.ones(3, jnp.float32)
    output, (_, spread) = normalize(NORMS["batch"], jnp.asarray(y), ones, ones)
    assert output.dtype == jnp.float32
    np.testing.assert_allclose(spread, np.sqrt(y.astype(float).var(0) + EPSILON), rtol=1e-3)


def test_a_norm_without_moments_is_refused():
    with pytest.raises(ValueError, match="no moments"):
        normalize(NORMS["none"], draw(6, 3), SCALE, OFFSET)


def scales_and_shifts(key, shape):
    shift, both = (np.asarray(jax.jit(add_noise)(np.full(shape, a), key)) for a in (0.0, 1.0))
    return both - shift, shift


def assert_distributed(samples, cdf):
    """The Kolmogorov-Smirnov test, at a level below 0.001."""
    quantiles = np.asarray(cdf(np.sort(samples.ravel())))
    assert np.abs(quantiles - np.linspace(0, 1, samples.size)).max() < 2 / np.sqrt(samples.size)


def test_each_unit_draws_its_own_mean_scale_and_shift():
    scale, shift = scales_and_shifts(jax.random.key(0), (2000, 500))
    assert_distributed(scale.mean(0), lambda sigma: (sigma - 1) / 0.25)
    assert_distributed(shift.mean(0), lambda mu: mu + 0.5)
    assert abs(np.corrcoef(scale.mean(0), shift.mean(0))[0, 1]) < 0.15
    expectation = float(add_noise(jnp.ones(()), None))
    assert expectation == 1.125
    assert (scale + shift).mean() == pytest.approx(expectation, abs=0.05)


def test_elements_have_normal_scales_and_uniform_shifts():
    scale, shift = scales_and_shifts(jax.random.key(0), (16, 16, 64, 4))
    assert_distributed((scale - scale.mean((0, 1, 2))) / 0.1, jax.scipy.stats.norm.cdf)
    assert_distributed(shift - shift.mean((0, 1, 2)), lambda m: (m + 0.1) / 0.2)


def test_noise_is_independent_across_elements_keys_and_layers():
    steps = [jax.random.key(0), jax.random.key(1)]
    keys = steps + [jax.random.fold_in(steps[0], layer) for layer in range(2)]
    fields = [field for key in keys for field in scales_and_shifts(key, (16, 16, 64, 4))]
    fields = np.stack([field - field.mean((0, 1, 2)) for field in fields]).reshape(8, -1)
    spectra = np.fft.rfft(fields / np.linalg.norm(fields, axis=1, keepdims=True))
    # The correlation of every pair of fields at every lag, less each field's own at lag 0.
    correlations = np.fft.irfft(spectra[:, None] * spectra.conj())
    correlations[..., 0] -= np.eye(len(fields))
    assert np.abs(correlations).max() < 6 / np.sqrt(fields.shape[1])


def test_the_backward_pass_sees_the_same_noise():
    key, shape = jax.random.key(0), (6, 3)
    gradient = jax.jit(jax.grad(lambda a: add_noise(a, key).sum()))(jnp.ones(shape))
    np.testing.assert_allclose(gradient, scales_and_shifts(key, shape)[0], rtol=1e-6)


def test_dropout_keeps_the_mean():
    x = jnp.ones((2000, 500), jnp.float32)
    first, second = (np.asarray(dropout(x, 0.2, jax.random.key(seed))) for seed in range(2))
    assert first.dtype == np.float32
    assert np.unique(first).tolist() == [0, 1.25]
    assert first.mean() == pytest.approx(1, abs=0.002)
    assert np.mean(first + second == 0) == pytest.approx(0.2**2, abs=0.001)
    assert dropout(x, 0.2, None) is x
    assert dropout(x, 0, jax.random.key(0)) is x

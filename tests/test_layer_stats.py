import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import research
from research.probes.layer_activations import HISTOGRAM_BINS
from research.probes.units import count_distinct_units


@given(seed=st.integers(0, 10**6))
def test_distinct_units_match_numpy(seed):
    kernel = np.random.default_rng(seed).choice([-1.0, -0.0, 0.0, 1.0], (3, 20))
    expected = len({tuple(column) for column in kernel.T})
    assert jax.jit(count_distinct_units)(kernel) == count_distinct_units(kernel) == expected


def test_units_one_bit_apart_are_distinct():
    kernel = np.ones((700, 4), np.float32)
    kernel[345, 2] = np.nextafter(np.float32(1), 2)
    assert count_distinct_units(kernel) == 2


def test_norms_cover_all_of_a_layers_parameters():
    old = {"a": {"kernel": jnp.full((2, 2), 1.5), "bias": jnp.array([4.0, 0.0])}}
    new = jax.tree.map(lambda x: 3 * x, old)
    found = research.layer_stats(lambda p: sum((x**2).sum() for x in p["a"].values()), old, new)
    np.testing.assert_allclose(np.ravel(found), [10, 5, 10, 1, 2], rtol=1e-6)


@pytest.mark.parametrize(
    ("activation", "dead", "saturated"), [(jax.nn.relu, 0.25, 0), (jnp.tanh, 0, 0.5)]
)
def test_activation_statistics(activation, dead, saturated):
    x = np.random.default_rng(0).normal(size=(200, 4)) * 0.5 + [-10, -0.8, 0, 10]
    found = research.activation_stats(jnp.asarray(x), activation)
    assert (found.dead, found.saturated) == (dead, saturated)
    np.testing.assert_allclose([found.mean, found.std], [x.mean(), x.std()], rtol=1e-4)
    np.testing.assert_array_equal(found.histogram, np.histogram(x, HISTOGRAM_BINS)[0])

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from research.config import ModelConfig
from research.models.activations import ACTIVATIONS
from research.models.build import build_network
from research.models.initializers import INITIALIZERS
from research.models.norms import NORMS

IMAGES = jax.random.normal(jax.random.key(1), (6, 5, 6, 2))


def build(shape=IMAGES.shape[1:], outputs=3, **fields):
    model = ModelConfig(**{"hidden": (4,), **fields})
    return build_network(model, shape, outputs, nnx.Rngs(0), lambda: (IMAGES, None))


def in_training(network, x):
    network.train(noise_key=jax.random.key(0))
    outputs = network(x)
    network.eval(noise_key=None)
    return outputs


@pytest.mark.parametrize(
    ("name", "at_minus_one"),
    [
        ("sigmoid", 1 / (1 + np.e)),
        ("tanh", np.tanh(-1)),
        ("relu", 0),
        ("leaky_relu", -0.1),
        ("very_leaky_relu", -1 / 3),
        ("elu", 1 / np.e - 1),
        ("gelu", -0.15865525),
        ("linear", -1),
    ],
)
def test_activation_values(name, at_minus_one):
    assert ACTIVATIONS[name](jnp.array([-1.0]), 1)[0] == pytest.approx(at_minus_one, abs=1e-6)


def test_maxout_takes_each_units_larger_piece():
    assert ACTIVATIONS["maxout"](jnp.array([[1.0, 5.0, 3.0, 2.0]]), 2).tolist() == [[3, 5]]


@pytest.mark.parametrize(
    ("name", "mean_square"),
    [
        ("zeros", 0),
        ("constant", 1),
        ("uniform", 1 / 3),
        ("normal", 1),
        ("glorot", 2 / 400),
        ("he", 2 / 300),
        ("lecun", 1 / 300),
        ("fan_in_uniform", 1 / 300),
        ("orthogonal", 1 / 300),
        ("scaled_orthogonal", 2 / 300),
    ],
)
def test_initializer_scales(name, mean_square):
    kernel = INITIALIZERS[name].draw(jax.random.key(0), (300, 100))
    assert np.square(kernel).mean() == pytest.approx(mean_square, rel=0.03)


@pytest.mark.parametrize("activation", ["relu", "maxout", "sigmoid"])
def test_lsuv_gives_every_layer_unit_variance(activation):
    network = build(conv=((4, 4),), init="lsuv", activation=activation, dropout=0.2)
    x, variances = network.arrange(IMAGES), []
    for layer in network.layers:
        variances.append(layer.affine(x).var())
        x = layer(x, None)
    np.testing.assert_allclose(variances, np.ones(4), atol=0.02)


def test_arms_share_their_draws_and_one_layer_can_differ():
    plain = build()
    other = build(activation="maxout", norm="batch", layer_init={"layer_2": "zeros"})
    np.testing.assert_array_equal(other.layer_1.kernel[:, :4], plain.layer_1.kernel[...])
    assert not other.layer_2.kernel[...].any() and plain.layer_2.kernel[...].all()


def test_an_mlp_matches_numpy():
    network = build(activation="tanh", norm="batch")
    first, second = (np.asarray(layer.kernel[...], float) for layer in network.layers)
    y = np.reshape(IMAGES, (6, -1)) @ first
    spread = np.sqrt(y.var(0) + 1e-5)
    expected = np.tanh((y - y.mean(0)) / spread) @ second
    np.testing.assert_allclose(in_training(network, IMAGES), expected, atol=1e-5)
    expected = np.tanh((y - 0.1 * y.mean(0)) / (0.9 + 0.1 * spread)) @ second
    np.testing.assert_allclose(network(IMAGES), expected, atol=1e-5)


@pytest.mark.parametrize(
    "fields",
    [{"norm": norm} for norm in NORMS] + [{"activation": name} for name in ACTIVATIONS],
    ids=lambda fields: "-".join(*fields.items()),
)
def test_every_part_works_in_convolutions_and_dense_layers(fields):
    @nnx.jit
    def both_modes(network):
        return in_training(network, IMAGES), network(IMAGES), network(IMAGES[:1])

    training, evaluation, alone = both_modes(build(conv=(4,), **fields))
    assert training.shape == (6, 3) and np.isfinite(training).all()
    np.testing.assert_allclose(alone, evaluation[:1], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("vgg11", 9_225_610), ("vgg13", 9_410_122), ("vgg16", 14_719_818), ("vgg19", 20_029_514)],
)
def test_vgg_sizes(name, parameters):
    network = nnx.eval_shape(lambda: build((32, 32, 3), 10, conv=name, hidden=()))
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(network, nnx.Param))) == parameters

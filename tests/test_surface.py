import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from research.errors import InputError
from research.probes.surface import (
    filter_normalized_direction,
    interpolate_loss,
    loss_line,
    loss_surface,
)
from research.probes.trajectory_plane import trajectory_plane

KEY = jax.random.key(0)


def draw(seed, **shapes):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=s).astype(np.float32) / 4 for name, s in shapes.items()}


def net(seed=0):
    """The first product is long enough to be shared between points."""
    return draw(seed, a=(40, 40), b=(40,), unused=(2, 2)), draw(seed + 1, x=(10, 40))


def mlp(p, batch):
    return jnp.square(jnp.tanh(batch["x"] @ p["a"] + p["b"]) @ p["a"].T - batch["x"]).mean()


def deep_linear(p, batch):
    return jnp.square((2 * batch["x"] + 1) @ p["a"].T @ p["a"] + (p["a"] @ p["a"])[0]).mean()


def convolution(p, batch):
    maps = jax.lax.conv(batch["x"][:, None], p["a"][:, None], (1,), "SAME")
    return jnp.tanh(maps).mean() + jnp.square(maps).mean()


def noisy(p, batch):
    return mlp(p, {"x": batch["x"] * jax.random.bernoulli(KEY, 0.5, (40,))})


def moved(params, *steps):
    for distance, direction in steps:
        params = {name: params[name] + distance * np.asarray(direction[name]) for name in params}
    return params


class Walk:
    """A lazy random walk that notes which states are read."""

    def __init__(self, length):
        steps = np.random.default_rng(0).normal(size=(length, 200)).astype(np.float32)
        self.rows, self.reads = 100 + steps.cumsum(axis=0), []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads.append((index, len(jax.live_arrays())))
        return {"w": self.rows[index]}


def bowl(params, centre):
    return jnp.square(params["w"] - centre).mean()


def test_the_default_centre_is_the_checkpoint():
    params, batch = net()
    surface = loss_surface(lambda params: mlp(params, batch), params, KEY)
    assert surface.loss.shape == (51, 51) and surface.masked == 0
    assert surface.x[25] == surface.y[25] == 0 and (surface.x[0], surface.x[-1]) == (-1, 1)
    assert surface.loss[25, 25] == pytest.approx(float(mlp(params, batch)), rel=1e-6)


@pytest.mark.parametrize("loss", [mlp, jax.jit(mlp), deep_linear, convolution, noisy])
def test_every_cell_is_the_loss_at_its_point(loss):
    params, batch = net()
    first, second = (filter_normalized_direction(params, key) for key in jax.random.split(KEY))
    surface = loss_surface(loss, params, KEY, batch=batch, points=3, span=0.5)
    axis, direct = [-0.5, 0, 0.5], jax.jit(loss)
    expected = [[direct(moved(params, (x, first), (y, second)), batch) for x in axis] for y in axis]
    np.testing.assert_allclose(surface.loss, expected, rtol=1e-5)
    line = loss_line(loss, params, KEY, batch=batch, points=3, span=0.5)
    np.testing.assert_allclose(line.loss, expected[1], rtol=1e-5)


def test_overflowing_cells_are_masked_and_counted():
    params = np.ones((1, 1), np.float32)  # Each direction is 1 or -1.
    surface = loss_surface(lambda w: jnp.exp(50 * w).sum(), params, KEY, points=3)
    assert surface.masked == np.isnan(surface.loss).sum() == 3  # Where w is 2, 2 and 3.
    assert not np.isinf(surface.loss).any()


@pytest.mark.parametrize("scale", [1, 1e-25])
def test_directions_match_filter_by_filter(scale):
    params = draw(0, kernel=(3, 3, 2, 4), bias=(4,))
    params["kernel"] *= np.float32([scale, 0, scale, scale])
    direction = filter_normalized_direction(params, KEY)

    def filter_norms(kernel):
        return np.linalg.norm(np.asarray(kernel, np.float64).reshape(-1, 4), axis=0)

    np.testing.assert_allclose(*map(filter_norms, (direction["kernel"], params["kernel"])), 1e-5)
    assert not direction["bias"].any()


def test_biases_and_scales_with_several_axes_stay_put():
    direction = filter_normalized_direction(
        draw(0, kernel=(4, 2, 2), bias=(2, 2), scale=(2, 2)), KEY
    )
    assert [name for name, leaf in direction.items() if leaf.any()] == ["kernel"]


def test_a_surface_that_cannot_move_says_so():
    with pytest.warns(UserWarning, match="same at every point"):
        loss_surface(bowl, draw(0, w=(3,)), KEY, batch=0.0, points=2)


@pytest.mark.parametrize("loss", [mlp, convolution])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_ten_examples_in_chunks_of_four(transform, loss):
    def surface(params, batch, chunk_size=4):
        return loss_surface(loss, params, KEY, batch=batch, points=3, chunk_size=chunk_size).loss

    np.testing.assert_allclose(transform(surface)(*net()), surface(*net(), None), rtol=1e-5)


def test_new_batches_neither_compile_nor_leak(caplog):
    params, batch = net()
    loss_surface(mlp, params, KEY, batch=batch, points=3)
    live = len(jax.live_arrays())
    with jax.log_compiles():
        for seed in range(200):
            loss_surface(mlp, params, KEY, batch=net(seed)[1], points=3)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    assert len(jax.live_arrays()) <= live


def test_interpolation_passes_through_both_checkpoints():
    (params, batch), (other, _) = net(0), net(5)
    line = interpolate_loss(mlp, params, other, batch=batch, points=5, margin=0.5)
    np.testing.assert_array_equal(line.x, [-0.5, 0, 0.5, 1, 1.5])
    expected = [mlp(moved(params, (-x, params), (x, other)), batch) for x in line.x.tolist()]
    np.testing.assert_allclose(line.loss, expected, rtol=1e-5)


def test_interpolation_ends_at_each_models_own_loss_in_evaluation_mode():
    def loss(model, x):
        return jnp.sin(model(x)).mean()

    x, models = draw(0, x=(10, 40))["x"], []
    for seed, variance in enumerate([4.0, 0.01]):
        rngs = nnx.Rngs(seed)
        norm = nnx.BatchNorm(3, use_running_average=True, rngs=rngs)
        norm.mean[...], norm.var[...] = jnp.full(3, 0.1 * seed), jnp.full(3, variance)
        models.append(nnx.Sequential(nnx.Linear(40, 3, rngs=rngs), norm))
    line = interpolate_loss(loss, *models, batch=x, points=5, margin=0.5)
    np.testing.assert_allclose(line.loss[1::2], [loss(model, x) for model in models], rtol=1e-4)
    assert line.masked == 0


def test_a_trajectory_matches_a_dense_pca():
    walk = Walk(300)
    plane = trajectory_plane(bowl, walk, batch=100.0, points=3, loss_every=100)
    rows = walk.rows.astype(np.float64)
    _, singular, components = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    components = components[:2] * -np.sign(components[:2] @ (rows[0] - rows[-1]))[:, None]
    np.testing.assert_allclose(plane.explained, singular[:2] ** 2 / (singular**2).sum(), 1e-4)
    np.testing.assert_allclose(plane.path, (rows - rows[-1]) @ components.T, atol=0.1)
    np.testing.assert_array_equal(plane.path_index, [0, 100, 200, 299])
    losses = np.square(rows - 100).mean(axis=1)
    np.testing.assert_allclose(plane.path_loss, losses[plane.path_index], rtol=1e-5)
    x, y = plane.surface.x, plane.surface.y
    corner = rows[-1] + np.array([x[-1], y[0]]) @ components
    assert plane.surface.loss[0, -1] == pytest.approx(np.square(corner - 100).mean(), rel=1e-3)
    assert x[0] < plane.path[:, 0].min() and plane.path[:, 1].max() < y[-1]

    order, live = zip(*walk.reads, strict=True)
    assert order == (299, *range(300), *range(300))
    assert max(live) - min(live) < 100


@pytest.mark.parametrize(("speed", "explained"), [(0, [0, 0]), (1, [1, 0])])
def test_a_still_or_straight_trajectory_still_has_a_plane(speed, explained):
    states = [{"w": np.full(200, speed * step, np.float32)} for step in range(12)]
    plane = trajectory_plane(bowl, states, batch=0.0, points=3)
    np.testing.assert_allclose(plane.explained, explained, atol=1e-5)
    assert plane.surface.masked == 0 and (np.diff(plane.surface.y) > 0).all()


def test_a_trajectory_under_jit():
    def path(states):
        return trajectory_plane(bowl, states, batch=0.0, points=3).path

    states = [{"w": row} for row in Walk(12).rows]
    np.testing.assert_allclose(jax.jit(path)(states), path(states), atol=1e-3)


def test_bad_input_is_explained():
    states = [{"w": row} for row in Walk(12).rows]
    with pytest.raises(InputError, match="2 or more states"):
        trajectory_plane(bowl, states[:1], batch=0.0)
    with pytest.raises(InputError, match="2 or more parameters"):
        trajectory_plane(jnp.sum, [np.zeros(1), np.ones(1)])
    with pytest.raises(InputError, match="points"):
        loss_surface(bowl, states[0], KEY, batch=0.0, points=1)
    states[5]["w"][0] = np.inf
    with pytest.raises(InputError, match="diverged"):
        trajectory_plane(bowl, states, batch=0.0)

"""`chunk_size=` gives the whole batch's result, or says why it cannot."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import research
from research.errors import InputError
from research.probes.chunks import BatchSize

KEY = jax.random.key(0)
W, X = (np.random.default_rng(0).normal(size=s).astype(np.float32) for s in [(3, 3), (24, 3)])


def errors(w, x):
    return jnp.square(jnp.tanh(x @ w) - 1).sum(1)


def batch_norm(w, x):
    y = x @ w
    return jnp.sin((y - y.mean(0)) / jnp.sqrt(y.var(0) + 1e-5) + 1).mean()


def padded(w, x):
    is_real = x[:, 0] < X[:, 0].max()  # Only one example is padding.
    return (errors(w, x) * is_real).sum() / is_real.sum()


NOT_MEANS = {
    "batch_norm": batch_norm,
    "contrastive": lambda w, x: -jax.nn.log_softmax(x @ w @ x.T).diagonal().mean(),
    "sum": lambda w, x: errors(w, x).sum(),
    "root": lambda w, x: jnp.sqrt(errors(w, x).mean()),
    "largest": lambda w, x: errors(w, x).max(),
    "padded": padded,
}


def line(loss, params=W, chunk_size=8):
    return research.loss_line(loss, params, KEY, batch=X, chunk_size=chunk_size, points=3).loss


@pytest.mark.parametrize("name", NOT_MEANS)
def test_a_loss_that_is_not_a_mean_is_refused(name):
    with pytest.raises(InputError, match="not a mean over separate examples"):
        line(NOT_MEANS[name])
    assert np.isfinite(line(NOT_MEANS[name], chunk_size=24)).all()  # Nothing is cut.


def test_it_is_refused_under_jit_too():
    with pytest.raises(Exception, match="BatchNorm in training mode"):
        np.asarray(jax.jit(lambda w: line(batch_norm, w))(W))


@pytest.mark.parametrize("size", [1, 23])
def test_batch_norm_is_found_behind_dropout_and_a_layer_of_zeros(size):
    rngs = nnx.Rngs(0)
    norm, last = nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
    last.kernel[...] *= 0
    model = nnx.Sequential(norm, nnx.Dropout(0.5, rngs=rngs), nnx.relu, last)

    def measure():
        loss = lambda model, x: jnp.square(model(x) - x[:, :1]).mean()  # noqa: E731
        return research.sharpness(loss, model, batch=X, chunk_size=size)

    with pytest.raises(InputError, match="BatchNorm in training mode"):
        measure()
    norm.use_running_average = True
    with pytest.raises(InputError, match="dropout"):  # Every chunk would get the same mask.
        measure()
    model.eval()
    assert measure().converged


@pytest.mark.parametrize("size", [1, 2, 7])
def test_a_mean_near_zero_with_a_penalty_is_accepted(size):
    def loss(w, x):
        return jnp.sin(x @ w).mean() + 1e-3 * jnp.square(w).sum()

    np.testing.assert_allclose(line(loss, W, size), line(loss, W, None), atol=1e-6)


def test_a_mean_over_training_batches_can_be_asked_for():
    expected = np.mean([batch_norm(W, x) for x in X.reshape(3, 8, 3)])
    assert line(batch_norm, W, BatchSize(8))[1] == pytest.approx(expected, rel=1e-5)


def test_chunks_of_a_sharded_batch_leave_the_examples_where_they_are(tmp_path):
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={tmp_path} --xla_dump_hlo_as_text"
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": flags}
    subprocess.run([sys.executable, __file__], env=os.environ | environment, check=True)
    programs = [path.read_text() for path in tmp_path.glob("*after_optimizations.txt")]
    assert any("all-reduce(" in program for program in programs)
    assert not any("all-gather(" in program for program in programs)


if __name__ == "__main__":

    def measure(w, x, size=None):
        loss = lambda w, x: errors(w, x).mean()  # noqa: E731
        return research.sharpness(loss, w, batch=x, chunk_size=size).value

    for kind in jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto:
        mesh = jax.make_mesh((2,), ("data",), (kind,))
        x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
        found = measure(W, x, 10), jax.jit(measure, static_argnums=2)(W, x, 3)
        np.testing.assert_allclose(found, measure(W, X), rtol=1e-4)

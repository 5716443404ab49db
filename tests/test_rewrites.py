"""Each speed rewrite changes the program, can be switched off, and agrees with the plain path."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import research
from research.cpu import accelerate, active_rewrites, value_and_grad, without_rewrites
from research.cpu.staged_drift import MAX_LAYERS_UNROLLED
from research.cpu.switches import REWRITES
from research.models.convolution import plain_convolution
from research.tracing.graph import multiplications

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The rewrites suit a CPU.")


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) / 2 for shape in shapes]


def dense(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w) + jax.nn.relu(x @ w)
    return jnp.sin(x).mean()


def maps(kernel, x):
    window = (2, 2, 1, 1)
    y = lax.reduce_window(plain_convolution(x, kernel), -jnp.inf, lax.max, window, window, "SAME")
    return jnp.sin(y).mean()


def looped(weights, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), jnp.sin(x) * x, weights)[0].var()


def drift(weights, x):
    return research.gradient_drift(dense, weights, [1.1 * w for w in weights], batch=x)


def surface(weights, x):
    return research.loss_surface(jax.jit(dense), weights, jax.random.key(0), batch=x, points=3)


def gradient(loss):
    return lambda *arrays: value_and_grad(loss)(*arrays)


CASES = [
    ("convolutions", gradient(maps), *normal((3, 3, 2, 3), (5, 6, 2, 2))),
    ("pooling", gradient(maps), *normal((3, 3, 2, 3), (5, 6, 2, 2))),
    ("winograd", gradient(maps), *normal((3, 3, 8, 3), (4, 3, 2, 8))),
    ("tiny_products", gradient(dense), normal((2, 3), (3, 1)), *normal((4, 2))),
    ("examples_last", gradient(dense), normal((5, 6), (6, 4)), *normal((64, 5))),
    ("examples_last", gradient(looped), *normal((1, 5, 5), (64, 5))),
    ("staged_drift", drift, normal(*[(2, 2)] * (MAX_LAYERS_UNROLLED + 1)), *normal((3, 2))),
    ("linear_head", surface, normal((40, 3), (3, 2)), *normal((10, 40))),
]


def test_every_rewrite_has_a_case():
    assert (
        active_rewrites() == tuple(sorted({name for name, *_ in CASES})) == tuple(sorted(REWRITES))
    )


@pytest.mark.parametrize(("name", "function", "params", "x"), CASES, ids=[c[0] for c in CASES])
def test_a_rewrite_agrees_with_the_plain_path(name, function, params, x):
    jitted = jax.jit(function)
    with jax.enable_x64():
        fast, program = jitted(params, x), jitted.lower(params, x).as_text()
        with without_rewrites(name):
            assert name not in active_rewrites()
            assert jitted.lower(params, x).as_text() != program
        with without_rewrites():
            plain = jitted(params, x)
    for ours, expected in zip(*map(jax.tree.leaves, (fast, plain)), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-9, atol=1e-12)


def test_without_rewrites_the_program_is_the_users_own():
    arrays = normal((3, 3, 8, 3), (4, 3, 2, 8))
    with without_rewrites():
        assert str(jax.make_jaxpr(accelerate(maps))(*arrays)) == str(jax.make_jaxpr(maps)(*arrays))


def test_the_environment_switches_rewrites_off():
    code = "from research.cpu import active_rewrites; print(*active_rewrites())"
    environment = os.environ | {"RESEARCH_WITHOUT_REWRITES": "winograd,pooling"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert set(printed.split()) == set(REWRITES) - {"winograd", "pooling"}


def test_a_mistyped_rewrite_is_named():
    with pytest.raises(research.InputError, match="Did you mean 'winograd'"):
        without_rewrites("winogard")


def test_an_eager_call_does_not_compile_a_jitted_function_again(caplog):
    fast, arrays = research.fast_convolutions(jax.jit(maps)), normal((3, 3, 2, 3), (5, 6, 2, 2))
    fast(*arrays)
    with jax.log_compiles():
        fast(*arrays)
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_multiplications_are_counted_through_calls_and_scans():
    assert multiplications(jax.jit(looped), *normal((7, 5, 5), (64, 5))) == 7 * 64 * 5 * 5
    arrays = normal((3, 3, 2, 4), (5, 6, 7, 2))
    assert multiplications(jax.checkpoint(maps), *arrays) == 5 * 6 * 7 * 3 * 3 * 2 * 4

"""Traced programs: when two are equal, and that only equal ones share their compiled form."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import research
from research.tracing.program import LOCAL, digest, portable, trace

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def straight_through(slope):
    round_off = jax.custom_vjp(lambda x: jnp.round(x))
    round_off.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (slope * g,))
    return round_off


def surrogate(slope):
    spike = jax.custom_jvp(lambda x: 1.0 * (x > 0))
    spike.defjvps(lambda t, _, x: slope * t)
    return jax.jit(spike)


def nested_table(last):
    table = np.r_[np.zeros(5000), last]  # Printing it would leave out the middle.
    return jax.jit(lambda x: x * jnp.asarray(np.roll(table, 2500)).sum())


FAMILIES = {
    "number": lambda n: lambda x: x * (1 + n * 1e-6),
    "option": lambda n: lambda x: jnp.cumsum(x, n - 1),
    "order": lambda n: lambda x: x - x**2 if n == 1 else x**2 - x,
    "branch": lambda n: lambda x: jax.lax.cond(x[0, 0] > 0, lambda: x, lambda: n * x),
    "loop": lambda n: lambda x: jax.lax.scan(lambda c, row: (n * c + row, None), x[0], x)[0],
    "remat": lambda n: jax.checkpoint(lambda x: x**n, policy=lambda *_, **__: True),
    "key": lambda n: lambda x: x * jax.random.normal(jax.random.PRNGKey(n)),
    "table": lambda n: lambda x: x * np.full(3, n),
    "nested table": nested_table,
    "custom_vjp": straight_through,
    "custom_jvp": surrogate,
    "result's name": lambda n: lambda x: {str(n): x},
}


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_a_digest_changes_exactly_with_what_is_computed(family):
    first, again, other = (digest(trace(family(n), X)) for n in (1, 1, 2))
    assert first == again != other and LOCAL not in first


def test_another_process_finds_the_same_digests():
    code = "from test_program import *; print([digest(trace(f(1), X)) for f in FAMILIES.values()])"
    printed = subprocess.check_output(
        [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path}; {code}"], text=True
    )
    assert printed.strip() == str([digest(trace(f(1), X)) for f in FAMILIES.values()])


def test_a_call_into_python_is_known_to_hold_in_one_process_only():
    def calling(callback, factor=1):
        return digest(trace(lambda x: factor * jax.pure_callback(callback, x, x), X))

    sine, cosine, doubled = calling(np.sin), calling(np.cos), calling(np.sin, 2)
    assert LOCAL in sine and sine != cosine
    assert portable(sine) == portable(cosine) != portable(doubled)


def test_closed_over_arrays_are_arguments_of_one_compiled_program():
    traces = []

    @jax.jit
    def run(program, x):
        traces.append(None)
        return program(x)

    for scale in (2, 3):
        table = np.full(3, scale, np.float32)
        np.testing.assert_array_equal(run(trace(lambda x: x * table, X), X), scale * X)  # noqa: B023
    assert len(traces) == 1


@pytest.mark.parametrize("batch", [None, X])
def test_a_probe_reads_the_present_value_of_a_global(batch):
    settings = {}

    def loss(w, *_):
        return settings["factor"] * (settings["weights"] * w ** settings["power"]).sum()

    for factor, weight, power in [(1, 1, 2), (3, 1, 2), (3, 5, 2), (3, 5, 3)]:
        settings.update(factor=factor, weights=np.array([weight, 0.5]), power=power)
        found = research.sharpness(loss, jnp.ones(2), batch=batch).value
        assert found == pytest.approx(factor * weight * power * (power - 1), rel=1e-4)


def test_a_probe_follows_an_edit_to_a_derivative_rule():
    for slope in (1, 2):
        rounded = straight_through(slope)
        found = research.step_sweep(lambda w, x: rounded(w * x).sum(), 1.0, [0.1], batch=X)  # noqa: B023
        assert found.gradient_norm == pytest.approx(slope * X.sum())


def test_a_rule_counts_beside_an_integer_result_or_a_traced_closure():
    def program(slope):
        def loss(x, bound):
            quantize = jax.custom_vjp(lambda x: (x.round(), x.argmax()))
            quantize.defvjp(lambda x: (quantize(x), bound), lambda b, g: (slope * b * g[0],))
            return quantize(x)[0].sum()

        return trace(loss, X, 1.0).code

    assert program(1.0) == program(1.0) != program(5.0)

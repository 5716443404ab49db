import subprocess
import sys

import pytest

from research.registry import code_digest

SOURCE = """
import functools, jax, numpy as np
SLOPE, TABLE, UNRELATED = 1, np.arange(3), 5

@jax.jit
def helper(x):
    return x + 10

KEY = jax.random.key(70)

class Base:
    @property
    def twice(self):
        return 20 * self.by

class Scaled(Base):
    def __init__(self, by):
        self.by = by + 80
    def __call__(self, x):
        return self.twice * x + jax.random.normal(KEY)

part = (
    lambda x, k=30: [SLOPE * helper(y) + TABLE for y in x if y not in {"a", "b", "c"}],
    functools.partial(jax.nn.leaky_relu, negative_slope=0.4),
    jax.nn.initializers.variance_scaling(50, "fan_in", "normal"),
    lambda x: Scaled(60)(x),
    jax.numpy.tanh,
    jax.nn.relu,
)
"""


def digest(source):
    names = {"__name__": "__main__"}
    exec(compile(source, "mine.py", "exec"), names)
    return code_digest(names["part"])


@pytest.mark.parametrize(
    "edit",
    [
        "= 1,|= 2,",
        "(3)|(4)",
        "10|11",
        "20|21",
        "30|31",
        "0.4|0.5",
        "50|51",
        "60|61",
        "tanh|sin",
        "70|71",
        "80|81",
    ],
)
def test_an_edit_that_the_part_can_see_changes_its_digest(edit):
    assert digest(SOURCE.replace(*edit.split("|"))) != digest(SOURCE)


def test_other_edits_and_other_processes_keep_it():
    edited = "# A comment.\n" + SOURCE.replace("), 5", "), 6")
    assert digest(edited) == digest(SOURCE)
    script = f"{SOURCE}\nfrom research.registry import code_digest\nprint(code_digest(part))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout.strip() == digest(SOURCE)

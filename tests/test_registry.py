import subprocess
import sys

import pytest

from research.registry import code_digest

SOURCE = """
import dataclasses, functools, jax, logging, numpy as np
from flax import linen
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

@linen.remat
class Block(linen.Module):
    def __call__(self, x):
        return x * 90

@dataclasses.dataclass(slots=True)
class Slotted:
    depths: range

log = logging.getLogger("mine")

def loss(runs):
    return "a figure"

part = (
    Block,
    Slotted(range(7)),
    [helper, Base, helper],
    lambda step: log.info(step.loss),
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
        "90|91",
        "(7)|(8)",
        "Base, helper]|Base, Base]",
    ],
)
def test_an_edit_that_the_part_can_see_changes_its_digest(edit):
    assert digest(SOURCE.replace(*edit.split("|"))) != digest(SOURCE)


def test_a_module_that_a_part_imports_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    digests = set()
    for slope in ("1", "22"):
        (tmp_path / "my_slopes.py").write_text(f"SLOPE = {slope}")
        digests.add(digest("def part(x):\n from my_slopes import SLOPE\n return SLOPE * x"))
        del sys.modules["my_slopes"]
    assert len(digests) == 2


def test_other_edits_and_other_processes_keep_it():
    edited = "# A comment.\n" + SOURCE.replace("), 5", "), 6").replace("a figure", "another")
    edited += "logging.getLogger('another.library')"
    assert digest(edited) == digest(SOURCE)
    script = f"{SOURCE}\nfrom research.registry import code_digest\nprint(code_digest(part))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout.strip() == digest(SOURCE)

"""A recorded loop whose arrays are spread over devices and processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import research

LOOP = """
import sys
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

workdir, kind, address, index = sys.argv[1:]
local = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
jax.distributed.initialize(address, 2, int(index), **local)
import research
from research.launching import reporting

reporting.analyze = lambda *_, **__: print("report")
mesh = jax.make_mesh((4,), ("d",), (getattr(AxisType, kind),))
rng = np.random.default_rng(0)


def spread(shape, *axes):
    values = rng.normal(size=shape).astype(np.float32) / 2
    return jax.make_array_from_callback(shape, NamedSharding(mesh, P(*axes)), values.__getitem__)


def loss(params, x):
    weights = params["a"]["w"]
    whole = jax.reshard(weights, P()) if kind == "Explicit" else weights
    return jnp.mean((jnp.tanh(x @ whole) @ params["b"]["w"] - x[:, :1]) ** 2)


descend = jax.jit(
    lambda params, x: jax.tree.map(lambda w, g: w - 0.1 * g, params, jax.grad(loss)(params, x)),
    donate_argnums=0,
)
params = {"a": {"w": spread((3, 8), None, "d")}, "b": {"w": spread((8, 1))}}
x = spread((16, 3), "d")
recorder = research.Recorder(workdir, loss, probes={"drift": 2}, checkpoint_every=2)
with jax.set_mesh(mesh), recorder:
    for step in range(4):
        recorder.step(params, x)
        total = x.sum()
        if jax.process_index() == 0:
            recorder.log({"total": total})
        params = descend(params, x)
print(recorder.run.path.name, recorder.run.status, list(recorder.run.findings))
"""


def start(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-c", LOOP, *arguments]
    return subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[1], **pipes)


def plain_loop():
    """The losses, the first layer's weights and the second's drift, in float64 with no JAX."""
    rng = np.random.default_rng(0)
    a, b, x = (rng.normal(size=shape) / 2 for shape in [(3, 8), (8, 1), (16, 3)])

    def at(a, b):
        hidden = np.tanh(x @ a)
        error = hidden @ b - x[:, :1]
        return np.mean(error**2), x.T @ (error @ b.T * (1 - hidden**2)) / 8, hidden.T @ error / 8

    for _ in range(4):
        loss, of_a, of_b = at(a, b)
        yield loss, a, np.linalg.norm(at(a - 0.1 * of_a, b)[2] - of_b), x.sum()
        a, b = a - 0.1 * of_a, b - 0.1 * of_b


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_loop_is_one_run_with_the_right_numbers(kind, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [start(tmp_path, kind, address, index) for index in "01"]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert not any(process.returncode for process in processes), outputs
    assert "Warning" not in "".join(outputs), outputs
    (run,) = research.load(tmp_path)
    assert all(f"{run.path.name} finished [0, 3]" in output for output in outputs)
    assert "".join(outputs).count("report\n") == 1
    losses, weights, drifts, totals = zip(*plain_loop(), strict=True)
    np.testing.assert_allclose(run.series("train/loss"), losses, rtol=1e-5)
    np.testing.assert_allclose(run.series("total"), totals, rtol=1e-5)
    np.testing.assert_allclose(run.weights("a/w"), weights, atol=1e-6)
    np.testing.assert_allclose(run.series("drift/l2").sel(layer="b"), drifts[::2], rtol=1e-3)

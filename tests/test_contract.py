"""What every probe, `diagnose` and the recorder must give, however a net is trained.

One net is written in NNX, in Linen and as a plain function, and each result is compared with plain
JAX in float64. The images have a blank background and the first biases are 0, so many ReLUs sit
exactly on their kink, and many pooling windows hold a tie.

To add a probe, write a function of `(net, reference)` under `@check`. It then runs in every
setting. A setting with several devices runs in processes of its own, which start this file.
"""

import contextlib
import functools
import json
import math
import os
import re
import socket
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse.linalg
from flax import linen, nnx
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding

import research
from research.diagnosis.snapshot import quick_options
from research.launching import reporting
from research.probes.surface import filter_normalized_direction
from research.tracing.capture import capture


class Setting(NamedTuple):
    framework: str
    precision: str
    devices: str
    optimizer: str
    recorded: str  # The recorder's probes. Each takes long to compile, so the settings share them.
    channels: int = 8
    scan: bool = False
    remat: bool = False


# Every choice occurs at least once.
SETTINGS = {
    "nnx-wide": Setting("nnx", "float32", "one", "mask", "drift", channels=32),
    "linen-automatic": Setting(
        "linen", "mixed", "automatic", "accumulation", "drift step_sweep", scan=True, remat=True
    ),
    "pytree-explicit": Setting(
        "pytree", "float64", "explicit", "schedule", "activations sharpness"
    ),
    "nnx-processes": Setting("nnx", "mixed", "processes", "schedule", "layer_stats", scan=True),
}
EXAMPLES, SIDE, HIDDEN, CLASSES = 8, 6, 64, 4
# The two dense layers are split over the mesh's second axis, and the batch over its first.
SPLIT = {"dense/kernel": (None, "model"), "dense/bias": ("model",), "head/kernel": ("model", None)}
ROOT = Path(__file__).parent.parent


def initial(channels, scan):
    """The parameters and the batch, in float32."""
    random = np.random.default_rng(0)

    def layer(*shape, stack=(), bias=0.1):
        kernel = random.normal(0, math.prod(shape[:-1]) ** -0.5, (*stack, *shape))
        return {"kernel": kernel, "bias": bias * random.normal(size=(*stack, shape[-1]))}

    params = {
        "stem": layer(3, 3, 1, channels, bias=0),
        "conv": layer(3, 3, *[channels] * 2, bias=0),
    }
    if scan:
        params["blocks"] = layer(channels, channels, stack=(2,))
    else:
        params |= {name: layer(channels, channels) for name in ("block_a", "block_b")}
    params |= {"dense": layer(channels, HIDDEN), "head": layer(HIDDEN, CLASSES)}
    images = np.zeros((EXAMPLES, SIDE, SIDE, 1))
    images[:, :2, :2] = 4 * random.integers(0, 2, (EXAMPLES, 2, 2, 1))
    images[0] = 1  # Inside a flat image, every pooling window is a tie.
    batch = images, np.eye(CLASSES)[np.arange(EXAMPLES) % CLASSES]
    return jax.tree.map(np.float32, (params, batch)), list(params)


def pooled(x):
    return linen.max_pool(x, (2, 2), (2, 2)).mean((1, 2))


def convolved(x, kernel):
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=numbers)


def cross_entropy(logits, targets):
    return -(jax.nn.log_softmax(logits.astype(targets.dtype)) * targets).sum(1).mean()


class NnxNet(nnx.Module):
    def __init__(self, setting, dtype):
        self.scan, width, options = setting.scan, setting.channels, {"dtype": dtype}
        options["rngs"] = nnx.Rngs(0)
        self.stem = nnx.Conv(1, width, (3, 3), **options)
        self.conv = nnx.Conv(width, width, (3, 3), **options)
        for name in ["blocks"] if setting.scan else ["block_a", "block_b"]:
            setattr(self, name, nnx.Linear(width, width, **options))
        self.dense = nnx.Linear(width, HIDDEN, **options)
        self.head = nnx.Linear(HIDDEN, CLASSES, **options)

    def __call__(self, x):
        def block(x, linear):
            return x + jnp.tanh(linear(x))

        x = pooled(nnx.relu(self.conv(nnx.relu(self.stem(x)))))
        if self.scan:
            x = nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        else:
            x = block(block(x, self.block_a), self.block_b)
        return self.head(nnx.relu(self.dense(x)))


class LinenBlock(linen.Dense):
    @linen.compact
    def __call__(self, x, _):
        return x + jnp.tanh(super().__call__(x)), None


class LinenNet(linen.Module):
    setting: Setting
    dtype: type

    @linen.compact
    def __call__(self, x):
        width, dtype = self.setting.channels, self.dtype
        for name in ("stem", "conv"):
            x = linen.relu(linen.Conv(width, (3, 3), dtype=dtype, name=name)(x))
        x, names = pooled(x), ["block_a", "block_b"]
        block = linen.remat(LinenBlock) if self.setting.remat else LinenBlock
        if self.setting.scan:
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
            block, names = linen.scan(block, **options), ["blocks"]
        for name in names:
            x, _ = block(width, dtype=dtype, name=name)(x, None)
        x = linen.relu(linen.Dense(HIDDEN, dtype=dtype, name="dense")(x))
        return linen.Dense(CLASSES, dtype=dtype, name="head")(x)


def plain_net(setting, p, x):
    def block(x, layer):
        return x + jnp.tanh(x @ layer["kernel"] + layer["bias"]), None

    for name in ("stem", "conv"):
        x = jax.nn.relu(convolved(x, p[name]["kernel"]) + p[name]["bias"])
    if setting.devices == "explicit":  # One part is left to the compiler.
        block = jax.sharding.auto_axes(block, out_sharding=(jax.P("data"), None))
    x, block = pooled(x), jax.checkpoint(block) if setting.remat else block
    if setting.scan:
        x = jax.lax.scan(block, x, p["blocks"])[0]
    else:
        x = block(block(x, p["block_a"])[0], p["block_b"])[0]
    x = jax.nn.relu(x @ p["dense"]["kernel"] + p["dense"]["bias"])
    by_example = jax.P("data") if setting.devices == "explicit" else None
    return jnp.dot(x, p["head"]["kernel"], out_sharding=by_example) + p["head"]["bias"]


class Net:
    """The net as a user holds it in one setting."""

    def __init__(self, setting, mesh, folder):
        self.setting, self.mesh, self.folder = setting, mesh, folder
        self.dtype = np.float64 if setting.precision == "float64" else np.float32
        self.tolerance = 1e-8 if setting.precision == "float64" else 1e-3
        arithmetic = jnp.bfloat16 if setting.precision == "mixed" else self.dtype
        self.module = LinenNet(setting, arithmetic)
        if setting.framework == "nnx":
            self.graph, self.state = nnx.split(nnx.eval_shape(lambda: NnxNet(setting, arithmetic)))
        (self.start, batch), _ = initial(setting.channels, setting.scan)
        self.batch = tuple(self.place(x, ("data",)) for x in batch)
        self.model = self.with_params(self.start)

    def place(self, x, spec):
        x = np.asarray(x, self.dtype)
        if self.mesh is None:
            return jnp.asarray(x)
        sharding = NamedSharding(self.mesh, jax.P(*spec))
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    def own_params(self, params):
        """In the form that the user's optimizer sees."""
        placed = {
            name: {key: self.place(x, SPLIT.get(f"{name}/{key}", ())) for key, x in layer.items()}
            for name, layer in params.items()
        }
        return nnx.State(placed) if self.setting.framework == "nnx" else placed

    def assemble(self, own):
        if self.setting.framework == "nnx":
            state = jax.tree.unflatten(jax.tree.structure(self.state), jax.tree.leaves(own))
            return nnx.merge(self.graph, state)
        return self.module.bind({"params": own}) if self.setting.framework == "linen" else own

    def with_params(self, params):
        return self.assemble(self.own_params(params))

    def loss(self, model, batch):
        is_plain = self.setting.framework == "pytree"
        logits = plain_net(self.setting, model, batch[0]) if is_plain else model(batch[0])
        return cross_entropy(logits, batch[1])

    def optimizer(self, rate):
        if self.setting.optimizer == "accumulation":
            return optax.MultiSteps(optax.sgd(rate), 6)
        if self.setting.optimizer == "schedule":
            return optax.sgd(optax.linear_schedule(0, rate, 2), momentum=0.5)
        mask = jax.tree.map(lambda x: x.ndim > 1, self.own_params(self.start))
        return optax.adamw(rate / 10, mask=mask)

    def agrees(self, found, expected, tolerance=None):
        """Array by array, to within a share of each array's largest entry."""
        pairs = zip(jax.tree.leaves(found), jax.tree.leaves_with_path(expected), strict=True)
        for array, (path, wanted) in pairs:
            error = (tolerance or self.tolerance) * np.nanmax(np.abs(wanted))
            name = jax.tree_util.keystr(path)
            np.testing.assert_allclose(on_host(array), wanted, 0, error, err_msg=name)


def on_host(x):
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(x, tiled=True))
    return np.asarray(x)


def in_float64(function):
    """Compiles a function of the reference, which takes and gives NumPy arrays."""
    compiled = jax.jit(function)

    def call(*arguments):
        with jax.enable_x64(True), jax.set_mesh(None):
            return jax.device_get(compiled(*jax.tree.map(np.float64, arguments)))

    return call


def norm(tree):
    return math.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(tree)))


def plus(params, factor, direction):
    return jax.tree.map(lambda p, d: p + factor * np.float64(d), params, direction)


def flat(tree):
    return np.concatenate([np.ravel(on_host(leaf)) for leaf in jax.tree.leaves(tree)])


class Reference:
    """The same net, written out, with none of the library's code."""

    def __init__(self, channels, scan):
        arrays, self.layers = initial(channels, scan)
        self.params, self.batch = jax.tree.map(np.float64, arrays)
        self.passes = in_float64(jax.value_and_grad(self.forward, (0, 1), has_aux=True))
        self.nudges = dict.fromkeys(self.layers, 0.0)
        (_, self.outputs), _ = self.passes(self.params, self.nudges)
        self.nudges = jax.tree.map(np.zeros_like, self.outputs)
        (self.value, _), (self.gradient, self.arriving) = self.passes(self.params, self.nudges)
        # Rounded, so that every setting holds the very same numbers.
        moved = jax.tree.map(np.float32, plus(self.params, -0.1, self.gradient))
        self.new_params = jax.tree.map(np.float64, moved)
        self.multiply = in_float64(self.hessian_product)

    def forward(self, p, nudges):
        """The loss, and the output of each layer's last call, to which its nudge is added."""
        x, outputs = self.batch[0], {}

        def keep(name, y):
            outputs[name] = y + nudges[name]
            return outputs[name]

        for name in ("stem", "conv"):
            y = keep(name, convolved(x, p[name]["kernel"]) + p[name]["bias"])
            x = jnp.where(y > 0, y, 0)
        x = pooled(x)
        if "blocks" in p:
            kernels, biases = p["blocks"]["kernel"], p["blocks"]["bias"]
            x += jnp.tanh(x @ kernels[0] + biases[0])
            x += jnp.tanh(keep("blocks", x @ kernels[1] + biases[1]))
        for name in ("block_a", "block_b") if "block_a" in p else ():
            x += jnp.tanh(keep(name, x @ p[name]["kernel"] + p[name]["bias"]))
        y = keep("dense", x @ p["dense"]["kernel"] + p["dense"]["bias"])
        logits = keep("head", jnp.where(y > 0, y, 0) @ p["head"]["kernel"] + p["head"]["bias"])
        return cross_entropy(logits, self.batch[1]), outputs

    def hessian_product(self, params, vector):
        start, unravel = ravel_pytree(params)
        gradient = jax.grad(lambda w: self.forward(unravel(w), self.nudges)[0])
        return jax.jvp(gradient, (start,), (vector,))[1]

    def loss(self, params):
        return self.passes(params, self.nudges)[0][0]

    def gradient_at(self, params):
        return self.passes(params, self.nudges)[1][0]

    def by_layer(self, function, tree):
        return np.array([function(tree[name]) for name in self.layers])

    def drift(self, new_params):
        l2, cosine = [], []
        for i, name in enumerate(self.layers):
            moved = self.params | {earlier: new_params[earlier] for earlier in self.layers[:i]}
            before, after = flat(self.gradient[name]), flat(self.gradient_at(moved)[name])
            l2.append(norm(before - after))
            cosine.append(before @ after / norm(before) / norm(after))
        return np.array(l2), np.array(cosine)

    def dead(self):
        """ReLU units that are never above 0. A tanh unit is never dead here."""
        dead = self.by_layer(
            lambda y: (y <= 0).reshape(-1, y.shape[-1]).all(0).mean(), self.outputs
        )
        has_relu = np.isin(self.layers, ["stem", "conv", "dense"])
        return np.append(np.where(has_relu, dead, 0)[:-1], np.nan)

    @functools.cached_property
    def sharpness(self):
        start = np.ones_like(flat(self.params))
        product = functools.partial(self.multiply, self.params)
        hessian = scipy.sparse.linalg.LinearOperator((len(start),) * 2, product, dtype=float)
        return scipy.sparse.linalg.eigsh(hessian, 1, which="LA", v0=start)[0][0]


reference_for = functools.cache(Reference)
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


@check
def layer_names(net, reference):
    assert research.layer_names(net.loss, net.model, batch=net.batch) == reference.layers


@check
def captured(net, reference):
    found = capture(net.loss, net.model, batch=net.batch)
    net.agrees((found.loss, found.gradients), (reference.value, reference.gradient))
    for name, (*_, call) in found.by_layer().items():
        wanted = reference.outputs[name], reference.arriving[name]
        net.agrees(call.output, wanted[0].reshape(call.output.shape))
        net.agrees(np.linalg.norm(on_host(call.gradient)), norm(wanted[1]))


@check
def layer_stats(net, reference):
    new = net.with_params(reference.new_params)
    found = research.layer_stats(net.loss, net.model, new, batch=net.batch)
    trees = reference.gradient, reference.params, plus(reference.new_params, -1, reference.params)
    units = reference.by_layer(lambda y: y.shape[-1], reference.outputs)
    net.agrees(found, [*(reference.by_layer(norm, tree) for tree in trees), units, units])


@check
def layer_activations(net, reference):
    found = research.layer_activations(net.loss, net.model, batch=net.batch)
    wanted = [reference.by_layer(f, reference.outputs) for f in (np.mean, np.std, np.min, np.max)]
    net.agrees([found.mean, found.std, found.low, found.high], wanted)
    np.testing.assert_array_equal(found.dead, reference.dead())
    sizes = reference.by_layer(np.size, reference.outputs)
    np.testing.assert_array_equal(on_host(found.histogram).sum(1), sizes)


@check
def gradient_drift(net, reference):
    new = net.with_params(reference.new_params)
    found = research.gradient_drift(net.loss, net.model, new, batch=net.batch)
    net.agrees((found.l2, found.cosine), reference.drift(reference.new_params))


@check
def step_sweep(net, reference):
    sizes = np.array([0.01, 0.1])
    found = research.step_sweep(net.loss, net.model, list(sizes), batch=net.batch)
    points = [plus(reference.params, -size, reference.gradient) for size in sizes]
    changes = np.array(
        [norm(plus(reference.gradient_at(p), -1, reference.gradient)) for p in points]
    )
    length, losses = norm(reference.gradient), np.array(list(map(reference.loss, points)))
    net.agrees(found, (losses, changes, max(changes / sizes) / length, length))


@check
def sharpness(net, reference):
    found = research.sharpness(net.loss, net.model, batch=net.batch)
    net.agrees(found.value, reference.sharpness, 1e-3)
    vector = flat(found.vector)
    residual = reference.multiply(reference.params, vector) - reference.sharpness * vector
    assert found.converged and norm(residual) < 3e-3 * reference.sharpness


@check
def hessian_trace(net, reference):
    found = research.hessian_trace(net.loss, net.model, key(), batch=net.batch, samples=50)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (100, len(flat(reference.params))))
    samples = np.array([z @ reference.multiply(reference.params, z) for z in signs])
    assert abs(found.value - samples.mean()) < 4 * samples.std() * math.sqrt(1 / 50 + 1 / 100)
    assert 0.5 < found.standard_error / (samples.std() / math.sqrt(50)) < 2


@check
def spectral_density(net, reference):
    options = {"samples": 1, "steps": 30}
    found = research.spectral_density(net.loss, net.model, key(), batch=net.batch, **options)
    net.agrees([np.max(found.nodes), np.sum(found.weights)], [reference.sharpness, 1], 1e-3)


@check
def loss_line_and_surface(net, reference):
    options = {"batch": net.batch, "points": 3, "span": 0.5}
    line = research.loss_line(net.loss, net.model, key(), **options)
    surface = research.loss_surface(net.loss, net.model, key(), **options)
    with jax.set_mesh(None):
        start = jax.tree.map(net.dtype, net.start)
        direction = jax.device_get(filter_normalized_direction(start, jax.random.split(key())[0]))
    wanted = np.array(
        [reference.loss(plus(reference.params, x, direction)) for x in (-0.5, 0, 0.5)]
    )
    net.agrees([line.loss, on_host(surface.loss)[1]], [wanted, wanted])


@check
def interpolate_loss(net, reference):
    new = net.with_params(reference.new_params)
    found = research.interpolate_loss(net.loss, net.model, new, batch=net.batch, points=3)
    update = plus(reference.new_params, -1, reference.params)
    wanted = [reference.loss(plus(reference.params, x, update)) for x in (0, 0.5, 1)]
    net.agrees(found.loss, np.array(wanted))


@check
def trajectory_plane(net, reference):
    last = plus(reference.new_params, -0.1, reference.gradient_at(reference.new_params))
    states = [reference.params, reference.new_params, last]
    models = list(map(net.with_params, states))
    found = research.trajectory_plane(net.loss, models, batch=net.batch, points=3)
    net.agrees(found.path_loss, np.array(list(map(reference.loss, states))))
    # Three states lie in one plane, so the path keeps their distances.
    distances = [norm(plus(state, -1, last)) for state in states]
    net.agrees(np.linalg.norm(on_host(found.path), axis=1), np.array(distances), 1e-3)


@check
def diagnose(net, reference):
    found = research.diagnose(net.model, net.loss, net.batch, optimizer=net.optimizer(0.01))
    assert (found.findings, found.notes, list(found.table.index)) == ([], [], reference.layers)
    wanted = {
        "weight_norm": reference.by_layer(norm, reference.params),
        "gradient_norm": reference.by_layer(norm, reference.gradient),
        "arriving": reference.by_layer(norm, reference.arriving),
        "mean": reference.by_layer(np.mean, reference.outputs),
        "std": reference.by_layer(np.std, reference.outputs),
        "distinct": reference.by_layer(lambda y: y.shape[-1], reference.outputs),
        "dead": reference.dead(),
    }
    net.agrees({column: found.table[column].to_numpy() for column in wanted}, wanted)


@check
def diagnose_faults(net, reference):
    def faults(optimizer=None, **edits):
        params = net.start | {name: net.start[name] | edit for name, edit in edits.items()}
        model = net.with_params(params)
        found = research.diagnose(model, net.loss, net.batch, optimizer=optimizer)
        return [finding[:2] for finding in found.findings]

    kernel, bias = net.start["dense"]["kernel"], net.start["dense"]["bias"]
    assert faults(dense={"bias": bias - 99})[:1] == [("dead_units", "dense")]
    assert faults(dense={"kernel": 0 * kernel + 0.1, "bias": 0 * bias + 1}) == [
        ("symmetric_units", "dense")
    ]
    # Only the last device holds this weight.
    assert faults(dense={"bias": np.append(bias[1:], np.inf)}) == [("non_finite", "dense")]
    assert faults(head={"kernel": 0 * net.start["head"]["kernel"]}) == []
    assert [kind for kind, _ in faults(net.optimizer(100.0))] == ["step_too_large"]


@check
def recorder(net, reference):
    optimizer, own = net.optimizer(0.1), net.own_params(net.start)

    @jax.jit
    def users_step(own, state, batch):
        gradient = jax.grad(lambda own: net.loss(net.assemble(own), batch))(own)
        updates, state = optimizer.update(gradient, state, own)
        return optax.apply_updates(own, updates), state

    state, visited = optimizer.init(own), []
    probes = dict.fromkeys(net.setting.recorded.split(), 100)
    options = {"probes": probes, "optimizer": optimizer, "weights_every": 1}
    with (
        mock.patch.object(reporting, "analyze"),  # The report has tests of its own.
        research.Recorder(net.folder / "runs", net.loss, **options) as recording,
    ):
        for _ in range(8):
            recording.step(net.assemble(own), net.batch)
            leaves = [np.float64(on_host(leaf)) for leaf in jax.tree.leaves(own)]
            visited.append(jax.tree.unflatten(jax.tree.structure(reference.params), leaves))
            own, state = users_step(own, state, net.batch)
    multihost_utils.sync_global_devices("The run is stored.")
    (run,) = research.load(net.folder / "runs")
    assert run.layers == reference.layers and list(run.findings) == [0, 7]
    net.agrees(run.series("train/loss").values, np.array(list(map(reference.loss, visited))))
    for name in run.weight_names:
        layer, leaf = name.split("/")
        np.testing.assert_array_equal(run.weights(name)[:], [p[layer][leaf] for p in visited])
    # Under accumulation or a warm-up, the first real update comes some steps late.
    moved = next(params for params in visited if norm(plus(params, -1, visited[0])))
    wanted = {
        "drift/l2": reference.drift(moved)[0],
        "layer_stats/update_norm": reference.by_layer(norm, plus(moved, -1, visited[0])),
        "step_sweep/gradient_norm": norm(reference.gradient),
        "activations/std": reference.by_layer(np.std, reference.outputs),
    }
    wanted = {name: values for name, values in wanted.items() if name.split("/")[0] in probes}
    net.agrees({name: run.series(name).values[0] for name in wanted}, wanted)
    if "sharpness" in probes:
        net.agrees(run.series("sharpness/value").values[0], reference.sharpness, 1e-3)


def key():
    return jax.random.key(0)


def run_check(name, setting, folder, mesh=None):
    reference = reference_for(setting.channels, setting.scan)
    # A program with explicit axes needs its mesh to be set. One with automatic axes does not.
    in_mesh = jax.set_mesh(mesh) if setting.devices == "explicit" else contextlib.nullcontext()
    with jax.enable_x64(setting.precision == "float64"), in_mesh:
        CHECKS[name](Net(setting, mesh, folder), reference)


def gathered_whole(dumps):
    """The compiled programs that gather a split kernel or output, or something larger, whole."""
    found = []
    for dump in dumps:
        shapes = re.findall(r"\[([\d,]+)\]\S* all-gather\(", dump.read_text())
        sizes = [math.prod(map(int, shape.split(","))) for shape in shapes]
        # Beyond one device's half of the feature maps lie the whole maps, and all the parameters.
        is_whole = EXAMPLES * HIDDEN in sizes or max(sizes, default=0) > EXAMPLES * SIDE**2 * 4
        if is_whole and "users_step" not in dump.name:
            found.append((dump.name, shapes))
    return found


def worker(setting, folder, index, port, *names):
    """Runs the checks in one process of a setting with a mesh, and writes down what failed."""
    setting, folder, failures, seen = SETTINGS[setting], Path(folder), {}, set()
    if setting.devices == "processes":
        options = {"cluster_detection_method": "deactivate", "initialization_timeout": 100}
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, 2, int(index), coordinator_bind_address=address, **options
        )
    kind = AxisType.Explicit if setting.devices == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    for name in names:
        try:
            run_check(name, setting, folder, mesh)
            gathered = gathered_whole(set(folder.glob("hlo/*after_optimizations.txt")) - seen)
            assert not gathered, gathered
        except Exception:
            failures[name] = traceback.format_exc()
        seen.update(folder.glob("hlo/*"))
    (folder / f"failures_{index}.json").write_text(json.dumps(failures))


def start_workers(setting, folder, names):
    count = 2 if SETTINGS[setting].devices == "processes" else 1
    flags = [f"--{name}={str(value).lower()}" for name, value in quick_options().items()]
    if count == 1:
        flags += [f"--xla_dump_to={folder}/hlo", "--xla_dump_hlo_as_text"]
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(4 // count),
        "PYTHONPATH": str(ROOT),
        "PYTHONWARNINGS": "error::UserWarning",
        "XLA_FLAGS": " ".join(flags),
    }
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    commands = [[sys.executable, __file__, setting, folder, str(i), port] for i in range(count)]
    return [subprocess.Popen([*command, *names], env=environment) for command in commands]


@pytest.fixture(scope="module")
def workers(request, tmp_path_factory):
    """The folder and processes of each selected setting with a mesh. They all run at once."""
    selected, started = {}, {}
    for item in request.session.items:
        if item.path == Path(__file__):
            setting, name = (item.callspec.params[key] for key in ("setting", "name"))
            selected.setdefault(setting, []).append(name)
    for setting, names in selected.items():
        if SETTINGS[setting].devices != "one":
            folder = tmp_path_factory.mktemp(setting)
            started[setting] = folder, start_workers(setting, folder, names)
    yield started
    for _, processes in started.values():
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_contract(setting, name, workers, tmp_path):
    if setting not in workers:
        run_check(name, SETTINGS[setting], tmp_path)
        return
    folder, processes = workers[setting]
    for index, process in enumerate(processes):
        assert process.wait(600) == 0
        if failure := json.loads((folder / f"failures_{index}.json").read_text()).get(name):
            pytest.fail(failure, pytrace=False)


if __name__ == "__main__":
    worker(*sys.argv[1:])

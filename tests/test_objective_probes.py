"""Every probe, on a user's awkward model, against that model's dense gradient and Hessian."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.flatten_util import ravel_pytree

import research
from research.objective import parameters

KEY = jax.random.key(0)


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


class Residual(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x):
        return x + jnp.tanh(self.inner(x))


class Tangled(nnx.Module):
    def __init__(self, rngs):
        self.unused = nnx.Linear(2, 2, rngs=rngs)
        self.stem = nnx.Conv(2, 2, 2, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.block = Residual(Residual(nnx.Linear(2, 2, use_bias=False, rngs=rngs)))
        self.frozen = nnx.Linear(2, 2, use_bias=False, rngs=rngs)
        self.tied = nnx.Linear(2, 2, use_bias=False, rngs=rngs)
        self.tied.kernel = self.block.inner.inner.kernel

    def __call__(self, x):
        x = self.block(self.block(self.dropout(self.norm(self.stem(x)))))
        return self.tied(x @ jax.lax.stop_gradient(self.frozen.kernel[...]))


LAYERS = ["stem", "norm", "block/inner/inner", "frozen", "unused"]
OPTIMIZER = optax.chain(optax.clip(1), optax.adamw(0.05))


def loss_fn(model, batch):
    outputs = model(batch["x"])
    return batch["scale"] * jnp.square(outputs - 1).mean(), {"outputs": outputs}


def examples(seed=0, inputs=1, scale=1.0):
    x = inputs * np.random.default_rng(seed).normal(size=(10, 3, 2)).astype(np.float32)
    return {"x": x, "scale": scale, "source": "sensor"}


@nnx.jit
def train_step(model, optimizer, x):
    loss = nnx.grad(loss_fn, has_aux=True)
    optimizer.update(model, loss(model, {"x": x, "scale": 1.0})[0])


@functools.cache
def one_step():
    model = Tangled(nnx.Rngs(0))
    before = nnx.clone(model)
    train_step(model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param), examples()["x"])
    return before, model


def every_probe(old, new, batch, chunk_size=None):
    options = {"batch": batch, "chunk_size": chunk_size}
    return {
        "drift": research.gradient_drift(loss_fn, old, new, batch=batch),
        "sweep": research.step_sweep(loss_fn, old, [0.0, 0.1], batch=batch),
        "stats": research.layer_stats(loss_fn, old, new, batch=batch),
        "sharpness": research.sharpness(loss_fn, old, **options),
        "trace": research.hessian_trace(loss_fn, old, KEY, samples=8, **options),
        "density": research.spectral_density(loss_fn, old, KEY, samples=1, steps=12, **options),
        "surface": research.loss_surface(loss_fn, old, KEY, points=3, **options),
        "line": research.loss_line(loss_fn, old, KEY, points=9, **options),
        "between": research.interpolate_loss(loss_fn, old, new, points=9, **options),
        "plane": research.trajectory_plane(loss_fn, [new, old], points=3, **options),
    }


@functools.partial(jax.jit, static_argnums=0)
def dense(graph, params, state, x, flat):
    """By Flax's own split and merge: the loss, each leaf's gradient, and the Hessian."""
    unravel = ravel_pytree(params)[1]

    def loss(flat):
        model = nnx.merge(graph, unravel(flat), state, copy=True)
        return loss_fn(model, {"x": x, "scale": 1.0})[0]

    return loss(flat), jax.grad(loss)(flat), jax.jacfwd(jax.grad(loss))(flat)


def assert_right(found, old, new, batch):
    graph, params, state = nnx.split(old, nnx.Param, ...)
    start, end = (ravel_pytree(nnx.state(model, nnx.Param))[0] for model in (old, new))
    depth = np.concatenate(
        [
            np.full(leaf.size, LAYERS.index("/".join(path[:-1])))
            for path, leaf in nnx.to_flat_state(params)
        ]
    )

    def at(flat):
        return [np.array(part, float) for part in dense(graph, params, state, batch["x"], flat)]

    def same(actual, expected, rtol=2e-3):
        actual = np.array(actual, float) / batch["scale"]
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-5 * np.abs(expected).max())

    (value, gradient, hessian), layers = at(start), range(len(LAYERS))
    changes = [at(np.where(depth < i, end, start))[1] - gradient for i in layers]
    same(found["drift"].l2, [np.linalg.norm(changes[i][depth == i]) for i in layers])
    assert np.isnan(found["drift"].cosine).tolist() == [False, False, False, True, True]
    same(found["stats"].gradient_norm, [np.linalg.norm(gradient[depth == i]) for i in layers])
    same(found["sweep"].gradient_norm, np.linalg.norm(gradient))
    top = np.linalg.eigvalsh(hessian)[-1]
    same([found["sharpness"].value, found["density"].nodes.max()], [top, top], 1e-2)
    trace, error = np.array(found["trace"], float) / batch["scale"]
    assert abs(trace - np.trace(hessian)) < 4 * error
    centres = found["surface"].loss[1, 1], found["line"].loss[4], found["plane"].path_loss[1]
    same([*centres, found["sweep"].loss[0]], [value] * 4)
    same(found["sweep"].loss[1], at(start - 0.1 * batch["scale"] * gradient)[0])
    statistics = nnx.merge_state(state, nnx.state(new, nnx.BatchStat))
    same(found["between"].loss[::8], [value, dense(graph, params, statistics, batch["x"], end)[0]])


@pytest.mark.parametrize("scale", [1.0, 1e-25])
def test_unused_frozen_tied_and_repeated_layers_with_a_dict_batch_and_no_labels(scale):
    batch = examples(scale=scale)
    assert research.layer_names(loss_fn, one_step()[0], batch=batch) == LAYERS
    assert_right(every_probe(*one_step(), batch), *one_step(), batch)


def test_training_and_evaluation_mode_differ_widely_on_large_inputs():
    batch, evaluating = examples(inputs=100), nnx.clone(one_step())
    for model in evaluating:
        model.eval()
    trained, evaluated = every_probe(*one_step(), batch), every_probe(*evaluating, batch, 4)
    assert_right(trained, *one_step(), batch)
    assert_right(evaluated, *evaluating, batch)  # Ten examples in chunks of four.
    assert evaluated["sharpness"].value > 100 * trained["sharpness"].value


def test_an_update_of_zero_has_no_drift_despite_dropout():
    model, _ = one_step()
    found = every_probe(model, nnx.clone(model), examples())
    assert not found["drift"].l2.any() and (found["drift"].cosine[:3] == 1).all()
    assert np.ptp(found["between"].loss) == found["sweep"].gradient_change[0] == 0


def test_twenty_steps_are_bit_equal_with_every_probe_on_and_nothing_compiles_twice(caplog):
    def train(probing):
        model = Tangled(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
        for step in range(20):
            batch, before = examples(step), nnx.clone(model)
            train_step(model, optimizer, batch["x"])
            if probing:
                with jax.log_compiles(step > 0):
                    every_probe(model, before, batch)
        assert not [record for record in caplog.records if "Compiling" in record.message]
        return nnx.state((model, optimizer))

    for a, b in zip(*(jax.tree.leaves(train(probing)) for probing in (True, False)), strict=True):
        assert (a == b).all()


def test_inside_nnx_jit_with_no_native_convolution_in_a_loop():
    @nnx.jit
    def probes(old, new):
        traced = jax.jit(lambda: every_probe(old, new, examples())).trace()
        assert jax.default_backend() != "cpu" or "conv_general_dilated" not in str(traced.jaxpr)
        return every_probe(old, new, examples())

    models = nnx.clone(one_step())
    assert_right(probes(*models), *models, examples())
    assert models[0].dropout.rngs.count[...] == one_step()[0].dropout.rngs.count[...]


class Noisy(linen.Module):
    param_dtype: jnp.dtype

    @linen.compact
    def __call__(self, x):
        x = linen.Dense(2, param_dtype=self.param_dtype)(x)
        return linen.Dropout(0.2, deterministic=False)(linen.BatchNorm(False)(jnp.tanh(x)))


def test_a_bound_linen_module_in_mixed_precision_inside_jit():
    module, batch = Noisy(jnp.bfloat16), examples()
    variables, options = module.init(KEY, batch["x"]), {"rngs": {"dropout": KEY}, "mutable": True}

    @jax.jit
    def run(variables):
        old = module.bind(variables, **options)
        new = jax.tree.map(lambda w: 2 * w, parameters(old))
        found = every_probe(old, module.bind({**variables, "params": new}, **options), batch)
        # All are traced. To save time, only those that are returned get compiled.
        return {name: found[name] for name in ("drift", "sweep", "surface", "between")}

    @jax.jit
    @jax.value_and_grad
    def direct(params):
        outputs, _ = module.apply({**variables, "params": params}, batch["x"], **options)
        return jnp.square(outputs - 1).mean()

    found, (value, gradient) = run(variables), direct(variables["params"])
    for path, leaf in jax.tree.leaves_with_path(found):
        assert np.isfinite(np.array(leaf, float)).all(), path
    losses = found["surface"].loss[1, 1], found["between"].loss[0], found["sweep"].loss[0]
    np.testing.assert_allclose(losses, value, rtol=1e-5)
    length = np.linalg.norm(ravel_pytree(gradient)[0])
    np.testing.assert_allclose(found["sweep"].gradient_norm, length, rtol=1e-2)

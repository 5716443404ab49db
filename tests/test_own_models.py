import jax
import numpy as np
import pytest
from flax import linen, nnx

import research
from research.data.batches import batch_indices
from research.losses import LOSSES
from research.models.own import MODELS
from research.training.plan import Planner


class Residual(nnx.Module):
    def __init__(self, config, input_shape, outputs, rngs, depth=1):
        self.stem = nnx.Conv(input_shape[-1], 4, (3, 3), rngs=rngs)
        self.blocks = nnx.List(nnx.BatchNorm(4, momentum=0.5, rngs=rngs) for _ in range(depth))
        self.drop = nnx.Dropout(config.dropout, rngs=rngs)
        self.head = nnx.Linear(4, outputs, use_bias=False, rngs=rngs)

    def __call__(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + nnx.relu(block(x))
        return self.head(self.drop(x.mean((1, 2))))


class Dense(linen.Module):
    outputs: int
    dropout: float

    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(8, name="stem")(x.reshape(len(x), -1))
        x = linen.relu(linen.BatchNorm(not train, momentum=0.5, name="norm")(x))
        return linen.Dense(self.outputs, name="head")(linen.Dropout(self.dropout)(x, not train))


def affine(config, input_shape, outputs, rngs):
    params = {"w": rngs.normal((np.prod(input_shape), outputs)) / 10}
    mask = jax.numpy.ones(input_shape)  # An array of the builder's own.
    return params, lambda params, x: (mask * x).reshape(len(x), -1) @ params["w"]


@pytest.fixture(autouse=True)
def models(monkeypatch):
    monkeypatch.setitem(MODELS, "nnx", Residual)
    monkeypatch.setitem(MODELS, "linen", lambda config, _, n, rngs: Dense(n, config.dropout))
    monkeypatch.setitem(MODELS, "plain", affine)
    monkeypatch.setitem(MODELS, "bare", lambda outputs, rngs: None)
    monkeypatch.setitem(MODELS, "flat", lambda *_: ({"w": 1.0}, lambda p, x: x.sum() * p["w"]))


@pytest.fixture
def base(small):
    return small.set(hidden=research.RunConfig().model.hidden)


@pytest.mark.parametrize(
    ("name", "layers", "statistic"),
    [
        ("nnx", ["stem", "blocks/0", "head"], "blocks/0/mean"),
        ("linen", ["stem", "norm", "head"], "batch_stats/norm/mean"),
    ],
)
def test_a_module_trains_under_probes(name, layers, statistic, base, tmp_path):
    probes = {"drift": 20, "activations": 20}
    config = base.set({"model.name": name}, dropout=0.2, steps=60, probes=probes)
    (run,) = research.run_sweep([config], tmp_path)
    assert run.layers == layers and run.converged and run.final("test/accuracy") > 0.6
    assert run.series("drift/l2")[:, 1:].min() > 0 and run.series("activations/std").max() > 0
    assert run.weights(statistic)[-1].any() and not run.weights(statistic)[0].any()
    step = research.replay(run)[1]
    stored = run.series("train/loss").sel(step=step.number).item()
    assert float(step.loss(step.params)) == pytest.approx(stored, rel=1e-4)

    task = research.replay(run).task
    state = {path: run.weights(path)[1] for path in task.shapes[1]}

    def loss(rows, key, training):
        batch = [x[rows] for x in step.batch]
        return task.loss(step.params, state, batch, jax.random.key(key), training)[0].item()

    assert loss(np.s_[:], 0, True) != loss(np.s_[:], 1, True)
    halves = loss(np.s_[:8], 0, False) + loss(np.s_[8:], 1, False)
    assert halves / 2 == pytest.approx(loss(np.s_[:], 2, False), rel=1e-5)


def test_a_plain_function_matches_a_loop_of_its_own(base, pictures, tmp_path):
    runs = research.run_sweep([base.set({"model.name": "plain"}, seed=s) for s in (0, 1)], tmp_path)
    data, w = np.load(pictures), runs[1].weights("w")[0]
    assert (w != runs[0].weights("w")[0]).all()
    x, y = data["x_train"].reshape(60, -1) / 255, data["y_train"]
    for rows in batch_indices(1, range(20), 60, 16):
        errors = jax.nn.softmax(x[rows] @ w) - np.eye(3)[y[rows]]
        w = w - 0.1 * x[rows].T @ errors / 16
    np.testing.assert_allclose(runs[1].weights("w")[-1], w, atol=1e-4)


def test_an_own_model_swept_beside_a_built_in_one_replays(small, tmp_path):
    configs = [small.set({"model.name": name}, steps=1) for name in ("", "plain")]
    assert len(research.replay(research.run_sweep(configs, tmp_path)[1])) == 2


def test_options_reach_the_builder(base):
    (run,) = Planner().plan([base.set({"model.name": "nnx", "model.options.depth": 2})])
    assert list(run.task.layers) == ["stem", "blocks/0", "blocks/1", "head"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model.name": "nxn"}, "Did you mean 'nnx'"),
        ({"model.name": "nnx", "model.options.dept": 2}, "dept"),
        ({"model.name": "nnx", "model.norm": "group"}, "model.norm changes nothing"),
        ({"model.name": "bare"}, "lambda config, input_shape"),
        ({"model.name": "flat"}, r"shape \(16, 3\)"),
        ({"model.options.depth": 2}, "Also set model.name"),
    ],
)
def test_mistakes_are_explained(fields, message, base):
    with pytest.raises(research.InputError, match=message):
        Planner().plan([base.set(fields)])


def test_the_theorems_probe_refuses_a_users_model(base, tmp_path):
    with pytest.raises(research.InputError, match="built-in"):
        research.run_sweep([base.set({"model.name": "nnx", "probes.norm_gradient": 1})], tmp_path)


class ByAttribute(linen.Module):
    is_training: bool = True

    @linen.compact
    def __call__(self, x):
        return linen.Dense(3)(linen.Dropout(0.5)(x.mean((1, 2)), not self.is_training))


class ByFlag(nnx.Module):
    def __init__(self, name, rngs):
        self.head, self.rngs, self.name = nnx.Linear(3, 3, rngs=rngs), rngs, name
        setattr(self, name, True)

    def __call__(self, x):
        noise = self.rngs.normal(x.shape) if getattr(self, self.name) else 0
        return self.head((x + noise).mean((1, 2)))


class Unforeseen(linen.Module):
    layer: linen.Module

    @linen.compact
    def __call__(self, x):
        return linen.Dense(3)(self.layer(x.mean((1, 2))))


@pytest.mark.parametrize(
    "build",
    [lambda _: ByAttribute(), lambda rngs: ByFlag("training", rngs), lambda r: ByFlag("train", r)],
)
def test_a_mode_that_is_kept_in_an_attribute_is_set(build, base):
    MODELS["mine"] = lambda config, shape, outputs, rngs: build(rngs)
    (run,) = Planner().plan([base.set({"model.name": "mine"})])
    task, train = run.task, run.task.source.train
    given = *task.init(0, train), task.source.batch(train, np.s_[:16])
    for training, distinct in ((True, 2), (False, 1)):
        losses = {task.loss(*given, jax.random.key(i), training)[0].item() for i in range(2)}
        assert len(losses) == distinct


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda rngs: ByFlag("learning", rngs), "draws random numbers"),
        (lambda _: Unforeseen(linen.Dropout(0.5, deterministic=False)), "draws random numbers"),
        (lambda _: Unforeseen(linen.BatchNorm(False)), "the batch's statistics"),
    ],
)
def test_a_model_that_stays_in_training_mode_is_not_evaluated_so(build, message, base):
    MODELS["mine"] = lambda config, shape, outputs, rngs: build(rngs)
    LOSSES["mine"] = lambda model, batch: model(batch[0]).var()
    with pytest.raises(research.InputError, match=message):
        Planner().plan([base.set({"model.name": "mine"})])
    with pytest.warns(UserWarning, match=message):
        Planner().plan([base.set({"model.name": "mine"}, loss="mine")])


def test_weight_decay_acts_on_kernels_whatever_their_names(base, tmp_path):
    def build(config, shape, outputs, rngs):
        sizes = {
            "table": (9, 3),
            "place": (6, 5, 3),
            "ws": (2, 3, 3),
            "gammas": (2, 3),
            "bs": (2, 3),
        }
        params = {name: rngs.normal(size) for name, size in sizes.items()}
        params["attention"] = {"kernel": rngs.normal((3, 2, 2)), "bias": rngs.normal((2, 2))}

        def apply(p, x):
            def block(x, layer):
                return layer[1] * jax.numpy.tanh(x @ layer[0]) + layer[2], None

            x = p["table"][(8 * x[..., 0]).astype(int)] + p["place"]
            return 0 * jax.lax.scan(block, x, (p["ws"], p["gammas"], p["bs"]))[0].mean((1, 2))

        return params, apply

    MODELS["mine"] = build
    config = base.set({"model.name": "mine"}, weight_decay=0.5, steps=3)
    (run,) = research.run_sweep([config], tmp_path)
    for name in run.weight_names:
        factor = 0.95**3 if name in ("ws", "attention/kernel") else 1
        np.testing.assert_allclose(run.weights(name)[-1], factor * run.weights(name)[0], rtol=1e-5)

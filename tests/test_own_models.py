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


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.drop = nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, train=False):
        return self.drop(self.linear(x), deterministic=not train).mean((1, 2))


class Waiting(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        return linen.Dropout(0.5)(linen.Dense(3)(x.mean((1, 2))), not train)


@pytest.mark.parametrize(
    ("build", "loss", "fix"),
    [
        (Block, "mine", "your loss an argument"),
        (lambda _: Waiting(), "mine", "your loss an argument"),
        (lambda rngs: nnx.Sequential(Block(rngs)), "cross_entropy", "pass it down"),
        (lambda _: linen.Sequential([Waiting()]), "cross_entropy", "pass it down"),
    ],
)
def test_a_model_is_never_trained_in_evaluation_mode(build, loss, fix, base):
    MODELS["mine"] = lambda config, shape, outputs, rngs: build(rngs)
    LOSSES["mine"] = lambda model, batch: model(batch[0]).var()
    LOSSES["told"] = lambda model, batch, mode: model(batch[0], **mode).var()
    with pytest.raises(research.InputError, match=fix):
        Planner().plan([base.set({"model.name": "mine"}, loss=loss)])
    if loss == "mine":
        Planner().plan([base.set({"model.name": "mine"}, loss="told")])


class Changing(nnx.Module):
    def __init__(self, config, shape, outputs, rngs):
        self.count, self.target = nnx.Variable(0), nnx.Param(jax.numpy.ones(()))
        self.z = nnx.Param(jax.numpy.array([1 + 2j]))


def test_counters_complex_parameters_and_assigned_ones_all_move(base, tmp_path):
    def loss(model, batch, train):
        if train:
            model.count[...] += 1
            model.target[...] = model.target[...] / 2
        return (abs(model.z[...]) ** 2).sum(), {"z": {"real": model.z[0].real}}

    MODELS["mine"], LOSSES["mine"] = Changing, loss
    (run,) = research.run_sweep([base.set({"model.name": "mine"}, loss="mine", steps=3)], tmp_path)
    assert run.weights("count")[-1] == 3 and run.weights("target")[-1] == 1 / 8
    np.testing.assert_allclose(run.weights("z")[-1], 0.8**3 * np.array([[1, 2]]), rtol=1e-6)
    np.testing.assert_allclose(run.series("train/z/real"), 0.8 ** np.arange(4), rtol=1e-6)
    model = Changing(None, None, None, None)
    found = research.sharpness(lambda model: (abs(model.z[...]) ** 2).sum(), model)
    assert found.value == pytest.approx(2, rel=1e-4)


class Sowing(linen.Module):
    deterministic: bool | None = None

    @linen.compact
    def __call__(self, x):
        self.sow("penalties", "size", self.param("w", lambda _: 1.0) ** 2)
        return linen.Dropout(0.5)(x, self.deterministic)


def test_what_linen_sows_is_that_of_the_present_step(base, tmp_path):
    def loss(model, batch):
        model(batch[0])
        (size,) = model.variables["penalties"]["size"]
        return size

    MODELS["mine"], LOSSES["mine"] = lambda *_: Sowing(), loss
    (run,) = research.run_sweep([base.set({"model.name": "mine"}, loss="mine", steps=3)], tmp_path)
    np.testing.assert_allclose(run.series("train/loss"), 0.64 ** np.arange(4), rtol=1e-5)


def test_experts_are_decayed_and_a_tied_table_is_not(base):
    def apply(p, x):
        tokens = p["order"][(2 * x[:, 0, 0, 0]).astype(int)]
        return jax.numpy.einsum("bi,bio->bo", p["wte"][tokens], p["experts"][tokens]) @ p["wte"].T

    params = {"wte": np.ones((3, 2)), "experts": np.ones((3, 2, 2)), "order": np.arange(3)}
    MODELS["mine"] = lambda *_: (params, apply)
    task = Planner().plan([base.set({"model.name": "mine"})])[0].task
    assert task.kernels(task.shapes[0]) == {"experts": True, "wte": False}

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import research
from research.errors import InputError
from research.objective import parameters, pure
from research.tracing.layers import leaf_paths

KEY = jax.random.key(0)
X = np.arange(8, dtype=np.float32).reshape(4, 2) / 8


def square(model, x):
    return (model(x) ** 2).mean()


def noisy_net():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers)


class Stack(linen.Module):
    widths: list[int]  # This makes the module unhashable.

    @linen.compact
    def __call__(self, x):
        return linen.BatchNorm(use_running_average=True)(linen.Dense(self.widths[0])(x))


def test_an_nnx_model_travels_with_its_current_state():
    model, losses = noisy_net(), set()
    for _ in range(2):
        loss, params, batch = pure(square, model, X)
        losses.add(loss)
        assert loss(params, batch) == loss(params, batch) == square(model, X)
    assert len(losses) == 1 and type(params) is dict
    assert leaf_paths(params) == [
        f"layers/{p}" for p in ("0/bias", "0/kernel", "1/bias", "1/scale")
    ]
    model.eval()
    assert pure(square, model, X).loss not in losses


def test_statistics_are_not_weights_in_any_form():
    variables = Stack([3]).init(KEY, X)
    state = TrainState.create(apply_fn=None, params=variables["params"], tx=optax.adam(0.1))
    for model in (variables, Stack([3]).bind(variables), state):
        assert leaf_paths(parameters(model)) == leaf_paths(variables["params"])
    assert len({pure(square, Stack([3]).bind(variables), X).loss for _ in range(2)}) == 1
    assert leaf_paths(parameters(nnx.state(noisy_net()))) == leaf_paths(parameters(noisy_net()))

    def loss(variables):
        return Stack([3]).apply(variables, X).sum()

    assert research.layer_names(loss, variables) == ["Dense_0", "BatchNorm_0"]
    stats = research.layer_stats(loss, variables, variables, ["params/BatchNorm_0"])
    assert stats.weight_norm == pytest.approx([3**0.5])


def test_a_train_state_trains_only_its_parameters_and_its_steps_share_a_program():
    def loss(state, x):
        return (state.params[0] * x).sum()

    state = TrainState.create(apply_fn=None, params=[jnp.ones(2)], tx=optax.adam(0.1))
    assert leaf_paths(parameters(state)) == ["0"]
    assert pure(loss, state, X).loss == pure(loss, state.replace(step=1), X).loss
    assert research.layer_names(loss, state, batch=X) == ["0"]


def test_a_loss_that_takes_part_of_a_train_state_is_explained():
    def loss(params):
        return (X @ params["kernel"]).sum()

    state = TrainState.create(apply_fn=None, params={"kernel": X[:2]}, tx=optax.sgd(0.1))
    for probe in (research.sharpness, lambda loss, state: research.diagnose(state, loss)):
        with pytest.raises(TypeError, match=r"pass state\.params as the model"):
            probe(loss, state)


def test_leaves_that_are_not_real_arrays_reach_the_loss_unchanged():
    def loss(model, batch):
        assert batch["train"] is True and batch["ids"][1] == "b" and batch["info"].power == 2
        return model["f"](model["w"][model["index"]] * batch["x"]).sum()

    model = {"w": jnp.array([1.0, 2.0]), "index": jnp.array(1), "f": jnp.square}
    batch = {"x": 3.0, "train": True, "ids": np.array(["a", "b"]), "info": SimpleNamespace(power=2)}
    found = research.sharpness(loss, model, batch=batch)
    assert found.value == pytest.approx(18) and list(found.vector) == ["w"]


def test_sums_over_bfloat16_keep_their_digits():
    def loss(params):
        return (params["a"] * params["b"]).sum()

    old = {"a": jnp.ones((1, 1003), jnp.bfloat16), "b": jnp.ones((1, 1003), jnp.bfloat16)}
    new = {**old, "a": 2 * old["a"]}
    drift = research.gradient_drift(loss, old, new)
    np.testing.assert_allclose([drift.l2[1], drift.cosine[1]], [1003**0.5, 1], rtol=1e-6)


def test_a_model_that_was_updated_in_place_is_refused():
    model = noisy_net()
    pairs = [(model, model), (nnx.state(model, nnx.Param), nnx.state(model, nnx.Param))]
    for probe in (
        research.gradient_drift,
        research.layer_stats,
        research.interpolate_loss,
        lambda loss, *states, batch: research.trajectory_plane(loss, states, batch=batch),
    ):
        for old, new in pairs:
            with pytest.raises(InputError, match=r"nnx\.clone"):
                probe(lambda model, x: jax.tree.leaves(model)[0].sum(), old, new, batch=X)


@pytest.mark.parametrize(
    ("loss", "old", "new", "message"),
    [
        (jnp.square, X, X, r"shape \(4, 2\), but must be a scalar"),
        (lambda w: {"loss": w.sum()}, X, X, "returned dict"),
        (lambda w: w.argmax(), X, X, "no gradient"),
        (jnp.sum, {"w": X}, {"w": X.T}, r"'w' is \(4, 2\) in one and \(2, 4\)"),
        (jnp.sum, {"w": X}, {"w": X, "v": X}, "'v' is missing"),
        (jnp.sum, Stack([3]), Stack([3]), r"module\.bind"),
        (jnp.sum, np.arange(3), np.arange(3), "no floating-point parameters"),
        ({"w": X}, X, X, "first argument must be a function"),
    ],
)
def test_mistakes_are_explained(loss, old, new, message):
    with pytest.raises(InputError, match=message):
        research.gradient_drift(loss, old, new)

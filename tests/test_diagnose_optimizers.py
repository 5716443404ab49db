"""`optimizer=` takes whatever works in the user's own step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import core, linen, nnx
from flax.training.train_state import TrainState

from research.diagnosis.diagnose import diagnose
from research.errors import InputError

X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)
LIMIT = 2 / np.linalg.eigvalsh(X.T @ X)[-1]  # Plain descent on `bowl` diverges beyond this rate.


def bowl(params, x):
    return jnp.square(x @ params["w"]).sum() / 2


def kinds(model, loss, optimizer):
    return [found.kind for found in diagnose(model, loss, X, optimizer=optimizer).findings]


WRAPPED = {
    "accumulation": lambda rate: optax.MultiSteps(optax.sgd(rate), 40),
    "apply_every": lambda rate: optax.chain(optax.sgd(rate / 8), optax.apply_every(8)),
    "plateau": lambda rate: optax.chain(
        optax.sgd(rate), optax.contrib.reduce_on_plateau(patience=99)
    ),
    "accumulated plateau": lambda rate: optax.MultiSteps(WRAPPED["plateau"](rate), 2),
    "injected": lambda rate: optax.inject_hyperparams(optax.sgd)(rate),
    "if finite": lambda rate: optax.apply_if_finite(optax.sgd(rate), 3),
    "sam": lambda rate: optax.contrib.sam(optax.sgd(rate), optax.sgd(1e-6), opaque_mode=True),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_wrapped_descent_is_too_large_from_two_over_the_sharpness(name):
    assert kinds({"w": W}, bowl, WRAPPED[name](0.9 * LIMIT)) == []
    assert kinds({"w": W}, bowl, WRAPPED[name](1.2 * LIMIT)) == ["step_too_large"]


def test_an_optimizer_that_reads_the_loss_is_given_it():
    search = optax.scale_by_backtracking_linesearch(30)
    assert kinds({"w": W}, bowl, optax.lbfgs()) == []
    assert kinds({"w": W}, bowl, optax.chain(optax.sgd(9 * LIMIT), search)) == []
    assert kinds({"w": W}, bowl, optax.polyak_sgd()) == []


def test_an_optimizer_that_never_moves_is_no_fault():
    assert kinds({"w": W}, bowl, optax.set_to_zero()) == []


def nnx_model(form):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 3, use_bias=False, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
    model.eval()
    variables = nnx.state(model, nnx.Param)
    own = {"pure": nnx.as_pure(variables), "state": variables, "dict": nnx.to_pure_dict(variables)}
    return model, own[form], lambda model, x: jnp.square(model(x)).sum() / 2


def linen_model(form):
    module = linen.Dense(3)
    variables = {"params": {"kernel": W, "bias": np.ones(3, np.float32)}}
    variables = core.freeze(variables) if form == "frozen" else variables

    def loss(variables, x):
        return jnp.square(module.apply(variables, x)).sum() / 2

    if form == "bound":
        return module.bind(variables), variables["params"], lambda m, x: jnp.square(m(x)).sum() / 2
    if form == "train state":
        state = TrainState.create(apply_fn=None, params=variables["params"], tx=optax.sgd(1.0))
        return state, state.params, lambda state, x: loss({"params": state.params}, x)
    return variables, variables if form == "variables" else variables["params"], loss


def listed_model():
    model = {"layers": [(W, np.ones(3, np.float32))], "power": 2}

    def loss(model, x):
        ((kernel, bias),) = model["layers"]
        return ((x @ kernel + bias) ** model["power"]).sum() / 2

    return model, model | {"power": None}, loss


MODELS = {
    **{f"nnx {form}": lambda form=form: nnx_model(form) for form in ("pure", "state", "dict")},
    **{
        f"linen {form}": lambda form=form: linen_model(form)
        for form in ("bound", "variables", "frozen", "train state")
    },
    "lists": listed_model,
}


@pytest.mark.parametrize("name", MODELS)
def test_masks_and_labels_are_shaped_like_the_users_own_parameters(name):
    model, own, loss = MODELS[name]()
    mask = jax.tree.map(lambda x: x.ndim > 1, own)
    assert kinds(model, loss, optax.adamw(1e-3, mask=mask)) == []
    # Only the kernel moves, and at this rate only the kernel would diverge.
    labels = jax.tree.map(lambda x: "kernel" if x.ndim > 1 else "rest", own)
    parts = {"kernel": optax.sgd(2 * LIMIT), "rest": optax.set_to_zero()}
    (found,) = diagnose(model, loss, X, optimizer=optax.multi_transform(parts, labels)).findings
    assert found.kind == "step_too_large" and found.layer != "layers/1"


def test_a_mask_that_fits_nothing_is_explained():
    with pytest.raises(InputError, match="Shape any mask or labels"):
        kinds({"w": W}, bowl, optax.adamw(1e-3, mask={"kernel": True}))

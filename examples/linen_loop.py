"""Probes in a plain Linen loop: drift at every step, and a step sweep at the end.

Run it with `python examples/linen_loop.py`.
"""

from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn

import research


class Net(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(32, use_bias=False)(x))
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=False)(nn.relu(x)))


net, optimizer = Net(), optax.adam(0.02)


def loss_fn(variables: Any, batch: dict[str, Any]) -> tuple[jax.Array, Any]:
    # The key is in the batch, so that the probes see the step's own dropout.
    rngs = {"dropout": batch["key"]}
    logits, statistics = net.apply(variables, batch["x"], rngs=rngs, mutable=["batch_stats"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean(), statistics


@jax.jit
def train_step(variables: Any, state: optax.OptState, batch: dict[str, Any]) -> tuple[Any, ...]:
    (loss, statistics), gradient = jax.value_and_grad(loss_fn, has_aux=True)(variables, batch)
    updates, state = optimizer.update(gradient["params"], state)
    new = {"params": optax.apply_updates(variables["params"], updates), **statistics}
    return new, state, loss, research.gradient_drift(loss_fn, variables, new, batch=batch)


def main() -> None:
    rng, key = np.random.default_rng(0), jax.random.key(0)
    variables = jax.jit(net.init)(key, np.zeros((1, 2)))
    state = optimizer.init(variables["params"])
    for step in range(101):
        x = rng.normal(size=(128, 2))
        batch = {"x": x, "y": (x.prod(1) > 0).astype(int), "key": jax.random.fold_in(key, step)}
        variables, state, loss, drift = train_step(variables, state, batch)
        if step % 25 == 0:
            print(f"step {step:3}  loss {loss:.3f}  drift {np.round(np.asarray(drift.l2), 4)}")
    print("layers", research.layer_names(loss_fn, variables, batch=batch))
    sweep = research.step_sweep(loss_fn, variables, [0.01, 0.1, 1.0], batch=batch)
    print(f"losses along the gradient {sweep.loss}, effective beta {sweep.beta:.2f}")


if __name__ == "__main__":
    main()

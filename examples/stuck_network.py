"""A network that does not train, diagnosed and fixed: python examples/stuck_network.py"""

from collections.abc import Callable

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

import research

# Points in a square, labelled by whether they lie inside a circle.
POINTS = np.random.default_rng(0).uniform(-2, 2, (256, 2)).astype(np.float32)
BATCH = POINTS, (np.square(POINTS).sum(1) < 2.5).astype(np.int32)
OPTIMIZER = optax.sgd(0.1)


class Net(nnx.Module):
    def __init__(self, activation: Callable[[Array], Array]) -> None:
        rngs, self.activation = nnx.Rngs(0), activation
        self.hidden = nnx.List(nnx.Linear(n, 32, rngs=rngs) for n in [2] + [32] * 7)
        self.head = nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        for layer in self.hidden:
            x = self.activation(layer(x))
        return self.head(x)


def loss_fn(model: Net, batch: tuple[Array, Array]) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()


def loss_after_training(model: Net, steps: int = 300) -> float:
    gradient_of = jax.value_and_grad(loss_fn)

    def step(carry: tuple[Net, optax.OptState], _: None) -> tuple[tuple, Array]:
        model, state = carry
        loss, gradient = gradient_of(model, BATCH)
        updates, state = OPTIMIZER.update(gradient, state)
        return (optax.apply_updates(model, updates), state), loss

    return float(jax.lax.scan(step, (model, OPTIMIZER.init(model)), length=steps)[1][-1])


def main() -> None:
    for title, activation in (("Stuck: sigmoid", jax.nn.sigmoid), ("Fixed: ReLU", jax.nn.relu)):
        model = Net(activation)
        print(f"{title}\n")
        print(research.diagnose(model, loss_fn, BATCH, optimizer=OPTIMIZER))
        print(f"\nLoss after training: {loss_after_training(model):.3f}\n")


if __name__ == "__main__":
    main()

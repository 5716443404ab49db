"""A residual net in plain Flax, trained and probed by a launch.

python launch.py --config=examples/own_model.py --sweep model.options.blocks=1,2
"""

from typing import Any

from flax import nnx
from jax import Array

import research
from research.models.own import MODELS


class ResNet(nnx.Module):
    def __init__(
        self, config: Any, shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs, blocks: int = 2
    ) -> None:
        channels = round(16 * config.width)
        self.stem = nnx.Conv(shape[-1], channels, (7, 7), strides=4, rngs=rngs)
        self.blocks = nnx.List(
            nnx.Sequential(
                nnx.BatchNorm(channels, momentum=0.9, rngs=rngs),
                nnx.relu,
                nnx.Conv(channels, channels, (3, 3), rngs=rngs),
            )
            for _ in range(blocks)
        )
        self.head = nnx.Linear(channels, outputs, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(nnx.relu(x).mean((1, 2)))


MODELS["resnet"] = ResNet


def runs(scale: str) -> list[research.RunConfig]:
    fields = {"model.name": "resnet", "optimizer.name": "momentum", "probes.drift": 50}
    return [research.RunConfig().set(fields, batch_size=32, steps=400)]

"""An autoencoder with its own loss, which a launch trains, probes, resumes and reports.

python launch.py --config=examples/autoencoder.py --sweep model.options.code=2,16
"""

from typing import Any

from flax import nnx
from jax import Array

import research
from research.losses import LOSSES
from research.models.own import MODELS


class Autoencoder(nnx.Module):
    def __init__(self, _: Any, shape: Any, outputs: int, rngs: nnx.Rngs, code: int = 8) -> None:
        pixels = shape[0] * shape[1] * shape[2]
        self.encoder = nnx.Linear(pixels, code, rngs=rngs)
        self.decoder = nnx.Linear(code, pixels, rngs=rngs)


def reconstruction(model: Autoencoder, batch: tuple[Array, Array]) -> tuple[Array, dict]:
    """The squared error of each image's copy. The labels are not used."""
    images = batch[0].reshape(len(batch[0]), -1)
    code = nnx.tanh(model.encoder(images))
    error = nnx.sigmoid(model.decoder(code)) - images
    return (error**2).sum(1).mean(), {"code_size": abs(code).mean()}


MODELS["autoencoder"] = Autoencoder
LOSSES["reconstruction"] = reconstruction


def runs(scale: str) -> list[research.RunConfig]:
    fields = {"model.name": "autoencoder", "optimizer.name": "adam", "probes.sharpness": 100}
    return [research.RunConfig().set(fields, loss="reconstruction", learning_rate=0.003)]

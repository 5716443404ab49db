"""Shapes, norms and optimizers that the code was not tuned to, and a user's own conv net."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from benchmarks import steps
from benchmarks.timing import Row
from research import data
from research.config import ModelConfig, RunConfig
from research.models.architecture import layer_specs
from research.models.own import MODELS


def random_images(side: int, channels: int, _: object) -> data.Dataset:
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(2048, side, side, channels), dtype=np.uint8)
    return data.from_arrays(images, rng.integers(10, size=len(images)))


class PlainFlax(nnx.Module):
    """The config's ReLU conv net as a user would write it, with Flax's own layers."""

    def __init__(
        self, config: ModelConfig, shape: tuple[int, ...], outputs: int, rngs: Any
    ) -> None:
        self.specs = tuple(layer_specs(config, shape, outputs).items())
        for name, spec in self.specs:
            *window, inputs, units = spec.kernel_shape
            kind = functools.partial(nnx.Conv, kernel_size=window) if window else nnx.Linear
            setattr(self, name, kind(inputs, units, rngs=rngs))

    def __call__(self, x: Array) -> Array:
        for name, spec in self.specs:
            x = getattr(self, name)(x if len(spec.kernel_shape) == 4 else x.reshape(len(x), -1))
            x = nnx.relu(x) if spec.activation == "relu" else x
            x = nnx.max_pool(x, (2, 2), (2, 2), "SAME") if spec.pool == "half" else x
        return x


MODELS["plain_flax"] = PlainFlax
for _side, _channels in ((28, 1), (32, 3), (64, 3)):
    data.DATASETS[f"random_{_side}"] = functools.partial(random_images, _side, _channels)


def config(side: int, **fields: Any) -> RunConfig:
    base = RunConfig().set({"data.name": f"random_{side}"}, scaling="standard", learning_rate=0.01)
    return base.set(fields)


MLP = config(28, hidden=(300, 300), batch_size=100)
CONV_28 = config(28, conv=(32, 64), hidden=(128,), batch_size=64)
CONV_32 = config(32, conv=(24, (48, 48), (96, 96)), hidden=(), batch_size=64)
CONV_64 = config(64, conv=((32, 32), (64, 64), (96, 96), 128), hidden=(), batch_size=32)
NARROW = config(32, conv=((16,) * 3, (24,) * 3, (40,) * 3), hidden=(), batch_size=64)
# The choice of convolution was fitted to the nets above, and never to these two.
OTHER_28 = config(28, conv=((20, 20), (80, 80)), hidden=(64,), batch_size=100, norm="batch")
OTHER_64 = config(64, conv=(48, (96, 96), (192, 192)), hidden=(), batch_size=24)
DEEP = config(28, hidden=(32,) * 99, activation="tanh", init="orthogonal", learning_rate=1e-4)
OWN = CONV_32.set({"model.name": "plain_flax"})

STEPS = {
    "mlp_thin": ("8 layers of 64, batch 32", MLP.set(hidden=(64,) * 8, batch_size=32), 1000),
    "mlp_wide": ("2 layers of 2,048, batch 512", MLP.set(hidden=(2048, 2048), batch_size=512), 8),
    **{
        name: (f"2 layers of 300, batch 100, {name}", MLP.set({"optimizer.name": name}), 250)
        for name in ("sgd", "momentum", "adam", "adamw")
    },
    "conv_28": ("2 convolutions on 28 x 28", CONV_28, 25),
    "conv_64": ("7 convolutions on 64 x 64, BatchNorm", CONV_64.set(norm="batch"), 4),
    "conv_narrow": ("9 convolutions of 16 to 40 channels", NARROW, 10),
    "other_28": ("4 convolutions of 20 to 80 channels on 28 x 28, batch 100", OTHER_28, 25),
    "other_64": ("5 convolutions of 48 to 192 channels on 64 x 64, batch 24", OTHER_64, 8),
    **{
        f"norm_{name}": (f"5 convolutions on 32 x 32, norm {name}", CONV_32.set(norm=name), 10)
        for name in ("none", "batch", "layer", "l1", "l2", "linf", "noise")
    },
    "own_step": ("The same in plain Flax", OWN, 10),
}
ROWS: dict[str, Callable[[], Row]] = {
    **{name: functools.partial(steps.step, *race) for name, race in STEPS.items()},
    "own_drift": functools.partial(steps.drift, "5 convolutions in plain Flax", OWN),
    "own_step_sweep": functools.partial(steps.step_sweep, "5 convolutions in plain Flax", OWN),
    "mlp_step_sweep": functools.partial(steps.step_sweep, "2 layers of 300", MLP, 25),
    "deep_drift": functools.partial(steps.drift, "100 tanh layers of 32", DEEP),
}

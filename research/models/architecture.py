"""From a model config to the list of its layers."""

import math
from typing import Literal, NamedTuple

from research.config import ModelConfig
from research.errors import InputError
from research.models.activations import ACTIVATIONS

CONV_NETS: dict[str, tuple[tuple[int, ...], ...]] = {
    "vgg11": ((64,), (128,), (256,) * 2, (512,) * 2, (512,) * 2),
    "vgg13": ((64,) * 2, (128,) * 2, (256,) * 2, (512,) * 2, (512,) * 2),
    "vgg16": ((64,) * 2, (128,) * 2, (256,) * 3, (512,) * 3, (512,) * 3),
    "vgg19": ((64,) * 2, (128,) * 2, (256,) * 4, (512,) * 4, (512,) * 4),
}


class LayerSpec(NamedTuple):
    """A layer is: dropout of its input, an affine map, a norm, a non-linearity, and pooling."""

    kernel_shape: tuple[int, ...]  # Of one piece: (input, unit), or (3, 3, input, unit).
    dropout: float  # The share of its input that is dropped.
    bias: bool  # Whether it has a bias, where it has no norm.
    norm: str = "none"  # A name in `NORMS`.
    activation: str = "linear"  # A name in `ACTIVATIONS`.
    pieces: int = 1  # How many affine maps each unit has, as in maxout.
    pool: Literal["none", "half", "global"] = "none"  # Over 2 x 2 windows, or the whole map.


def conv_stages(model: ModelConfig) -> list[tuple[int, ...]]:
    """The channels of each convolution, grouped by the pooling that follows them."""
    listed = CONV_NETS[model.conv] if isinstance(model.conv, str) else model.conv
    stages = [(stage,) if isinstance(stage, int) else stage for stage in listed]
    if not all(stage and min(stage) >= 1 for stage in stages):
        raise InputError(f"model.conv must list positive numbers of channels, but is {listed}.")
    return stages


def layer_specs(
    model: ModelConfig, input_shape: tuple[int, ...], outputs: int
) -> dict[str, LayerSpec]:
    """Each layer by its name, for examples of `input_shape`."""
    stages = conv_stages(model)
    if stages and len(input_shape) != 3:
        raise InputError(
            f"model.conv needs images, but the examples have shape {input_shape}. "
            "Choose image data, or set model.conv=[]."
        )
    height, width, features = input_shape if stages else (1, 1, math.prod(input_shape))
    specs: list[LayerSpec] = []
    dropout = model.input_dropout

    def hidden(inputs: tuple[int, ...], units: int, pieces: int) -> LayerSpec:
        shape = (*inputs, max(1, round(units * model.width)))
        pieces = pieces if ACTIVATIONS[model.activation].in_pieces else 1
        return LayerSpec(shape, dropout, model.bias, model.norm, model.activation, pieces)

    for number, stage in enumerate(stages, 1):
        for channels in stage:
            specs.append(hidden((3, 3, features), channels, model.conv_pieces))
            features, dropout = specs[-1].kernel_shape[-1], 0.0
        whole = model.global_pool and number == len(stages)
        specs[-1] = specs[-1]._replace(pool="global" if whole else "half")
        height, width = (1, 1) if whole else (math.ceil(height / 2), math.ceil(width / 2))
        dropout = model.dropout
    features *= height * width
    for units in model.hidden:
        specs.append(hidden((features,), units, model.dense_pieces))
        features, dropout = specs[-1].kernel_shape[-1], model.dropout
    specs.append(LayerSpec((features, outputs), dropout, model.bias))
    return {f"layer_{number}": spec for number, spec in enumerate(specs, 1)}

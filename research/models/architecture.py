"""From a model config to the list of its layers."""

import math
from typing import Literal, NamedTuple

from research.config import ModelConfig
from research.errors import InputError, lookup
from research.models.activations import ACTIVATIONS
from research.models.norms import NORMS
from research.registry import Registry

CONV_NETS = Registry(
    {
        "vgg11": ((64,), (128,), (256,) * 2, (512,) * 2, (512,) * 2),
        "vgg13": ((64,) * 2, (128,) * 2, (256,) * 2, (512,) * 2, (512,) * 2),
        "vgg16": ((64,) * 2, (128,) * 2, (256,) * 3, (512,) * 3, (512,) * 3),
        "vgg19": ((64,) * 2, (128,) * 2, (256,) * 4, (512,) * 4, (512,) * 4),
    }
)


class LayerSpec(NamedTuple):
    """A layer is: dropout of its input, an affine map, a norm, a non-linearity, and pooling."""

    kernel_shape: tuple[int, ...]  # Of one piece: (input, unit), or (3, 3, input, unit).
    positions: int  # Of the map that the kernel is applied to.
    dropout: float
    bias: bool
    norm: str = "none"
    activation: str = "linear"
    pieces: int = 1
    pool: Literal["none", "half", "global"] = "none"

    @property
    def width(self) -> int:
        """Of the affine map's output."""
        return self.kernel_shape[-1] * self.pieces

    @property
    def parameters(self) -> int:
        vectors = self.bias if NORMS[self.norm].moments is None else 2
        return (math.prod(self.kernel_shape[:-1]) + vectors) * self.width


def conv_stages(model: ModelConfig) -> list[tuple[int, ...]]:
    listed = (
        lookup("model.conv", model.conv, CONV_NETS) if isinstance(model.conv, str) else model.conv
    )
    stages = [(stage,) if isinstance(stage, int) else stage for stage in listed]
    if not all(stage and min(stage) >= 1 for stage in stages):
        raise InputError(f"model.conv must list positive numbers of channels, but is {listed}.")
    return stages


def layer_names(model: ModelConfig) -> list[str]:
    depth = sum(map(len, conv_stages(model))) + len(model.hidden) + 1
    return [f"layer_{number}" for number in range(1, depth + 1)]


def layer_specs(
    model: ModelConfig, input_shape: tuple[int, ...], outputs: int
) -> dict[str, LayerSpec]:
    stages = conv_stages(model)
    if stages and len(input_shape) != 3:
        raise InputError(
            f"model.conv needs images, but the examples have shape {input_shape}. "
            "Choose image data, or set model.conv=[]."
        )
    height, width, features = input_shape if stages else (1, 1, math.prod(input_shape))
    specs: list[LayerSpec] = []
    dropout = model.input_dropout

    def hidden(inputs: tuple[int, ...], units: int, positions: int, pieces: int) -> LayerSpec:
        shape = (*inputs, max(1, round(units * model.width)))
        pieces = pieces if ACTIVATIONS[model.activation].in_pieces else 1
        return LayerSpec(
            shape, positions, dropout, model.bias, model.norm, model.activation, pieces
        )

    for number, stage in enumerate(stages, 1):
        for channels in stage:
            specs.append(hidden((3, 3, features), channels, height * width, model.conv_pieces))
            features, dropout = specs[-1].kernel_shape[-1], 0.0
        whole = model.global_pool and number == len(stages)
        specs[-1] = specs[-1]._replace(pool="global" if whole else "half")
        height, width = (1, 1) if whole else (math.ceil(height / 2), math.ceil(width / 2))
        dropout = model.dropout
    features *= height * width
    for units in model.hidden:
        specs.append(hidden((features,), units, 1, model.dense_pieces))
        features, dropout = specs[-1].kernel_shape[-1], model.dropout
    specs.append(LayerSpec((features, outputs), 1, dropout, model.bias))
    return dict(zip(layer_names(model), specs, strict=True))

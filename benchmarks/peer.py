"""The same networks and probes in eager PyTorch, started from our weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from research.config import OptimizerConfig
from research.models.architecture import LayerSpec

ACTIVATIONS = {"sigmoid": nn.Sigmoid, "relu": nn.ReLU, "tanh": nn.Tanh, "linear": nn.Identity}
LOSSES = {
    "cross_entropy": nn.CrossEntropyLoss(),
    "binary_cross_entropy": nn.BCEWithLogitsLoss(),
    "summed_squared_error": nn.MSELoss(reduction="sum"),
}


class Noise(nn.Module):
    def forward(self, a: Tensor) -> Tensor:
        mu, sigma = torch.rand(2, a.shape[1], *[1] * (a.ndim - 2))
        scale = torch.randn_like(a).mul_(0.1).add_(1 + sigma / 4)
        return torch.addcmul(torch.rand_like(a).mul_(0.2).add_(mu - 0.6), scale, a)


class LpNorm(nn.BatchNorm2d):
    def __init__(self, width: int, p: float) -> None:
        super().__init__(width)
        self.p = p

    def forward(self, y: Tensor) -> Tensor:
        axes: Any = {"dim": (0, 2, 3), "keepdim": True}
        size = y.square() if self.p == 2 else y.abs()
        spread = size.amax(**axes) if self.p == math.inf else size.mean(**axes)
        squared = spread if self.p == 2 else spread.square()
        scale = self.weight[:, None, None] * torch.rsqrt(squared + self.eps)
        return torch.addcmul(self.bias[:, None, None] - y.mean(**axes) * scale, y, scale)


class Flatten(nn.Module):
    """With the channels last, as we do."""

    def forward(self, x: Tensor) -> Tensor:
        return x if x.ndim == 2 else x.permute(0, 2, 3, 1).flatten(1)


def _norm(name: str, width: int, is_conv: bool) -> Any:
    if name == "batch":
        return (nn.BatchNorm2d if is_conv else nn.BatchNorm1d)(width)
    return nn.GroupNorm(1, width) if name == "layer" else LpNorm(width, float(name[1:]))


def optimizer(config: OptimizerConfig, net: nn.Module) -> torch.optim.Optimizer:
    """The fused forms, which are PyTorch's fastest."""
    options = {"lr": config.learning_rate, "weight_decay": config.weight_decay, "fused": True}
    if config.name in ("sgd", "momentum"):
        momentum = config.momentum * (config.name == "momentum")
        return torch.optim.SGD(net.parameters(), momentum=momentum, **options)
    kind = torch.optim.Adam if config.name == "adam" else torch.optim.AdamW
    return kind(net.parameters(), **options)


def tensor(array: Any) -> Tensor:
    return torch.as_tensor(np.array(array))


def network(specs: Mapping[str, LayerSpec], params: Mapping[str, Any]) -> nn.Sequential:
    """One child a layer."""
    return nn.Sequential(*(_layer(spec, params[name]) for name, spec in specs.items()))


def _layer(spec: LayerSpec, params: Mapping[str, Any]) -> nn.Sequential:
    kernel, is_conv = tensor(params["kernel"]), len(spec.kernel_shape) == 4
    sizes, options = kernel.shape[-2:], {"bias": "bias" in params, "dtype": kernel.dtype}
    affine = nn.Conv2d(*sizes, 3, padding=1, **options) if is_conv else nn.Linear(*sizes, **options)
    affine.weight.data = (kernel.permute(3, 2, 0, 1) if is_conv else kernel.T).contiguous()
    if "bias" in params:
        affine.bias.data = tensor(params["bias"])
    parts: list[nn.Module] = [affine] if is_conv else [Flatten(), affine]
    if "scale" in params:
        norm = _norm(spec.norm.removeprefix("noisy_"), spec.kernel_shape[-1], is_conv).to(
            kernel.dtype
        )
        norm.weight.data, norm.bias.data = tensor(params["scale"]), tensor(params["offset"])
        parts.append(norm)
    parts += [Noise()] * (spec.norm in ("noisy_batch", "noise"))
    parts += [ACTIVATIONS[spec.activation]()] * (spec.activation != "linear")
    parts += [nn.MaxPool2d(2, ceil_mode=True)] * (spec.pool == "half")
    return nn.Sequential(*parts)


def gradients(loss: Tensor, module: nn.Module) -> Sequence[Tensor]:
    return torch.autograd.grad(loss, list(module.parameters()))


def flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in tensors])


def move(module: nn.Module, direction: Sequence[Tensor], size: float) -> None:
    with torch.no_grad():
        torch._foreach_add_(list(module.parameters()), list(direction), alpha=size)


def drift(
    net: nn.Sequential, criterion: nn.Module, x: Tensor, y: Tensor, rate: float, *, shared: bool
) -> np.ndarray:
    """(l2, cosine) by layer. `shared` reuses updated layers' outputs, and stops backward early."""
    saved = [p.detach().clone() for p in net.parameters()]
    criterion(net(x), y).backward()
    before = [[p.grad for p in layer.parameters()] for layer in net]
    net.zero_grad()
    rows, hidden = [], x
    for i, layer in enumerate(net):
        if shared:
            after = gradients(criterion(net[i:](hidden), y), layer) if i else before[0]
        else:
            criterion(net(x), y).backward()
            after = [p.grad for p in layer.parameters()]
            net.zero_grad()
        a, b = flat(before[i]), flat(after)
        rows.append([float((a - b).norm()), float(torch.cosine_similarity(a, b, 0, eps=0))])
        move(layer, before[i], -rate)
        if shared:
            with torch.no_grad():
                hidden = layer(hidden)
    _restore(net, saved)
    return np.array(rows).T


def step_sweep(
    net: nn.Module, criterion: nn.Module, x: Tensor, y: Tensor, sizes: Sequence[float]
) -> np.ndarray:
    """(loss, gradient change) by size."""
    saved = [p.detach().clone() for p in net.parameters()]
    gradient, rows = gradients(criterion(net(x), y), net), []
    for size in sizes:
        move(net, gradient, -size)
        loss = criterion(net(x), y)
        rows.append([loss.item(), float((flat(gradients(loss, net)) - flat(gradient)).norm())])
        _restore(net, saved)
    return np.array(rows).T


def _restore(net: nn.Module, saved: Sequence[Tensor]) -> None:
    with torch.no_grad():
        for parameter, value in zip(net.parameters(), saved, strict=True):
            parameter.copy_(value)

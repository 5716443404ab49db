"""The same networks and probes in eager PyTorch, started from our weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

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


def tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array))


def network(specs: Mapping[str, LayerSpec], params: Mapping[str, Any]) -> nn.Sequential:
    """One child a layer. Dense layers after convolutions assume a 1 x 1 map, as VGG leaves."""
    return nn.Sequential(*(_layer(spec, params[name]) for name, spec in specs.items()))


def _layer(spec: LayerSpec, params: Mapping[str, Any]) -> nn.Sequential:
    kernel, is_conv = tensor(params["kernel"]), len(spec.kernel_shape) == 4
    sizes, options = kernel.shape[-2:], {"bias": "bias" in params, "dtype": kernel.dtype}
    affine = nn.Conv2d(*sizes, 3, padding=1, **options) if is_conv else nn.Linear(*sizes, **options)
    affine.weight.data = (kernel.permute(3, 2, 0, 1) if is_conv else kernel.T).contiguous()
    if "bias" in params:
        affine.bias.data = tensor(params["bias"])
    parts: list[nn.Module] = [affine] if is_conv else [nn.Flatten(), affine]
    if "scale" in params:
        norm = (nn.BatchNorm2d if is_conv else nn.BatchNorm1d)(spec.width, dtype=kernel.dtype)
        norm.weight.data, norm.bias.data = tensor(params["scale"]), tensor(params["offset"])
        parts.append(norm)
    parts += [Noise()] * (spec.norm == "noisy_batch")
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

"""The half that played no part in choosing the thresholds: 16 healthy, and 2 of each fault."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, nn

from benchmarks.diagnosis.case import (
    Batch,
    Case,
    cross_entropy,
    filled,
    first_unit_copied,
    one_entry,
    squared_error,
    summed_cross_entropy,
    times,
)
from benchmarks.diagnosis.families import Shape


def with_root_penalty(model: Any, batch: Batch) -> Array:
    """The root of a sum of squares has no slope at 0, where the biases start."""
    return cross_entropy(model, batch) + 1e-3 * jnp.sqrt(jnp.square(model.hidden_1.bias[...]).sum())


ZERO = filled(0)
# fmt: off
CASES = [
    Case("deep ReLU MLP", None, "linen", Shape("mlp", 12, 48), rate=1e-3, seed=101),
    Case("sigmoid MLP", None, "nnx", Shape("mlp", 2, 48, nn.sigmoid, gain=1), rate=1e-2, seed=102),
    Case("tanh MLP, summed loss", None, "linen", Shape("mlp", 5, 32, nn.tanh, gain=1),
         loss=summed_cross_entropy, optimizer="sgd", rate=3e-3, seed=103),
    Case("ReLU MLP, batch of 4", None, "nnx", Shape("mlp", 3, 32), batch_size=4, seed=104),
    Case("BatchNorm MLP, raw pixels", None, "linen", Shape("mlp", 6, 32, norm="batch"),
         spoil=times(255), optimizer="sgd", rate=0.1, seed=105),
    Case("SiLU MLP, zero head, dropout", None, "nnx", Shape("mlp", 3, 48, nn.silu, dropout=0.1),
         {"head/kernel": ZERO}, seed=106),
    Case("conv net, a few dead filters", None, "nnx", Shape("conv", 3, 16),
         {"hidden_1/bias": filled(-8, 0.2)}, seed=107),
    Case("ELU conv net, squared error", None, "linen", Shape("conv", 2, 8, nn.elu, gain=1),
         loss=squared_error, seed=108),
    Case("BatchNorm conv net", None, "linen", Shape("conv", 4, 8, norm="batch"),
         optimizer="sgd", rate=0.05, seed=109),
    Case("ResNet, zero scales and head", None, "linen", Shape("residual", 2, 8, norm="batch"),
         {"branch_norm_*/scale": ZERO, "head/kernel": ZERO}, seed=110),
    Case("ResNet, zero branch kernels", None, "nnx", Shape("residual", 3, 8),
         {"branch_?/kernel": ZERO}, optimizer="sgd", rate=0.05, seed=111),
    Case("LayerNorm ResNet", None, "nnx", Shape("residual", 2, 8, nn.gelu, "layer"), seed=112),
    Case("transformer with tokens", None, "nnx",
         Shape("transformer", 2, 16, nn.gelu, "layer", gain=1, tokens=True), seed=113),
    Case("transformer, small weights", None, "linen",
         Shape("transformer", 2, 32, nn.gelu, "layer", gain=0.12), seed=114),
    Case("transformer, zero projections", None, "linen",
         Shape("transformer", 1, 32, norm="layer", gain=1),
         {"*/out/kernel": ZERO, "branch_?/kernel": ZERO}, seed=115),
    Case("leaky MLP, tiny head", None, "nnx", Shape("mlp", 4, 32, nn.leaky_relu),
         {"head/kernel": times(1e-4)}, optimizer="sgd", rate=0.1, seed=116),

    Case("constant conv net", "symmetric_units", "linen", Shape("conv", 2, 8, nn.tanh),
         {"*/kernel": filled(0.02)}, seed=121),
    Case("transformer, copied units", "symmetric_units", "nnx",
         Shape("transformer", 1, 16, nn.gelu, "layer", gain=1),
         {"hidden_0/kernel": first_unit_copied, "branch_0/kernel": filled(0.05)}, seed=122),
    Case("ResNet, gradient stopped", "no_gradient", "nnx",
         Shape("residual", 2, 8, norm="batch", cut_after=0), seed=123),
    Case("transformer, zero queries and keys", "no_gradient", "linen",
         Shape("transformer", 1, 16, nn.gelu, "layer", gain=1),
         {"*/query/kernel": ZERO, "*/key/kernel": ZERO}, seed=124),
    Case("deep sigmoid conv net", "vanishing_gradient", "nnx",
         Shape("conv", 8, 8, nn.sigmoid, gain=1), optimizer="sgd", rate=0.1, seed=125),
    Case("ReLU MLP, small weights", "vanishing_gradient", "linen", Shape("mlp", 9, 32, gain=0.3),
         optimizer="sgd", rate=0.1, seed=126),
    Case("ResNet, large weights", "exploding_gradient", "linen", Shape("residual", 4, 8, gain=4),
         optimizer="sgd", rate=0.01, seed=127),
    Case("transformer without norms", "exploding_gradient", "nnx",
         Shape("transformer", 3, 16, gain=3), optimizer="sgd", rate=0.01, seed=128),
    Case("conv net, negative offsets", "dead_units", "linen", Shape("conv", 3, 16, norm="batch"),
         {"norm_1/bias": filled(-6)}, seed=129),
    Case("transformer, negative biases", "dead_units", "nnx",
         Shape("transformer", 2, 16, nn.gelu, "layer", gain=1),
         {"hidden_1/bias": filled(-9, 0.9)}, seed=130),
    Case("sigmoid MLP, raw pixels", "saturated_units", "linen", Shape("mlp", 2, 32, nn.sigmoid),
         spoil=times(255), optimizer="sgd", rate=0.1, seed=131),
    Case("tanh conv net, large biases", "saturated_units", "nnx",
         Shape("conv", 3, 8, nn.tanh, gain=1), {"hidden_1/bias": filled(6)},
         optimizer="sgd", rate=0.1, seed=132),
    Case("ResNet, infinite pixel", "non_finite", "linen", Shape("residual", 1, 8, norm="batch"),
         spoil=one_entry(np.inf), seed=133),
    Case("MLP, root of zero in the loss", "non_finite", "nnx", Shape("mlp", 3, 32),
         loss=with_root_penalty, seed=134),
    Case("conv net, SGD at 20", "step_too_large", "nnx", Shape("conv", 2, 8),
         optimizer="sgd", rate=20, seed=135),
    Case("transformer, Adam at 1", "step_too_large", "linen",
         Shape("transformer", 1, 16, nn.gelu, "layer", gain=1), rate=1.0, seed=136),
]
# fmt: on

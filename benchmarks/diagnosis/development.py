"""The half on which the thresholds were tried: 16 healthy, and 2 of each fault."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, nn

from benchmarks.diagnosis.case import (
    Batch,
    Case,
    filled,
    first_unit_copied,
    one_entry,
    squared_error,
    summed_cross_entropy,
    times,
)
from benchmarks.diagnosis.families import Shape


def log_of_logits(model: Any, batch: Batch) -> Array:
    """Takes the outputs for probabilities."""
    return -jnp.take_along_axis(jnp.log(model(batch[0])), batch[1][:, None], 1).mean()


ZERO = filled(0)
# fmt: off
CASES = [
    Case("ReLU MLP", None, "nnx", Shape("mlp", 2, 32), optimizer="sgd", rate=0.1),
    Case("deep narrow ReLU MLP", None, "nnx", Shape("mlp", 10, 24), seed=1),
    Case("ReLU MLP, LeCun weights", None, "linen", Shape("mlp", 8, 32, gain=1), seed=2),
    Case("sigmoid MLP, zero head", None, "linen", Shape("mlp", 1, 32, nn.sigmoid, gain=1),
         {"head/kernel": ZERO}, rate=1e-2, seed=3),
    Case("tanh MLP, batch of 2", None, "nnx", Shape("mlp", 2, 32, nn.tanh, gain=1),
         batch_size=2, seed=4),
    Case("LayerNorm MLP, squared error", None, "linen", Shape("mlp", 3, 32, nn.gelu, "layer"),
         loss=squared_error, rate=1e-2, seed=5),
    Case("MLP, a few dead units", None, "nnx", Shape("mlp", 3, 32, dropout=0.1),
         {"hidden_0/bias": filled(-20, 0.25)}, seed=6),
    Case("conv net, summed loss", None, "linen", Shape("conv", 2, 8),
         loss=summed_cross_entropy, optimizer="sgd", rate=2e-3, seed=7),
    Case("BatchNorm conv net, raw pixels", None, "nnx", Shape("conv", 2, 8, norm="batch"),
         spoil=times(255), seed=8),
    Case("tanh conv net", None, "nnx", Shape("conv", 2, 8, nn.tanh, gain=1),
         optimizer="sgd", rate=0.2, seed=9),
    Case("ResNet, zero scales", None, "nnx", Shape("residual", 2, 8, norm="batch"),
         {"branch_norm_*/scale": ZERO}, optimizer="sgd", rate=0.1, seed=10),
    Case("ResNet, scales of 1e-6", None, "linen", Shape("residual", 1, 8, nn.gelu, "layer"),
         {"branch_norm_*/scale": filled(1e-6)}, seed=11),
    Case("ResNet without norms", None, "linen", Shape("residual", 3, 8), seed=12),
    Case("transformer", None, "linen",
         Shape("transformer", 1, 16, nn.gelu, "layer", gain=1, tokens=True), rate=1e-2, seed=13),
    Case("transformer, zero head", None, "nnx", Shape("transformer", 2, 16, norm="layer", gain=1),
         {"head/kernel": ZERO}, seed=14),
    Case("transformer, dropout", None, "nnx",
         Shape("transformer", 1, 32, nn.silu, "layer", gain=0.2, dropout=0.1), seed=15),

    Case("sigmoid MLP of zeros", "symmetric_units", "nnx", Shape("mlp", 2, 32, nn.sigmoid),
         {"*/kernel": ZERO}, optimizer="sgd", rate=0.5, seed=21),
    Case("ResNet, copied filters", "symmetric_units", "linen", Shape("residual", 1, 8),
         {"stem/kernel": first_unit_copied, "*_0/kernel": filled(0.01)}, seed=22),
    Case("MLP, gradient stopped", "no_gradient", "linen", Shape("mlp", 3, 32, cut_after=1),
         seed=23),
    Case("conv net, zero scale before ReLU", "no_gradient", "nnx",
         Shape("conv", 2, 8, norm="batch"), {"norm_1/scale": ZERO}, seed=24),
    Case("deep sigmoid MLP", "vanishing_gradient", "linen",
         Shape("mlp", 10, 32, nn.sigmoid, gain=1), optimizer="sgd", rate=0.1, seed=25),
    Case("conv net, small weights", "vanishing_gradient", "nnx",
         Shape("conv", 5, 8, nn.tanh, gain=0.1), optimizer="sgd", rate=0.1, seed=26),
    Case("MLP, unit normal weights", "exploding_gradient", "nnx", Shape("mlp", 6, 32, gain=5.7),
         optimizer="sgd", rate=0.01, seed=27),
    Case("conv net, raw pixels", "exploding_gradient", "linen", Shape("conv", 2, 8),
         spoil=times(255), optimizer="sgd", rate=0.01, seed=28),
    Case("MLP, negative biases", "dead_units", "linen", Shape("mlp", 3, 32),
         {"hidden_1/bias": filled(-5)}, seed=29),
    Case("ResNet, most filters dead", "dead_units", "nnx", Shape("residual", 1, 16),
         {"stem/bias": filled(-10, 0.85)}, seed=30),
    Case("tanh MLP, large weights", "saturated_units", "nnx", Shape("mlp", 3, 32, nn.tanh, gain=15),
         optimizer="sgd", rate=0.1, seed=31),
    Case("sigmoid conv net, negative biases", "saturated_units", "linen",
         Shape("conv", 2, 8, nn.sigmoid), {"hidden_0/bias": filled(-9)},
         optimizer="sgd", rate=0.1, seed=32),
    Case("transformer, NaN weight", "non_finite", "nnx", Shape("transformer", 1, 16, norm="layer"),
         {"*/value/kernel": one_entry(np.nan)}, seed=33),
    Case("conv net, log of logits", "non_finite", "linen", Shape("conv", 1, 8),
         loss=log_of_logits, seed=34),
    Case("MLP, SGD at 10", "step_too_large", "linen", Shape("mlp", 3, 32),
         optimizer="sgd", rate=10, seed=35),
    Case("ResNet, Adam at 0.5", "step_too_large", "nnx", Shape("residual", 1, 8), rate=0.5,
         seed=36),
]
# fmt: on

"""How long `diagnose` takes on a million parameters, with tracing, compiling and trial steps."""

import time

import jax
import numpy as np
import optax
from jax import nn

from benchmarks.diagnosis.case import cross_entropy, digits
from benchmarks.diagnosis.families import Shape, build
from research.diagnosis.diagnose import diagnose
from research.objective import parameters

BATCH_SIZE = 64
# Each with the side of its images.
MODELS = {
    "MLP": (Shape("mlp", 5, 512), 8),
    "conv net": (Shape("conv", 8, 128, norm="batch"), 32),
    "transformer": (Shape("transformer", 8, 128, nn.gelu, "layer", gain=1), 8),
}


def show_speeds() -> None:
    for name, (shape, side) in MODELS.items():
        model = build("nnx", shape, seed=0)
        count = sum(map(np.size, jax.tree.leaves(parameters(model))))
        x, y = (array[:BATCH_SIZE] for array in digits())
        batch = x.repeat(side // 8, 1).repeat(side // 8, 2), y
        for label, optimizer in (("alone", None), ("with Adam", optax.adam(1e-4))):
            jax.clear_caches()
            wall, cpu = time.perf_counter(), time.process_time()
            diagnose(model, cross_entropy, batch, optimizer=optimizer)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            print(f"{name}, {count:,} parameters, {label}: {wall:.1f} s ({cpu:.1f} CPU-s)")

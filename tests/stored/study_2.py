"""The launched runs of workdir_2, which release 0.2.0 wrote. Two were stopped at step 2."""

from flax import nnx

import research
from research.models.own import MODELS


class Net(nnx.Module):
    def __init__(self, config, shape, outputs, rngs, units=3):
        self.stem = nnx.Linear(shape[-1], units, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(units, momentum=0.9, rngs=rngs)
        self.drop = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(units, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.norm(self.stem(x)))))


MODELS["net"] = Net


def runs(scale):
    fields = {"data.name": "xor", "optimizer.name": "momentum", "probes": {"drift": 2}}
    run = research.RunConfig().set(fields, batch_size=None, steps=4, weights_every=2)
    zeros = run.set(hidden=(3,), init="zeros", checkpoint_every=0)
    own = run.set({"model.name": "net", "model.options.units": 4}, checkpoint_every=0)
    noisy = run.set(hidden=(3,), norm="batch", dropout=0.2, batch_size=3)
    stopped = [config.set(tag="stopped", checkpoint_every=2) for config in (own, noisy)]
    return [zeros, zeros.set(seed=1), own, *stopped]

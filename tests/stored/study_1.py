"""The runs of workdir_1, which release 0.1.0 wrote. The last one was stopped at step 2."""

import research


def runs(scale):
    fields = {"data.name": "xor", "optimizer.name": "adam", "probes": {"drift": 2}}
    run = research.RunConfig().set(fields, hidden=(3,), batch_size=None, steps=4, weights_every=2)
    noisy = run.set(tag="stopped", norm="batch", dropout=0.2, batch_size=3, checkpoint_every=2)
    return [run.set(seed=0, checkpoint_every=0), run.set(seed=1, checkpoint_every=0), noisy]

"""Which activation, from which start? After Mishkin and Matas (2015).

    python launch.py --config=init_activation --scale=small

This takes about 170 CPU-minutes. Expect a thin, deep conv net to learn from some initializers and
not from others, and from none with sigmoid units.
"""

from research.config import RunConfig, Scale

FITNET_4 = ((32, 32, 32, 48, 48), (80,) * 6, (128,) * 6)
INITIALIZERS = ("lsuv", "orthogonal", "scaled_orthogonal", "fan_in_uniform", "he")
ACTIVATIONS = ("maxout", "relu", "very_leaky_relu", "tanh", "sigmoid", "elu", "leaky_relu")
QUICK_GRID = ("lsuv", "fan_in_uniform", "he"), ("maxout", "relu", "tanh", "sigmoid")


def runs(scale: Scale) -> list[RunConfig]:
    """One arm for each initializer with each activation."""
    paper = RunConfig().set(
        {"data.name": "cifar10", "optimizer.name": "momentum"},
        scaling="contrast",
        augment=True,
        conv=FITNET_4,
        global_pool=True,
        hidden=(500,),
        dense_pieces=5,
        dropout=0.2,
        input_dropout=0.2,
        learning_rate=0.01,
        weight_decay=5e-4,
        schedule="step",
        drops=(4 / 9, 6 / 9, 8 / 9),
        steps=90_000,
    )
    # Dense, since conv nets deep enough for the start to matter would take many minutes.
    narrow = paper.set({"data.name": "mnist_5k"}, conv=(), hidden=(32,) * 16, dense_pieces=2)
    narrow = narrow.set(augment=False, dropout=0, input_dropout=0, batch_size=64)
    base, seeds = {
        "quick": (narrow.set(steps=450, eval_every=0, checkpoint_every=0), 6),
        "small": (paper.set(width=0.5, batch_size=64, steps=1080, eval_every=0), 1),
        "paper": (paper, 3),
    }[scale]
    base = base.set(weights_every=0, probes={"layer_stats": base.train.steps})
    initializers, activations = QUICK_GRID if scale == "quick" else (INITIALIZERS, ACTIVATIONS)
    return [
        base.set(init=init, activation=activation, seed=seed)
        for seed in range(seeds)
        for init in initializers
        for activation in activations
    ]

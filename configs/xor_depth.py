"""Sigmoid against ReLU in a deep net, on XOR.

    python launch.py --config=xor_depth --scale=paper

Expect ten sigmoid layers to stay at chance, where other activations and shallow sigmoid nets learn.
"""

from research.config import RunConfig, Scale

ACTIVATIONS = ("sigmoid", "tanh", "relu", "leaky_relu", "elu", "maxout")
INITIALIZERS = ("zeros", "uniform", "normal", "glorot", "he", "lecun", "orthogonal")


def runs(scale: Scale) -> list[RunConfig]:
    """The deep net with each activation, then other depths and other initializers."""
    quick = scale == "quick"
    steps = 10_000 if quick else 200_000
    base = RunConfig().set(
        {"data.name": "xor"},
        hidden=(5,) * 10,
        init="uniform",
        loss="binary_cross_entropy",
        batch_size=None,
        weights_every=0,
        checkpoint_every=0,
    )
    deep = base.set(
        tag="deep",
        learning_rate=0.01,
        steps=steps,
        log_every=20 if quick else 100,
        probes={"layer_stats": steps // 20, "activations": steps // 10},
    )
    # The rate at which the lecture's two-layer net learns XOR.
    brief = base.set(learning_rate=0.1, steps=10_000, log_every=20)
    depths = (1, 2, 4, 10) if quick else range(1, 11)
    initializers = ("uniform", "glorot", "he") if quick else INITIALIZERS
    variants = [brief.set(tag="depth", hidden=(5,) * depth) for depth in depths]
    variants += [brief.set(tag="init", init=name) for name in initializers]
    compared = ("sigmoid", "relu") if quick else ACTIVATIONS
    return [deep.set(activation=name, seed=i) for name in compared for i in range(64)] + [
        variant.set(activation=name, seed=i)
        for variant in variants
        for name in compared
        for i in range(16)
    ]

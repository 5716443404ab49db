"""What happens when every weight starts at zero?

    python launch.py --config=zero_init --scale=paper

This takes about a minute and a half on two cores. Expect the sigmoid net's units to stay copies of
each other, and only the output bias of the ReLU and tanh nets to move. The paper scale saves all
14,041 states of the three zero-initialized runs.
"""

from research.config import RunConfig, Scale


def runs(scale: Scale) -> list[RunConfig]:
    """Each activation from all-zero weights, and from two starts that serve as controls."""
    data, steps = ("mnist_5k", 1500) if scale == "quick" else ("mnist", 30 * 468)
    base = RunConfig().set(
        {"data.name": data},
        hidden=(200, 100),
        learning_rate=0.01,
        batch_size=128,
        steps=steps,
        eval_every=steps // 30,
        probes={"layer_stats": steps // 60},
    )
    starts = [
        base.set(tag="zeros", init="zeros", weights_every=1),
        base.set(tag="glorot", init="glorot"),
        base.set(tag="last_zero", init="glorot", layer_init={"layer_3": "zeros"}),
    ]
    return [start.set(activation=name) for start in starts for name in ("sigmoid", "tanh", "relu")]

"""What happens when every weight starts at zero?

    python launch.py --config=zero_init --scale=paper

This takes about a minute and a half on two cores. Expect the sigmoid net's units to stay copies of
each other, and only the output bias of the ReLU and tanh nets to move. The paper scale saves all
14,041 states of the three zero-initialized runs.
"""

from research.config import RunConfig, Scale


def runs(scale: Scale) -> list[RunConfig]:
    """Each activation from all-zero weights, and from two starts that serve as controls."""
    paper = RunConfig().set(
        {"data.name": "mnist"}, hidden=(200, 100), learning_rate=0.01, batch_size=128, steps=14_040
    )
    # At the paper's rate, a sigmoid control needs thousands of steps to leave guessing.
    quick = paper.set({"data.name": "mnist_5k"}, learning_rate=0.1, steps=600)
    base, seeds = (quick.set(checkpoint_every=0), 6) if scale == "quick" else (paper, 1)
    base = base.set(eval_every=base.train.steps // 30)
    probes = {"layer_stats": base.train.steps // 60}
    # The symmetry is exact, so one seed shows it. Whether a control learns depends on chance.
    zeros = base.set(tag="zeros", init="zeros", weights_every=1, probes=probes)
    glorot = base.set(weights_every=0) if scale == "quick" else base.set(probes=probes)
    controls = [
        glorot.set(tag="glorot", init="glorot"),
        glorot.set(tag="last_zero", init="glorot", layer_init={"layer_3": "zeros"}),
    ]
    starts = [zeros, *(control.set(seed=seed) for control in controls for seed in range(seeds))]
    return [start.set(activation=name) for start in starts for name in ("sigmoid", "tanh", "relu")]

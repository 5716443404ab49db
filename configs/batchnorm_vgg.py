"""Why does BatchNorm help? A VGG on CIFAR-10, after Santurkar et al. (2018).

    python launch.py --config=batchnorm_vgg --scale=small

This takes about 52 CPU-minutes. Expect BatchNorm to smooth the landscape, and to train faster even
with noise that shifts every activation distribution at every step.
"""

from research.config import RunConfig, Scale


def runs(scale: Scale) -> list[RunConfig]:
    """The plain net, BatchNorm and noisy BatchNorm, then other norms and other rates."""
    import research.analysis.theorem  # noqa: F401 (It registers the probe norm_gradient.)

    vgg = RunConfig().set(hidden=(), scaling="standard", learning_rate=0.1, batch_size=128)
    cifar = vgg.set({"data.name": "cifar10"})
    base, seeds, every = {
        "quick": (vgg.set(conv=(8, 16, 32), batch_size=32, steps=200), 1, 10),
        "small": (cifar.set(conv="vgg11", width=0.25, steps=3000), 3, 50),
        "paper": (cifar.set(conv="vgg16", steps=15_000), 3, 50),
    }[scale]

    def arm(norm: str, *probes: str) -> RunConfig:
        return base.set(norm=norm, probes=dict.fromkeys(("activations", *probes), every))

    plain = arm("none", "drift", "step_sweep")
    batch = arm("batch", "drift", "step_sweep").set({"probes.norm_gradient": 10 * every})
    repeated = [plain, batch, arm("noisy_batch")]
    single = [arm("noise"), *(arm(p, "step_sweep") for p in ("l1", "l2", "linf"))]
    single += [run.set(learning_rate=rate) for rate in (0.5, 0.01) for run in (plain, batch)]
    return [run.set(seed=seed) for seed in range(seeds) for run in repeated] + single

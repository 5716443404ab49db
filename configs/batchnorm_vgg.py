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
    # The quick scale cuts the width and keeps the depth, without which BatchNorm has little to do.
    narrow = vgg.set(conv="vgg11", width=1 / 16, batch_size=32, weights_every=0, checkpoint_every=0)
    base, seeds, every = {
        "quick": (narrow.set(steps=400), 9, 40),
        "small": (cifar.set(conv="vgg11", width=0.25, steps=3000), 3, 50),
        "paper": (cifar.set(conv="vgg16", steps=15_000), 3, 50),
    }[scale]

    def arm(norm: str, *probes: str) -> RunConfig:
        return base.set(norm=norm, probes=dict.fromkeys(("activations", *probes), every))

    probes = ("step_sweep",) if scale == "quick" else ("drift", "step_sweep")
    plain = arm("none", *probes)
    batch = arm("batch", *probes).set({"probes.norm_gradient": 10 * every})
    main = [plain, batch, arm("noisy_batch")]
    repeated = [run.set(seed=seed) for seed in range(seeds) for run in main]
    single = [arm("noise"), *(arm(p, "step_sweep") for p in ("l1", "l2", "linf"))]
    single += [run.set(learning_rate=rate) for rate in (0.5, 0.01) for run in (plain, batch)]
    return repeated if scale == "quick" else repeated + single

"""Why does BatchNorm help? A deep linear network, with exact gradients.

    python launch.py --config=batchnorm_dln --scale=paper

This takes about two minutes on two cores. Expect BatchNorm to train faster while its gradients
drift more. The summed loss and the uniform target matrix are inferred from the paper's plots; see
docs/studies.md.
"""

from research.config import RunConfig, Scale


def runs(scale: Scale) -> list[RunConfig]:
    """The plain net and BatchNorm at two rates, and the Lp norms at the higher one."""
    import research.analysis.theorem  # noqa: F401 (It registers the probe norm_gradient.)

    quick = scale == "quick"
    steps, seeds, every = (2000, 9, 100) if quick else (10_000, 5, 50)
    base = RunConfig().set(
        {"data.name": "linear"},
        hidden=(10,) * 24,
        activation="linear",
        bias=False,
        loss="summed_squared_error",
        batch_size=None,
        steps=steps,
        step_sizes=(0.01, 0.1, 1, 10, 30),
        weights_every=0,
        checkpoint_every=0,
    )
    landscape = {"step_sweep": every, "activations": every}
    plain = base.set(norm="none", probes={**landscape, "drift": every})
    batch = plain.set({"probes.norm_gradient": steps // 10}, norm="batch")
    arms = [arm.set(learning_rate=rate) for rate in (1e-6, 1e-7) for arm in (plain, batch)]
    others = () if quick else ("l1", "l2", "linf")
    arms += [base.set(norm=norm, learning_rate=1e-6, probes=landscape) for norm in others]
    return [arm.set(seed=seed) for seed in range(seeds) for arm in arms]

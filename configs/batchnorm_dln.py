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

    steps, seeds = (1000, 1) if scale == "quick" else (10_000, 5)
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
    landscape = {"step_sweep": 50, "activations": 50}
    plain = base.set(norm="none", probes={**landscape, "drift": 50})
    batch = base.set(norm="batch", probes={**landscape, "drift": 50, "norm_gradient": steps // 10})
    arms = [arm.set(learning_rate=rate) for rate in (1e-6, 1e-7) for arm in (plain, batch)]
    arms += [base.set(norm=p, learning_rate=1e-6, probes=landscape) for p in ("l1", "l2", "linf")]
    return [arm.set(seed=seed) for seed in range(seeds) for arm in arms]

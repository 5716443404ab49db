"""What does the loss surface look like? After Li et al. (2018) and Cohen et al. (2021).

    python launch.py --config=landscape --scale=small

Expect sharpness to rise to 2 / rate under full-batch descent, and to stay near it.
"""

from research.config import RunConfig, Scale


def runs(scale: Scale) -> list[RunConfig]:
    """A net with and without BatchNorm for the surfaces, and full-batch descent at some rates."""
    quick = scale == "quick"
    base = RunConfig().set({"data.name": "mnist_5k" if quick else "cifar10"}, scaling="standard")
    vgg = base.set(hidden=(), conv="vgg11")
    surface = {
        "quick": base.set(steps=500, weights_every=20, surface_points=21, surface_examples=1024),
        "small": vgg.set(width=0.25, steps=3000, weights_every=100),
        "paper": vgg.set(conv="vgg16", steps=15_000, weights_every=500, surface_points=51),
    }[scale].set(tag="surface")

    steps = {"quick": 2000, "small": 2500, "paper": 10_000}[scale]
    descent = base.set(
        tag="sharpness",
        examples=250 if quick else 5000,
        hidden=(64, 64) if quick else (200, 200),
        activation="tanh",
        init="fan_in_uniform",
        init_scale=3**-0.5,  # PyTorch's default, which the paper uses.
        loss="squared_error",
        batch_size=None,
        steps=steps,
        weights_every=0,
        probes={"sharpness": 100 if quick else 50},
    )
    surfaces = [surface.set(norm=norm) for norm in ("none", "batch")]
    # A net fits 250 examples, and stops getting sharper, before it reaches the higher limits.
    limits, seeds = ((50,), 6) if quick else ((50, 80, 110), 1)
    return surfaces + [
        descent.set(learning_rate=2 / limit, seed=seed) for limit in limits for seed in range(seeds)
    ]


def afterwards(run: RunConfig) -> tuple[str, ...]:
    """The probes to take of a run once it is stored."""
    return ("surface", "trajectory") if run.tag == "surface" else ()

"""One run to vary: a VGG with BatchNorm.

    python launch.py --config=vgg --scale=small --set probes.drift=50

The quick scale is a narrow net on 5,000 digits, the small one a quarter-width VGG-11 on CIFAR-10,
and the paper one a VGG-16. Expect a report with the training curves and each probe that you set.
"""

from research.config import RunConfig, Scale


def runs(scale: Scale) -> list[RunConfig]:
    """The one run."""
    run = RunConfig().set(hidden=(), norm="batch", scaling="standard", learning_rate=0.1)
    cifar = run.set({"data.name": "cifar10"})
    return [
        {
            "quick": run.set(conv="vgg11", width=0.125, steps=300),
            "small": cifar.set(conv="vgg11", width=0.25, steps=3000),
            "paper": cifar.set(conv="vgg16", steps=15_000),
        }[scale]
    ]

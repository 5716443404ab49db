"""One run to vary: a 784-200-100-10 ReLU net on MNIST.

    python launch.py --config=mlp --sweep model.activation=sigmoid,relu --sweep seed=0,1,2

A quick run takes about five seconds on two cores, on 5,000 digits. The other scales train on all of
MNIST for 30 epochs. Expect a report that compares the arms.
"""

from research.config import RunConfig, Scale


def runs(scale: Scale) -> list[RunConfig]:
    """The one run."""
    run = RunConfig().set(hidden=(200, 100), init="glorot", learning_rate=0.1, steps=1000)
    return [run if scale == "quick" else run.set({"data.name": "mnist"}, steps=14_040)]

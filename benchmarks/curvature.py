"""Sharpness and loss surfaces, beside the PyTorch tools that do the same work."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import scipy.sparse.linalg
import torch
from jaxtyping import Array, PyTree, Scalar

import research
from benchmarks import peer, vgg
from benchmarks.ours import Bench
from benchmarks.timing import OURS, Row, race
from research import data
from research.probes.common import Loss
from research.probes.sharpness import sharpness
from research.probes.surface import filter_normalized_direction, loss_surface

ERROR = 1e-3
TorchBatch = tuple[torch.Tensor, torch.Tensor]
Estimator = Callable[[int, int], float]
"""Sharpness, given a number of iterations and a seed."""


def sharpness_row(
    work: str,
    loss: Loss,
    params: PyTree,
    batch: Any,
    model: torch.nn.Module,
    torch_batch: TorchBatch,
    seeds: int = 5,
    repeats: int = 5,
    earlier: PyTree | None = None,
) -> Row:
    """Each tool gets the fewest iterations that come within `ERROR` of the truth, seed by seed.

    `loss(params, batch)` must be the mean cross-entropy of `model`, in evaluation mode.
    `earlier` holds the weights one step before, to warm-start from.
    """
    measure = functools.partial(sharpness, loss, params, batch=batch)
    truth = float(measure(tolerance=ERROR / 10).value)

    def ours(iterations: int, seed: int, start: PyTree | None = None) -> float:
        budget = {"tolerance": 0.0, "max_iterations": iterations}
        return float(measure(key=jax.random.key(seed), start=start, **budget).value)

    def every_seed(name: str, estimate: Estimator) -> Callable[[], object]:
        budgets = [_fewest_iterations(name, estimate, seed, truth) for seed in range(seeds)]
        return lambda: [estimate(iterations, seed) for seed, iterations in enumerate(budgets)]

    estimators = {OURS: ours, **_peers(model.eval(), torch_batch)}
    starts = {"": None}
    if earlier is not None:
        starts[", warm"] = sharpness(loss, earlier, batch=batch).vector
        estimators[f"{OURS}, warm"] = functools.partial(ours, start=starts[", warm"])
    rivals = {name: every_seed(name, estimate) for name, estimate in estimators.items()}
    units = dict.fromkeys(rivals, seeds)
    for how, start in starts.items():
        rivals[f"{OURS}{how}, default tolerance"] = lambda v=start: float(measure(start=v).value)
    return race(work, rivals, units, repeats)


def _fewest_iterations(name: str, estimate: Estimator, seed: int, truth: float) -> int:
    for iterations in [*range(3, 20), *range(20, 50, 3), *range(50, 201, 10)]:
        if abs(estimate(iterations, seed) / truth - 1) <= ERROR:
            return iterations
    raise AssertionError(f"{name} never came within {ERROR:.1%} of {truth}.")


def _peers(model: torch.nn.Module, batch: TorchBatch) -> dict[str, Estimator]:
    import curvlinops
    import hessian_eigenthings
    import pyhessian

    criterion = torch.nn.CrossEntropyLoss()

    def with_pyhessian(iterations: int, seed: int) -> float:
        torch.manual_seed(seed)
        model.zero_grad()
        with warnings.catch_warnings(action="ignore"):  # It calls backward(create_graph=True).
            hessian = pyhessian.hessian(model, criterion, data=batch, cuda=batch[0].is_cuda)
        return hessian.eigenvalues(maxIter=iterations, tol=0)[0][0]

    def with_eigenthings(iterations: int, seed: int) -> float:
        hessian = hessian_eigenthings.HessianOperator(
            model, [batch], hessian_eigenthings.supervised_loss(criterion)
        )
        result = hessian_eigenthings.lanczos(
            hessian, k=1, max_iter=iterations, which="LA", seed=seed
        )
        return float(result.eigenvalues[0])

    def with_curvlinops(iterations: int, seed: int) -> float:
        hessian = curvlinops.HessianLinearOperator(
            model, criterion, list(model.parameters()), [batch], check_deterministic=False
        ).to_scipy()
        start = np.random.default_rng(seed).standard_normal(hessian.shape[0], np.float32)
        # So loose a tolerance stops ARPACK after its first `ncv` Lanczos steps.
        values, _ = scipy.sparse.linalg.eigsh(
            hessian, 1, which="LA", v0=start, ncv=iterations, tol=1
        )
        return float(values[0])

    return {
        "pyhessian": with_pyhessian,
        "hessian-eigenthings": with_eigenthings,
        "curvlinops": with_curvlinops,
    }


def surface_row(
    work: str,
    loss: Loss,
    params: PyTree,
    batch: Any,
    to_torch: Callable[[PyTree], torch.nn.Module],
    torch_batch: TorchBatch,
    points: int = 51,
    repeats: int = 3,
) -> Row:
    """`to_torch` builds the model with given weights; it also carries the directions over."""
    key = jax.random.key(0)
    directions = [filter_normalized_direction(params, key) for key in jax.random.split(key)]
    centre, first, second = (list(to_torch(tree).parameters()) for tree in [params, *directions])
    model, axis = copy.deepcopy(to_torch(params)).eval(), np.linspace(-1, 1, points)
    found = {}

    def ours() -> None:
        found[OURS] = np.asarray(loss_surface(loss, params, key, batch=batch, points=points).loss)

    @torch.inference_mode()
    def at(x: float, y: float) -> float:
        for weight, w, dx, dy in zip(model.parameters(), centre, first, second, strict=True):
            weight.copy_(w).add_(dx, alpha=x).add_(dy, alpha=y)
        return float(torch.nn.functional.cross_entropy(model(torch_batch[0]), torch_batch[1]))

    def theirs() -> None:
        found["PyTorch"] = np.array([[at(x, y) for x in axis] for y in axis])

    row = race(work, {OURS: ours, "PyTorch": theirs}, repeats=repeats)
    np.testing.assert_allclose(found[OURS], found["PyTorch"], rtol=1e-3)
    return row


def _mlp_loss(params: PyTree, batch: tuple[Array, Array]) -> Scalar:
    x, labels = batch
    for kernel, bias in params[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    logits = x @ params[-1][0] + params[-1][1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _torch_mlp(params: PyTree) -> torch.nn.Module:
    layers: list[torch.nn.Module] = []
    for kernel, bias in params:
        linear = torch.nn.Linear(*kernel.shape)
        weights = {"weight": np.array(kernel).T, "bias": np.array(bias)}
        linear.load_state_dict({name: peer.tensor(w) for name, w in weights.items()})
        layers += [linear, torch.nn.ReLU()]
    return torch.nn.Sequential(*layers[:-1])


@functools.cache
def _trained_mlp(steps: int = 100) -> tuple[PyTree, tuple[Array, Array], TorchBatch]:
    """A 784-200-100-10 ReLU net after steps of descent on 4,096 digits."""
    digits = data.load("mnist_5k")
    assert digits.x_test is not None and digits.y_test is not None
    images = np.concatenate([digits.x_train, digits.x_test])[:4096].reshape(-1, 784)
    images = images.astype(np.float32) / 255
    labels = np.concatenate([digits.y_train, digits.y_test])[:4096]
    batch = jax.device_put((images, labels))
    shapes = [(784, 200), (200, 100), (100, 10)]
    params = [
        (jax.nn.initializers.glorot_uniform()(key, shape), np.zeros(shape[1], np.float32))
        for key, shape in zip(jax.random.split(jax.random.key(0), 3), shapes, strict=True)
    ]
    gradient = jax.jit(jax.grad(_mlp_loss))
    for _ in range(steps):
        params = jax.tree.map(lambda w, g: w - 0.1 * g, params, gradient(params, batch))
    return params, batch, (torch.tensor(images), torch.tensor(labels).long())


def mlp_sharpness() -> Row:
    params, batch, torch_batch = _trained_mlp()
    work = "Sharpness to 0.1%: MLP, 4,096 digits"
    theirs = _torch_mlp(params), torch_batch
    return sharpness_row(work, _mlp_loss, params, batch, *theirs, earlier=_trained_mlp(99)[0])


def mlp_surface() -> Row:
    params, batch, torch_batch = _trained_mlp()
    work = "Loss surface, 51 x 51: MLP, 4,096 digits"
    return surface_row(work, _mlp_loss, params, batch, _torch_mlp, torch_batch)


def _vgg(
    examples: int,
) -> tuple[Loss, PyTree, Any, Callable[[PyTree], torch.nn.Module], TorchBatch]:
    """The plain quarter-width VGG-11 after 100 steps."""
    bench = Bench(vgg.vgg11(width=0.25, norm="none", steps=100, eval_every=0))
    replay = research.replay(research.load(bench.launch())[0], bench.data_dir)
    x, labels = bench.examples(slice(examples))

    def to_torch(params: PyTree) -> torch.nn.Module:
        return peer.network(bench.specs, params)

    loss, batch = replay.loss(training=False), replay.examples(examples)
    return loss, replay[-1].params, batch, to_torch, (x, labels)


def vgg_sharpness() -> Row:
    loss, params, batch, to_torch, torch_batch = _vgg(128)
    work = "Sharpness to 0.1%: quarter-width VGG-11, 128 images"
    return sharpness_row(work, loss, params, batch, to_torch(params), torch_batch, 1, 3)


def vgg_surface() -> Row:
    return surface_row("Loss surface, 11 x 11: quarter VGG-11, 128 images", *_vgg(128), 11)


ROWS = {row.__name__: row for row in (mlp_sharpness, mlp_surface, vgg_sharpness, vgg_surface)}

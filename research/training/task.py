"""What is trained: a model's initial weights, its batches and its loss, over any pytrees."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree, Scalar

from research.config import ModelConfig
from research.cpu import without_rewrites
from research.data.batches import Source, Split, batch_indices
from research.errors import InputError, blamed_on, check_call, customary
from research.losses import LOSSES, Criterion, Loss
from research.models.own import MODELS, mode_keywords, state_of, trainable, written
from research.objective import Parts, path_name, scalar_loss
from research.store.reader import array_key
from research.tracing.graph import graph_of, multiplications
from research.tracing.layers import layer_groups, leaf_paths
from research.tracing.program import LOCAL, Program, digest, run_once, trace
from research.tracing.sites import elementwise_leaves
from research.training.modes import check_evaluation, check_training

INIT, NOISE, DATA, DIRECTIONS = range(4)  # The independent random streams of a seed.
INIT_EXAMPLES = 256  # For initializers that are fitted to data.
MAX_PARAMETERS = 2 * 10**9  # Arrays are indexed in 32 bits.
NOT_KERNELS = ("bias", "scale", "embedding")  # Flax's names, whatever their shapes.
ANY_SEED = np.uint32(0)  # It stands for every seed in a trace.

_BUILD = (
    "It is called as build(config, input_shape, outputs, rngs, **options), so register, say, "
    "lambda config, input_shape, outputs, rngs: MyNet(outputs, rngs=rngs)."
)


def stream(seed: Any, purpose: int, step: Any = 0) -> PRNGKeyArray:
    """The key that a seed has for one purpose at one step."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), purpose), step)


class Task:
    """A model, its data and its loss, as the three pure functions `init`, `batch` and `loss`.

    Attributes:
      source: The data.
      criterion: The loss, with its value for guessing where that is known.
      batch_size: The number of examples in a step.
      sampler: `batch` as a traced program.
      example: The shapes of a batch.
      shapes: Those of the parameters, and of the model's other state.
      parameters: How many numbers are trained.
      layers: The paths of each layer's parameters, from the input to the output.
      multiplications: How many a forward pass over a batch takes; at least one a parameter.
    """

    def __init__(
        self, source: Source, model: ModelConfig, loss: str, batch_size: int | None, precision: str
    ) -> None:
        self.source, self._model, self._precision = source, model, precision
        self.batch_size = batch_size or source.train.size
        with blamed_on(f"The data {source.dataset.name!r}"):
            source.check(self.batch_size)
            self.criterion, self._outputs = _criterion(LOSSES[loss], source, self.batch_size)
            rows = jax.tree.map(lambda rows: rows[0], self.rows(0, range(1)))
            self.sampler = trace(self.batch, source.train, rows, ANY_SEED, 0, derivatives=False)
        self.example = self.sampler.shapes
        with blamed_on(f"The model {model.name or 'of the config'!r}"):
            build = functools.partial(self._build, *self._init_arguments(0, source.train))
            # A user's builder runs for real, since its model may close over arrays that it makes.
            parts = jax.eval_shape(Parts._make, build()) if model.name else jax.eval_shape(build)
        self.shapes: tuple[PyTree, PyTree] = parts[:2]
        self._rebuild: Any = parts.rebuild
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(parts.params))
        if not 0 < self.parameters <= MAX_PARAMETERS:
            raise InputError(
                f"The model has {self.parameters:,} parameters. It needs at least 1, and the limit "
                f"is {MAX_PARAMETERS:,}. Change model.hidden or model.width."
            )
        self.layers: dict[str, list[str]] = {}
        self.multiplications = self.parameters
        try:
            self._read_forward_pass()
            if model.name:
                self._check_modes()
        except (InputError, Warning):
            raise
        except Exception:  # It is raised again when this run trains, and the others go on.
            pass

    def init(self, seed: int, train: Split) -> tuple[PyTree, dict[str, Array]]:
        """The parameters that a seed starts from, and the model's other state."""
        arguments = self._init_arguments(seed, train)
        if self._model.name:  # Its builder may draw from NumPy, which a trace would do only once.
            return self._build(*arguments)[:2]
        return run_once(self.initializer, *arguments)

    def batch(self, train: Split, rows: Array | None, seed: Any, step: Any) -> PyTree:
        """The batch of a seed at a step, whose `rows` come from the method of that name."""
        key = stream(seed, DATA, step)
        if self.source.dataset.draw:
            return self.source.draw(key, self.batch_size, step)
        return self.source.batch(train, rows, key)

    def loss(
        self, params: PyTree, state: PyTree, batch: PyTree, key: Array, training: bool = True
    ) -> tuple[Scalar, tuple[dict[str, Scalar], PyTree, dict[str, Array]]]:
        """The loss; then its metrics, the new state and the parameters that it wrote to, by path.

        The key draws all noise.
        """
        # Its callers apply the speed rewrites, and the probes read the plain graph first.
        with jax.default_matmul_precision(self._precision), without_rewrites():
            model, mode = self._rebuild(params, state, key, training)
            result = self._call_loss(model, mode, batch, key, training)
        return scalar_loss(result), (
            _metrics(result),
            state_of(model, state),
            written(model, params),
        )

    def rows(self, seed: int, steps: range) -> np.ndarray | None:
        """The training examples of each of these steps. None means all that there are."""
        examples, size = self.source.train.size, self.batch_size
        return batch_indices(seed, steps, examples, size) if size < examples else None

    @functools.cached_property
    def initializer(self) -> Any:
        """`init` as a traced program, or a mark that the builder cannot be traced."""
        arguments = self._init_arguments(0, self.source.train)

        def traced() -> Program:
            return trace(lambda *given: self._build(*given)[:2], *arguments, derivatives=False)

        with contextlib.suppress(jax.errors.JAXTypeError):
            program = traced()
            # What a builder draws from NumPy without a seed is no part of its code.
            is_unseeded = self._model.name and digest(program) != digest(traced())
            return program.code.digest if is_unseeded else program
        return LOCAL

    @functools.cached_property
    def forward(self) -> Program:
        """`loss` in training mode, as a traced program."""
        return trace(self.loss, *self.shapes, self.example, jax.random.key(0))

    def kernels(self, params: PyTree) -> PyTree:
        """Shaped like the parameters, and true for those that weight decay acts on."""
        return jax.tree.unflatten(jax.tree.structure(params), self._are_kernels)

    @functools.cached_property
    def _are_kernels(self) -> list[bool]:
        (params, state), others = self.shapes, set()

        def look(state: PyTree, batch: PyTree, key: Array) -> None:
            graph = graph_of(lambda params: self.forward(params, state, batch, key)[0], params)
            others.update(elementwise_leaves(graph, jax.tree.leaves(batch)))

        jax.eval_shape(look, state, self.example, jax.random.key(0))
        names = [path.rpartition("/")[2] for path in leaf_paths(params)]
        return [
            leaf.ndim > 1 and name not in NOT_KERNELS and (name == "kernel" or i not in others)
            for i, (name, leaf) in enumerate(zip(names, jax.tree.leaves(params), strict=True))
        ]

    @property
    def is_tiny(self) -> bool:
        """Whether a step's time goes on calling kernels, and not on arithmetic."""
        return self.multiplications <= 20_000

    def _init_arguments(self, seed: int, train: Split) -> tuple[Any, ...]:
        count = min(train.size, INIT_EXAMPLES)
        rows = batch_indices(seed, range(1), train.size, count)[0] if count else None
        return np.uint32(seed), train, rows

    def _build(self, seed: Array, train: Split, rows: Any) -> Parts:
        builder, key = MODELS[self._model.name], stream(seed, INIT)
        inputs = self.example if self.source.train.y is None else self.example[0]
        input_shape = jax.tree.map(lambda leaf: leaf.shape[1:], inputs)
        arguments = self._model, input_shape, self._outputs, nnx.Rngs(key)
        options = customary(builder, example_batch=lambda: self.source.batch(train, rows))
        check_call(builder, _BUILD, *arguments, **options, **self._model.options)

        def use(model: Any, mode: dict[str, Any]) -> Any:
            batch = jax.tree.map(jnp.zeros_like, self.example)
            return self._call_loss(model, mode, batch, key, True)

        return trainable(builder(*arguments, **options, **self._model.options), key, use)

    def _call_loss(self, model: Any, mode: Any, batch: PyTree, key: Array, training: bool) -> Any:
        function = self.criterion.function
        # The model has drawn from `key` itself, so the loss gets another.
        own = mode_keywords(function, training, mode=mode, key=jax.random.fold_in(key, 2**31))
        check_call(function, "It is called as loss(model, batch).", model, batch, **own)
        return function(model, batch, **own)

    def _read_forward_pass(self) -> None:
        params, state = self.shapes

        def loss(params: PyTree) -> Scalar:
            others = jax.tree.map(jnp.zeros_like, (state, self.example))
            return self.forward(params, *others, jax.random.key(0))[0]

        self.multiplications = max(self.multiplications, multiplications(loss, params))
        paths, groups = leaf_paths(params), layer_groups(loss, params)
        self.layers = {name: [paths[leaf] for leaf in leaves] for name, leaves in groups.items()}

    def _check_modes(self) -> None:
        def call(params: PyTree, state: PyTree, batch: PyTree, key: Array, training: bool) -> Any:
            model, mode = self._rebuild(params, state, key, training)
            return self._call_loss(model, mode, batch, jax.random.key(0), training), model

        about = self._model.name, call, (*self.shapes, self.example)
        check_training(*about, is_told=bool(mode_keywords(self.criterion.function, True, mode={})))
        if self.source.test:
            check_evaluation(*about, is_own_loss=not self.criterion.by_example)


def _criterion(entry: Any, source: Source, batch_size: int) -> tuple[Loss, int | None]:
    """An entry of `LOSSES` as a `Loss`, and how many outputs the data asks of the model."""
    targets, classes = source.train.y, source.dataset.classes
    outputs = None if targets is None else classes or targets.shape[1]
    if isinstance(entry, Criterion):
        return entry.for_data(targets, classes, batch_size), 1 if entry.one_logit else outputs
    return entry if isinstance(entry, Loss) else Loss(entry), outputs


def _metrics(result: Any) -> dict[str, Scalar]:
    found = result[1] if isinstance(result, tuple | list) and len(result) > 1 else {}
    if not isinstance(found, Mapping):
        raise InputError("A loss must return a scalar, or (scalar, {name: number}).")
    found = {path_name(keys): value for keys, value in jax.tree.leaves_with_path(dict(found))}
    if len(set(map(array_key, found))) < len(found):
        raise InputError(f"Two of the metrics {list(found)} differ only in / and . Rename one.")
    for name, value in found.items():
        if name == "loss" or "@" in name or jnp.size(value) != 1:
            raise InputError(
                f"The metric {name!r} has shape {jnp.shape(value)}. Each must be one number, "
                'under a name that is not "loss" and has no @.'
            )
    return {name: jnp.reshape(value, ()).astype(float) for name, value in found.items()}

"""Four families of tiny digit classifiers, each in NNX and in Linen, with the same layer names.

None of them is known to the package. Inputs are (example, 8, 8, 1).
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import Array

CLASSES = 10
SHADES = 32  # The transformer's vocabulary. Most of its rows are never looked up.


@dataclasses.dataclass(frozen=True)
class Shape:
    family: str  # "mlp", "conv", "residual" or "transformer".
    depth: int
    width: int
    activation: Callable[[Array], Array] = jax.nn.relu
    norm: str | None = None  # "batch" or "layer".
    gain: float = 2**0.5  # Kernels are normal, with deviation gain / sqrt(inputs).
    dropout: float = 0.0
    cut_after: int | None = None  # The block whose output passes through `stop_gradient`.
    tokens: bool = False  # Whether the transformer also embeds each row's mean shade.


Layer = Callable[..., Array]
"""`layer(kind, name, x, *sizes)`: applies the layer of that name."""


def forward(shape: Shape, layer: Layer, x: Array) -> Array:
    width, activation = shape.width, shape.activation

    def norm(name: str, x: Array) -> Array:
        return x if shape.norm is None else layer(shape.norm, name, x)

    def plain(kind: str, i: int, x: Array) -> Array:
        return activation(norm(f"norm_{i}", layer(kind, f"hidden_{i}", x, width)))

    def residual(i: int, x: Array) -> Array:
        branch = layer("conv", f"branch_{i}", plain("conv", i, x), width)
        return activation(x + norm(f"branch_norm_{i}", branch))

    def transformer(i: int, x: Array) -> Array:
        x = x + layer("attention", f"attention_{i}", norm(f"attention_norm_{i}", x))
        hidden = activation(layer("dense", f"hidden_{i}", norm(f"norm_{i}", x), 2 * width))
        return x + layer("dense", f"branch_{i}", hidden, width)

    if shape.family == "mlp":
        x, block = x.reshape(len(x), -1), lambda i, x: plain("dense", i, x)
    elif shape.family == "conv":
        block = lambda i, x: _pool(plain("conv", i, x))  # noqa: E731
    elif shape.family == "residual":
        x, block = _pool(activation(layer("conv", "stem", x, width))), residual
    else:
        rows, block = x[..., 0], transformer
        x = layer("dense", "stem", rows, width) + layer("embed", "place", jnp.arange(8), width)
        if shape.tokens:
            shade = jnp.clip(SHADES * rows.mean(-1), 0, SHADES - 1).astype(jnp.int32)
            x = x + layer("embed", "shade", shade, width)
    for i in range(shape.depth):
        x = block(i, x)
        x = jax.lax.stop_gradient(x) if i == shape.cut_after else x
        x = layer("dropout", f"dropout_{i}", x, shape.dropout) if shape.dropout else x
    x = norm("last_norm", x).mean(1) if shape.family == "transformer" else x.reshape(len(x), -1)
    return layer("dense", "head", x, CLASSES)


def _pool(x: Array) -> Array:
    return linen.max_pool(x, (2, 2), (2, 2)) if x.shape[1] > 4 else x


def _initializer(gain: float, seed: int) -> Callable[..., Any]:
    """Draws with NumPy: there is nothing to compile, and no change between versions of JAX."""
    random = np.random.RandomState(seed)

    def draw(key: Array, shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
        deviation = gain / math.sqrt(math.prod(shape[:-1]))
        return jnp.asarray(random.normal(0, deviation, shape).astype(np.float32))

    return draw


class LinenNet(linen.Module):
    shape: Shape
    seed: int

    @linen.compact
    def __call__(self, x: Array) -> Array:
        draw = _initializer(self.shape.gain, self.seed)
        makers: dict[str, Callable[..., linen.Module]] = {
            "dense": lambda name, n: linen.Dense(n, kernel_init=draw, name=name),
            "conv": lambda name, n: linen.Conv(n, (3, 3), kernel_init=draw, name=name),
            "embed": lambda name, n: linen.Embed(SHADES, n, embedding_init=draw, name=name),
            "attention": lambda name: linen.MultiHeadAttention(2, kernel_init=draw, name=name),
            "batch": lambda name: linen.BatchNorm(use_running_average=False, name=name),
            "layer": lambda name: linen.LayerNorm(name=name),
            "dropout": lambda name, rate: linen.Dropout(rate, deterministic=False, name=name),
        }
        return forward(self.shape, lambda kind, name, x, *n: makers[kind](name, *n)(x), x)


class NnxNet(nnx.Module):
    def __init__(self, shape: Shape, seed: int) -> None:
        self.shape = shape
        rngs = nnx.Rngs(seed)
        draw = _initializer(shape.gain, seed)
        drawn: dict[str, Any] = {"kernel_init": draw, "rngs": rngs}
        makers: dict[str, Callable[..., nnx.Module]] = {
            "dense": lambda m, n: nnx.Linear(m, n, **drawn),
            "conv": lambda m, n: nnx.Conv(m, n, (3, 3), **drawn),
            "embed": lambda _, n: nnx.Embed(SHADES, n, embedding_init=draw, rngs=rngs),
            "attention": lambda m: nnx.MultiHeadAttention(2, m, decode=False, **drawn),
            "batch": lambda m: nnx.BatchNorm(m, rngs=rngs),
            "layer": lambda m: nnx.LayerNorm(m, rngs=rngs),
            "dropout": lambda _, rate: nnx.Dropout(rate, rngs=rngs),
        }
        wanted = []

        def note(kind: str, name: str, x: Array, *sizes: Any) -> Array:
            wanted.append((name, kind, (x.shape[-1], *sizes)))
            if kind not in ("dense", "conv", "embed"):
                return x
            return jnp.zeros((*(x.shape if kind == "embed" else x.shape[:-1]), *sizes))

        jax.eval_shape(lambda: forward(shape, note, jnp.zeros((1, 8, 8, 1))))
        for name, kind, sizes in wanted:
            setattr(self, name, makers[kind](*sizes))

    def __call__(self, x: Array) -> Array:
        return forward(self.shape, lambda _, name, x, *sizes: getattr(self, name)(x), x)


def build(framework: str, shape: Shape, seed: int) -> Any:
    """An NNX module, or a bound Linen module."""
    if framework == "nnx":
        return NnxNet(shape, seed)
    module, key = LinenNet(shape, seed), jax.random.key(seed)
    variables = jax.jit(module.init)(key, np.zeros((1, 8, 8, 1), np.float32))
    return module.bind(variables, rngs={"dropout": key}, mutable=["batch_stats"])

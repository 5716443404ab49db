"""Sharpness: the largest eigenvalue of the loss's Hessian."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree, Scalar

from research.errors import InputError
from research.objective import Inputs
from research.probes.chunks import Chunks
from research.probes.common import Loss, Model, bind, bind_fast
from research.probes.lanczos import Product, Search, extreme_eigenpairs
from research.probes.vectors import Vector, flatten, placed_like, unflatten
from research.tracing.layers import Layers, layer_groups
from research.tracing.program import full_precision


class Sharpness(NamedTuple):
    """The largest eigenvalues of the Hessian, with their vectors."""

    value: Scalar  # The largest eigenvalue, with its sign.
    residual: Scalar  # |H v - value v|. An eigenvalue lies within this distance of `value`.
    converged: Bool[Array, ""]  # Whether every eigenvalue asked for met the tolerance.
    iterations: Int[Array, ""]  # Hessian-vector products taken.
    vector: PyTree  # The unit eigenvector, shaped like the parameters.
    top_values: Float[Array, " top_k"]  # In falling order.
    top_vectors: PyTree  # Stacked on a new first axis.
    lowest: Scalar | None  # The most negative eigenvalue, on request.
    layer_shares: Float[Array, " layer"] | None  # Of |vector|^2, in call order, on request.

    def __repr__(self) -> str:
        """Without the vectors, which are as large as the model."""
        fields = self._asdict().items()
        shown = (f"{name}={x}" for name, x in fields if "vector" not in name and x is not None)
        return f"Sharpness({', '.join(shown)}, vector=..., top_vectors=...)"


def sharpness(
    loss: Loss,
    params: Model,
    *,
    batch: Any = None,
    chunk_size: int | None = None,
    start: PyTree | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: float = 1e-3,
    max_iterations: int = 500,
    top_k: int = 1,
    lowest: bool = False,
    by_layer: bool = False,
    layers: Layers | None = None,
) -> Sharpness:
    """The largest eigenvalue of the Hessian H, by Lanczos on Hessian-vector products.

        sharpness = max over unit v of  v . H v

    On a quadratic, gradient descent is stable only while this is below 2 / rate. See Cohen et
    al., "Gradient Descent on Neural Networks Typically Occurs at the Edge of Stability", 2021.

    >>> saddle = lambda w: (w[0] ** 2 - 5 * w[1] ** 2) / 2
    >>> round(float(sharpness(saddle, jnp.ones(2)).value), 3)
    1.0

    Args:
      chunk_size: Examples to take at a time. The loss must be a mean over examples.
      start: An earlier result's `vector`, which makes the first estimates better. It is ignored if
        it is all zeros or not finite, or if `top_k` is above 1.
      key: Draws the random start. By default it is the same at every call.
      tolerance: Stop once each eigenvalue is known to within this share of its size.
      top_k: How many of the largest eigenvalues to find, counting repeats.
      lowest: Also find the most negative eigenvalue.
      by_layer: Also give each layer's share of the eigenvector. Stating `layers` implies it.
    """
    chunks = Chunks(loss, params, batch, chunk_size)
    params = chunks.params
    count = sum(jnp.size(leaf) for leaf in jax.tree.leaves(params))
    if not 1 <= top_k <= count:
        raise InputError(f"top_k must be from 1 to the {count} parameters, not {top_k}.")
    if start is not None and jax.tree.map(jnp.shape, start) != jax.tree.map(jnp.shape, params):
        raise InputError(
            "start must be shaped like the parameters, as an earlier result's vector is."
        )
    key = jax.random.key(0) if key is None else key
    guess = flatten(params).only_if(False)
    if start is not None:
        guess = guess.map(placed_like, flatten(start))
    with full_precision():
        multiply, plan = hessian_product(chunks), Search(top_k, lowest)
        pairs = extreme_eigenpairs(multiply, guess, key, plan, tolerance, max_iterations)
    vector, shares = unflatten(pairs.vectors[0], params), None
    if by_layer or layers is not None:
        squares = jnp.stack([jnp.square(leaf).sum() for leaf in jax.tree.leaves(vector)])
        groups = layer_groups(bind(chunks.loss, chunks.batch), params, layers)
        shares = jnp.stack([squares[jnp.array(leaves)].sum() for leaves in groups.values()])
    return Sharpness(
        value=pairs.values[0],
        residual=pairs.residuals[0],
        converged=pairs.converged,
        iterations=pairs.iterations,
        vector=vector,
        top_values=pairs.values[:top_k],
        top_vectors=jax.vmap(unflatten, (0, None))(pairs.vectors[:top_k], params),
        lowest=pairs.values[-1] if lowest else None,
        layer_shares=shares,
    )


def hessian_product(chunks: Chunks) -> Product:
    """v -> H v, on vectors laid out by `flatten`."""
    params = chunks.params
    if chunks.is_whole:
        # The forward and backward passes are the same for every v, so they are done once.
        return functools.partial(_apply, _linearize(chunks.loss, chunks.batch, params), params)
    return functools.partial(chunks.mean, _product, params)


@functools.partial(jax.jit, static_argnums=0)
def _linearize(loss: Loss, batch: Inputs, params: PyTree) -> Any:
    # H is symmetric, so the pullback of the gradient multiplies by it.
    return jax.vjp(jax.grad(bind_fast(loss, batch)), params)[1]


@jax.jit
def _apply(linear: Any, params: PyTree, vector: Vector) -> Vector:
    return flatten(linear(unflatten(vector, params)))


@functools.partial(jax.jit, static_argnums=0)
def _product(loss: Loss, batch: Inputs, params: PyTree, vector: Vector) -> Vector:
    return _apply(_linearize(loss, batch, params), params, vector)

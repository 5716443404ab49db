"""Runs plain array code on arrays that are sharded over explicit mesh axes."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree


def mesh_of(sharding: Any) -> contextlib.AbstractContextManager[Any]:
    """The context for computing with an array of this sharding, which may be None.

    Parts of one loss may have different types of axes, as under `jax.sharding.auto_axes`.
    """
    is_shared = sharding and not sharding.mesh.empty
    return jax.sharding.use_abstract_mesh(sharding.mesh) if is_shared else contextlib.nullcontext()


def on_any_mesh(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, with the compiler left to shard it. Every device gets the result.

    Over explicit axes, JAX refuses any operation whose result could be sharded in several ways.
    """
    meshes: list[Any] = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments)]
    meshes.append(jax.sharding.get_abstract_mesh())
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=jax.P())(*arguments)

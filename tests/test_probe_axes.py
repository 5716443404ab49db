"""A custom probe's vector is labelled by layer only if it really is by layer."""

import jax.numpy as jnp
import optax
import pytest

import research
from research.errors import InputError
from research.measurements import PROBES, Probe


def vectors(step):
    first, norms = step.params["layer_1"]["kernel"], optax.tree.norm
    return {
        "listed": jnp.stack([norms(step.params[name]) for name in step.layers]),
        "iterated": jnp.stack([norms(layer) for layer in step.params.values()]),
        "library": research.layer_stats(step.loss, step.params, step.new_params()).update_norm,
        "range": jnp.stack([first.min(), first.max()]),  # As long as the net is deep.
        "row": first[0],
    }


def test_only_a_vector_that_follows_the_layers_has_their_axis(small, tmp_path):
    PROBES["own"] = Probe(vectors)
    (run,) = research.run_sweep([small.set(steps=1, probes={"own": 1})], tmp_path)
    for name in ("listed", "iterated", "library"):
        assert run.series(f"own/{name}").layer.values.tolist() == ["layer_1", "layer_2"]
    assert dict(run.series("own/range").sizes) == {"step": 2, "axis_0": 2}
    assert dict(run.series("own/row").sizes) == {"step": 2, "axis_0": 24}


def test_stated_axes_that_do_not_fit_are_refused_before_training(small, tmp_path):
    PROBES["own"] = Probe(lambda step: {"row": jnp.ones(5)}, {1: ("layer",)})
    with pytest.raises(InputError, match=r"shape \(5,\), which does not fit"):
        research.run_sweep([small.set(steps=1, probes={"own": 1})], tmp_path)

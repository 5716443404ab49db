"""The finer points of the studies' claims and figures, on stored runs."""

import numpy as np
import pytest
from research.analysis import init_activation, landscape, xor_depth, zero_init

from research.errors import MissingRuns
from research.report import (
    Runs,
)
from research.report.points import points
from tests.constructed import MadeUp
from tests.test_report import BASE, retold, stored


def six_seeds(runs, **changes):
    return Runs(run for seed in range(6) for run in retold(runs, seed=seed, **changes))


def zero_run(path, flaw):
    """Two pixels, the first blank; three equal hidden units; two classes."""
    ramp = np.arange(5.0)
    weights = {
        "layer_1/kernel": np.einsum("s,i,u->siu", ramp, [0, 1], [1, 1, 1]),
        "layer_1/bias": np.outer(ramp, [1, 1, 1]),
        "layer_2/kernel": np.einsum("s,i,u->siu", ramp, [1, 1, 1], [1, -1]),
    }
    weights["layer_1/kernel"][2, 0, 1] = flaw  # In one state, and gone by the end.
    tracks = {f"weights/{name}": values for name, values in weights.items()}
    config = BASE.set(tag="zeros", init="zeros", activation="sigmoid")
    return stored(path, config, tracks, data={"constant_inputs": [0]})


@pytest.mark.parametrize(("flaw", "verdict"), [(0, "holds"), (1e-30, "fails")])
def test_zero_init_claims_read_every_state(tmp_path, monkeypatch, flaw, verdict):
    monkeypatch.setattr(zero_init, "VALUES_AT_ONCE", 12)
    runs = zero_run(tmp_path / "run", flaw)
    assert zero_init.sigmoid_units_stay_identical(runs).verdict == verdict
    assert zero_init.sigmoid_blank_pixels_never_move(runs).verdict == verdict
    assert zero_init.sigmoid_output_differs_by_class(runs).verdict == "holds"
    moving = Runs([*retold(runs, activation="relu"), *retold(runs, activation="tanh")])
    assert zero_init.relu_and_tanh_weights_never_move(moving).verdict == "fails"


@pytest.mark.parametrize(
    ("loss", "accuracy", "factor", "verdict"), [(0.693, 0.5, 4, "holds"), (0.01, 1, 1.1, "fails")]
)
def test_deep_sigmoid_claims(tmp_path, loss, accuracy, factor, verdict):
    tracks = {
        "train/loss": [0.7, loss],
        "train/accuracy": [0.5, accuracy],
        "layer_stats/gradient_norm": ([factor ** np.arange(-11.0, 0)], ("layer",)),
    }
    config = BASE.set(tag="deep", activation="sigmoid", hidden=(5,) * 10)
    layers = [f"layer_{i + 1}" for i in range(11)]
    runs = six_seeds(stored(tmp_path / "run", config, tracks, layers=layers))
    assert xor_depth.deep_sigmoid_stays_at_chance(runs).verdict == verdict
    assert xor_depth.sigmoid_gradient_vanishes(runs).verdict == verdict
    with pytest.raises(MissingRuns, match="10 hidden layers"):
        xor_depth.deep_sigmoid_stays_at_chance(Runs(retold(runs, hidden=(5,))))


@pytest.mark.parametrize(("loss", "steps"), [(0.1, 6), (0.69, np.inf)])
def test_xor_is_solved_once_it_stays_solved_and_not_by_luck(tmp_path, loss, steps):
    tracks = {"train/loss": [0.7, loss], "train/accuracy": [0.5, 1, 0.75, 1, 1, 1]}
    assert xor_depth.steps_to_solve(stored(tmp_path / "run", tracks=tracks)[0]) == steps


def test_both_gradient_figures_leave_out_seeds_with_no_gradient(tmp_path):
    def seed(number, norm):
        tracks = {"layer_stats/gradient_norm": (np.full((2, 2), norm), ("layer",))}
        return retold(stored(tmp_path / str(number), BASE.set(tag="deep"), tracks), seed=number)

    runs = Runs([*seed(0, 0), *seed(1, 2), *seed(2, 4)])
    first, later = xor_depth.first_gradient(runs), xor_depth.later_gradients(runs)
    assert set(points(first).y) == set(points(later).y) == {3}
    assert later.axes[0].texts[0].get_text() == "no gradient in up to 1 of 3 seeds"


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """A run for each way to end, where guessing has loss 0.69 and accuracy 50%."""

    def run(loss, accuracy, **state):
        tracks = {"train/loss": [0.7, loss], "test/accuracy": [0.5, accuracy]}
        return stored(tmp_path_factory.mktemp("run"), tracks=tracks, **state)

    return {
        "good": run(0.1, 0.9),
        "fair": run(0.2, 0.8),
        "stuck": run(0.7, 0.49),
        "worse": run(0.72, 0.5),
        "diverged": run(np.inf, 0, diverged_at=[10]),
    }


def column(ended, activation, **starts):
    cells = (
        six_seeds(ended[end], activation=activation, init=init) for init, end in starts.items()
    )
    return Runs(run for cell in cells for run in cell)


@pytest.mark.parametrize("end", ["stuck", "good", "worse", "diverged"])
def test_the_sigmoid_must_end_at_guessing_and_not_above_it(ended, end):
    evidence = init_activation.sigmoid_never_converges(
        column(ended, "sigmoid", lsuv="stuck", he=end)
    )
    assert evidence.verdict == ("holds" if end == "stuck" else "fails")


def test_a_diverged_run_scores_as_guessing(ended):
    runs = column(ended, "relu", lsuv="stuck", he="diverged")
    assert [init_activation.points(run) for run in runs.where(seed=0)] == pytest.approx([49, 50])
    assert init_activation.initializer_matters(runs).verdict == "fails"


@pytest.mark.parametrize(
    ("ours", "other", "verdict", "words"),
    [
        ("good", "fair", "holds", ": 10 (95%"),
        ("fair", "good", "fails", ": -10 (95%"),
        ("diverged", "diverged", "inconclusive", "undefined"),
        ("diverged", "stuck", "inconclusive", "undefined"),
    ],
)
def test_a_lead_is_over_the_others_and_needs_a_net_that_learns(ended, ours, other, verdict, words):
    starts = column(ended, "relu", lsuv=ours, he=other)
    activations = Runs([*column(ended, "maxout", he=ours), *column(ended, "relu", he=other)])
    for evidence in (
        init_activation.lsuv_is_best_or_tied(starts),
        init_activation.maxout_is_best(activations),
    ):
        assert evidence.verdict == verdict
        assert words in evidence.details[0]


def test_descents_at_one_rate_stay_apart_by_norm(tmp_path):
    tracks = {"sharpness/value": [5, 20], "sharpness/converged": [True, True]}
    plain = stored(tmp_path / "run", BASE.set(tag="sharpness"), tracks)
    runs = Runs([*plain, *retold(plain, norm="batch")])
    drawn = set(points(landscape.edge_of_stability(runs)).series)
    assert drawn == {"rate 2/20, norm=none", "rate 2/20, batch"}
    assert len(set(landscape.sharpness_rises_to_the_edge(runs).details)) == 4


def test_a_surface_is_of_the_first_sound_seed_and_a_lost_arm_is_named(tmp_path):
    tracks = {
        "surface/x": ([[-1, 1]], ("x",)),
        "surface/y": ([[-1, 1]], ("y",)),
        "surface/loss": ([[[1, 2], [3, 4]]], ("y", "x")),
        "surface/masked": [0],
    }
    plain = stored(tmp_path / "run", BASE.set(tag="surface"), tracks, 2, diverged_at=[5, None])
    figure = landscape.surface_contours(Runs([*plain, *retold(plain[:1], norm="batch")]))
    assert figure.axes[0].get_title() == "norm=none, seed 1"
    assert figure.get_suptitle() == "Diverged in every seed: batch"


@pytest.mark.parametrize(
    ("solved", "verdict"),
    [([10, None], "holds"), ([60, None], "inconclusive"), ([None], "inconclusive")],
)
def test_a_net_that_has_not_solved_xor_may_be_just_about_to(solved, verdict):
    def net(seed):
        after = solved[seed % len(solved)] or np.inf
        series = {"train/loss": [0.7, 0.1], "train/accuracy": np.arange(0, 101, 10) >= after}
        return MadeUp(series, tag="deep", hidden=(5,) * 10, seed=seed)

    assert xor_depth.initial_weights_decide_speed(Runs(map(net, range(32)))).verdict == verdict

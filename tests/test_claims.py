"""The verdict rules, and that the studies' claims tell right runs from wrong ones."""

import numpy as np
import pytest
from research.analysis import init_activation, landscape, xor_depth, zero_init

from research.errors import MissingRuns
from research.report import (
    Runs,
    Study,
    above,
    all_of,
    any_of,
    at_least,
    at_most,
    below,
    between,
    exactly,
    fact,
    inconclusive,
    per_seed,
)
from research.report.points import points
from tests.test_report import BASE, retold, stored


@pytest.mark.parametrize(
    ("yes", "no", "undefined", "verdict"),
    [
        (1, 0, 0, "holds"),
        (0, 1, 0, "fails"),
        (3, 0, 0, "holds"),
        (2, 1, 0, "inconclusive"),
        (2, 0, 1, "inconclusive"),
        (0, 0, 3, "inconclusive"),
        (0, 0, 0, "inconclusive"),
        (7, 1, 0, "inconclusive"),
        (8, 1, 0, "holds"),
        (12, 4, 0, "inconclusive"),
        (13, 3, 0, "holds"),
        (3, 13, 0, "fails"),
        (40, 0, 24, "inconclusive"),
        (41, 0, 23, "holds"),
    ],
)
def test_seeds_decide_when_unanimous_or_by_a_sign_test(yes, no, undefined, verdict):
    assert above("x", [np.inf] * yes + [-1] * no + [np.nan] * undefined, 0).verdict == verdict


def test_the_evidence_says_what_it_stands_on():
    assert "one seed only" in above("x", 2, 1).details[0]
    assert "disagree" in above("x", [0, 2], 1).details[0]
    assert "undefined (NaN) in 1" in above("x", [np.nan, 2], 1).details[0]


def test_a_tie_is_on_the_side_that_the_name_says():
    checks = [rule("x", 1, 1) for rule in (above, below, at_least, at_most)]
    assert [check.verdict for check in checks] == ["fails", "fails", "holds", "holds"]
    assert between("x", [1, 2], 1, 2).verdict == "holds"


def test_one_seed_refutes_an_exact_check():
    assert exactly("x", [0] * 63 + [1e-45], 0).verdict == "fails"
    assert exactly("x", [0] * 63 + [np.nan], 0).verdict == "inconclusive"


def test_checks_combine():
    yes, no, unsure = fact(True, "a"), fact(False, "b"), inconclusive("c")
    assert all_of(yes, unsure, no) == ("fails", ("a", "c", "b"), None)
    assert all_of(yes, unsure).verdict == any_of(no, unsure).verdict == "inconclusive"
    assert any_of(no, unsure, yes).verdict == "holds"
    assert all_of().verdict == "inconclusive"


def test_seeds_are_paired_and_arms_never_pooled(tmp_path):
    runs = stored(tmp_path / "run", seeds=3)
    pairs = per_seed(lambda a, b: (a.config.seed, b.config.seed), runs, runs[:0:-1])
    assert pairs.tolist() == [[1, 1], [2, 2]]
    with pytest.raises(MissingRuns, match="no seed in common"):
        per_seed(max, runs[:1], runs[1:])
    with pytest.raises(MissingRuns, match="one arm"):
        per_seed(id, Runs([runs[0], *retold(runs[1:], norm="batch")]))


def test_a_study_refuses_a_repeated_id_and_an_unknown_figure():
    study = Study("", "")
    study.claim(id="a", threshold="")(len)
    with pytest.raises(ValueError, match="already"):
        study.claim(id="a", threshold="")(len)
    with pytest.raises(ValueError, match="not a figure"):
        study.claim(threshold="", figure="typo")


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
    runs = stored(tmp_path / "run", config, tracks, layers=[f"layer_{i + 1}" for i in range(11)])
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
    cells = (retold(ended[end], activation=activation, init=init) for init, end in starts.items())
    return Runs(run for cell in cells for run in cell)


@pytest.mark.parametrize("end", ["stuck", "good", "worse", "diverged"])
def test_the_sigmoid_must_end_at_guessing_and_not_above_it(ended, end):
    evidence = init_activation.sigmoid_never_converges(
        column(ended, "sigmoid", lsuv="stuck", he=end)
    )
    assert evidence.verdict == ("holds" if end == "stuck" else "fails")


def test_a_diverged_run_scores_as_guessing(ended):
    runs = column(ended, "relu", lsuv="stuck", he="diverged")
    assert [init_activation.points(run) for run in runs] == pytest.approx([49, 50])
    assert init_activation.initializer_matters(runs).verdict == "fails"


@pytest.mark.parametrize(
    ("ours", "other", "verdict", "words"),
    [
        ("good", "fair", "holds", ": 10,"),
        ("fair", "good", "fails", ": -10,"),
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

"""The verdict rules, and that the studies' claims tell right runs from wrong ones."""

import numpy as np
import pytest

from analysis import xor_depth, zero_init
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

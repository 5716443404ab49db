"""The rule that turns seeds into a verdict, and what a study says from its verdicts."""

import math

import numpy as np
import pytest

from benchmarks import replication
from research.errors import InputError, MissingRuns
from research.report import (
    Fair,
    Headline,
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
    quantile_interval,
)
from tests.constructed import MadeUp

# Each has its median at 1.
NOISES = {
    "log-normal": lambda rng, shape: rng.lognormal(0, 2, shape),
    "Cauchy": lambda rng, shape: 1 + rng.standard_cauchy(shape),
    "a fifth diverge": lambda rng, shape: np.where(
        (draws := rng.random(shape)) > 0.8, np.inf, 2 * draws
    ),
}


@pytest.mark.parametrize("noise", NOISES)
def test_an_effect_at_the_threshold_is_decided_at_most_8_percent_of_the_time(noise):
    rng = np.random.default_rng(0)
    for seeds in range(4, 17):
        trials = NOISES[noise](rng, (500, seeds))
        decided = [at_most("x", values, 1).verdict != "inconclusive" for values in trials]
        assert np.mean(decided) <= 0.08, seeds


@pytest.mark.parametrize("seeds", [6, 9, 16])
def test_a_clear_effect_is_usually_decided_and_never_the_wrong_way(seeds):
    trials = np.random.default_rng(0).lognormal(math.log(0.5), 0.3, (200, seeds))
    verdicts = [at_most("x", values, 0.9).verdict for values in trials]
    assert "fails" not in verdicts and verdicts.count("holds") >= 160


@pytest.mark.parametrize("share", [0.25, 0.5, 0.75])
@pytest.mark.parametrize("seeds", [1, 5, 6, 9, 13, 64])
def test_each_end_of_an_interval_is_the_nearest_that_misses_one_time_in_forty(seeds, share):
    chances = [
        math.comb(seeds, k) * share**k * (1 - share) ** (seeds - k) for k in range(seeds + 1)
    ]
    low = max((k for k in range(seeds) if sum(chances[: k + 1]) <= 0.025), default=-math.inf)
    high = min((k for k in range(seeds) if sum(chances[k + 1 :]) <= 0.025), default=math.inf)
    assert quantile_interval(np.arange(seeds)[::-1], share) == (low, high)


@pytest.mark.parametrize(
    ("yes", "no", "undefined", "verdict"),
    [
        (1, 0, 0, "inconclusive"),
        (0, 1, 0, "inconclusive"),
        (5, 0, 0, "inconclusive"),
        (6, 0, 0, "holds"),
        (0, 6, 0, "fails"),
        (5, 0, 1, "inconclusive"),
        (0, 0, 6, "inconclusive"),
        (0, 0, 0, "inconclusive"),
        (7, 1, 0, "inconclusive"),
        (8, 1, 0, "holds"),
        (12, 4, 0, "inconclusive"),
        (13, 3, 0, "holds"),
        (3, 13, 0, "fails"),
        (40, 0, 24, "inconclusive"),
        (41, 0, 23, "holds"),
        (0, 41, 23, "fails"),
    ],
)
def test_a_verdict_needs_the_whole_interval_on_one_side(yes, no, undefined, verdict):
    assert above("x", [np.inf] * yes + [-1] * no + [np.nan] * undefined, 0).verdict == verdict


def test_a_tie_is_on_the_side_that_the_name_says():
    checks = [rule("x", [1] * 6, 1) for rule in (above, below, at_least, at_most)]
    assert [check.verdict for check in checks] == ["fails", "fails", "holds", "holds"]
    assert between("x", [1, 2] * 3, 1, 2).verdict == "holds"


def test_seeds_on_both_sides_of_a_range_do_not_refute_it():
    assert between("x", [0, 3] * 3, 1, 2).verdict == "inconclusive"
    assert between("x", [3] * 6, 1, 2).verdict == "fails"


def test_the_evidence_gives_the_estimate_its_interval_and_the_seeds():
    evidence = above("x", range(1, 10), 1.5)
    assert evidence.details == ("x: 5 (95% interval 2 to 8); 8 of 9 seeds are above 1.5.",)
    (check,) = evidence.checks
    assert (check.estimate, check.interval, check.thresholds) == (5, (2, 8), (1.5,))
    assert (evidence.seeds, evidence.reason) == (9, "")
    assert above("x", 2, 1).details == ("x: 2 in one seed; must be above 1.",)
    assert "undefined (NaN) in 1" in above("x", [np.nan, 2], 1).details[0]


@pytest.mark.parametrize(
    ("values", "needed", "words"),
    [
        ([1], 6, "needs 6 seeds, and this has 1. More seeds would help: try --seeds=6."),
        ([1, -1], 6, "needs 6 seeds"),
        ([1] * 5 + [-1], 12, "across the threshold. More seeds would help: try --seeds=12."),
        ([1, -1] * 3, None, "evenly on both sides of the threshold, so more seeds are unlikely"),
        ([1, np.nan] * 3, None, "undefined in 3 of 6 seeds, so more seeds are unlikely"),
        ([np.nan], None, "undefined in 1 of 1"),
    ],
)
def test_an_inconclusive_check_says_whether_more_seeds_would_help(values, needed, words):
    evidence = all_of(fact(True, "a"), above("x", values, 0))
    assert evidence.seeds_needed == needed and words in evidence.reason


def test_one_seed_decides_an_exact_check():
    assert exactly("x", 0, 0).verdict == exactly("x", 0.01, 0, within=0.01).verdict == "holds"
    assert exactly("x", 0.02, 0, within=0.01).verdict == "fails"
    refuted = exactly("x", [0] * 63 + [1e-45], 0)
    assert (refuted.verdict, refuted.checks[0].estimate) == ("fails", 1e-45)
    assert exactly("x", [0] * 63 + [np.nan], 0).verdict == "inconclusive"
    assert exactly("x", [], 0).verdict == "inconclusive"


def test_checks_combine():
    yes, no, unsure = fact(True, "a"), fact(False, "b"), inconclusive("c")
    assert all_of(yes, unsure, no) == ("fails", ("a", "c", "b"), None, (), "", None)
    assert all_of(yes, unsure).verdict == any_of(no, unsure).verdict == "inconclusive"
    assert any_of(no, unsure, yes).verdict == "holds"
    assert all_of().verdict == "inconclusive"


def test_seeds_are_paired_and_arms_never_pooled():
    runs = Runs(MadeUp({}, seed=seed) for seed in range(3))
    pairs = per_seed(lambda a, b: (a.config.seed, b.config.seed), runs, runs[:0:-1])
    assert pairs.tolist() == [[1, 1], [2, 2]]
    with pytest.raises(MissingRuns, match="no seed in common"):
        per_seed(max, runs[:1], runs[1:])
    with pytest.raises(MissingRuns, match="one arm"):
        per_seed(id, Runs([runs[0], MadeUp({}, seed=1, norm="batch")]))


def test_a_study_refuses_a_repeated_id_an_unknown_figure_and_an_unknown_scale():
    study = Study("", "")
    study.claim(id="a", threshold="")(len)
    with pytest.raises(ValueError, match="already"):
        study.claim(id="a", threshold="")(len)
    with pytest.raises(ValueError, match="not a figure"):
        study.claim(threshold="", figure="typo")
    with pytest.raises(InputError, match="'small'"):
        Fair("smal", "")


def test_below_its_fair_scale_a_claim_is_measured_but_not_decided():
    study = Study("", "")

    @study.claim(threshold="", fair=Fair("small", "Depth decides it."))
    def deep(runs):
        return above("x", [-1] * len(runs.where(norm="batch")), 0)

    (claim,), runs = study.claims, Runs([MadeUp({}, norm="batch")] * 6)
    verdicts = [claim.evidence(runs, scale).verdict for scale in ("small", "paper", "custom")]
    assert verdicts == ["fails"] * 3
    quick = claim.evidence(runs, "quick")
    assert (quick.verdict, quick.checks) == ("inconclusive", deep(runs).checks)
    assert quick.reason.startswith("Depth decides it. This needs --scale=small")
    assert claim.evidence(runs[:1], "quick").seeds_needed is None
    assert claim.evidence(Runs([]), "quick") is None
    with pytest.raises(MissingRuns):
        claim.evidence(Runs([]), "small")


def test_the_answer_follows_the_verdicts_and_their_numbers():
    headlines = [Headline(x, f"{x} wins", f"{x} loses", "{estimate} in {seeds}") for x in "abc"]
    study = Study("", "", headlines=tuple(headlines))
    evidence = {"a": above("", [1.234] * 6, 1), "b": inconclusive(""), "c": above("", [0] * 9, 1)}
    assert study.answer(evidence) == (
        "A wins (1.2 in 6). C loses (0.0 in 9), and it is still open whether b wins."
    )
    assert study.answer({"a": None}) == ""
    plain = Study("", "")
    plain.claim(id="c", statement="Sines are faster.", threshold="")(len)
    assert plain.answer(evidence) == "The claim “Sines are faster” fails."


@pytest.mark.parametrize(
    ("verdicts", "larger", "fault"),
    [
        (["holds", "holds"], "inconclusive", None),
        (["holds", "fails"], "holds", "holds in one set and fails in another"),
        (["fails", "fails"], "holds", "opposite of the docs"),
        (["holds", "inconclusive"], "holds", "Fewer than half"),
    ],
)
def test_the_replication_names_each_fault(verdicts, larger, fault):
    found = replication.faults({"claim": verdicts}, {"claim": larger})
    assert [fault in line for line in found] == ([True] if fault else [])

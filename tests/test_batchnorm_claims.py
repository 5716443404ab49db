"""The BatchNorm claims on constructed series, whose verdicts are known by hand."""

import copy
import math

import numpy as np
import pytest
from research.analysis import batchnorm_dln
from research.analysis.batchnorm import claims, figures, measures, tables
from research.analysis.batchnorm.arms import layers_like, main_rate

from research.errors import MissingRuns
from research.report import Runs
from research.report.points import points
from tests.constructed import Quadratic


def against_plain(norm, *seeds, rate=0.1, **plain):
    runs = [Quadratic(norm, rate, seed, **knobs) for seed, knobs in enumerate(seeds)]
    return runs + [Quadratic("none", rate, seed, **plain) for seed in range(len(seeds))]


def judge(claim, runs):
    """Repeats the seeds six times over, so that those which agree are enough to decide."""
    copies = [copy.copy(run) for run in runs for _ in range(6)]
    for i, run in enumerate(copies):
        run.config = run.config.set(seed=6 * run.config.seed + i % 6)
    return claim.judge(Runs(copies))


CASES = [
    (claims.trains_faster, "batch", {"loss": 0.5}, {"loss": 0.95}),
    (claims.trains_faster, "batch", {"loss": 0.0}, {"status": "diverged"}),
    (claims.moves_as_much, "batch", {"pace": 0.6}, {"pace": 0.4}),
    (claims.moves_as_much, "batch", {"pace": 1.9}, {"pace": 2.1}),
    (claims.noise_moves_more, "noisy_batch", {"jump": -0.4}, {"jump": 0.2}),
    (claims.noisy_trains_faster, "noisy_batch", {"loss": 0.5}, {"loss": 1.5}),
    (claims.noise_stops_plain, "noise", {"loss": 1.99}, {"loss": 1.9}),
    (claims.noise_stops_plain, "noise", {"status": "diverged"}, {}),
    (claims.drift_not_reduced, "batch", {"cosine": 0.55}, {"cosine": 0.7}),
    (claims.drift_not_reduced, "batch", {"difference": 9}, {"difference": 0.4}),
    (claims.drift_raised, "batch", {"cosine": -0.5}, {"cosine": 0.45}),
    (claims.narrows_loss_range, "batch", {"curvature": 10}, {}),
    (claims.gradients_more_predictive, "batch", {"curvature": 10}, {"curvature": 19}),
    (claims.lowers_beta, "batch", {"curvature": 10}, {"curvature": math.inf}),
    (claims.same_benefits("l1"), "l1", {"loss": 0.5, "curvature": 10}, {"loss": 0.5}),
    (claims.same_benefits("l2"), "l2", {"loss": 0.5, "curvature": 10}, {"curvature": 10}),
    (claims.gradient_identity, "batch", {"gap": 1e-4}, {"gap": 0.05}),
    (claims.beta_at_edge, "batch", {"curvature": 25}, {"curvature": 5}),
]


@pytest.mark.parametrize(("claim", "norm", "good", "bad"), CASES)
def test_a_claim_holds_fails_or_is_inconclusive(claim, norm, good, bad):
    assert judge(claim, against_plain(norm, good, good)).verdict == "holds"
    assert judge(claim, against_plain(norm, bad, bad)).verdict == "fails"
    mixed = "fails" if claim is claims.gradient_identity else "inconclusive"
    assert judge(claim, against_plain(norm, good, bad)).verdict == mixed
    with pytest.raises(MissingRuns, match=norm):
        judge(claim, [Quadratic("none")])


@pytest.mark.parametrize(("growth", "verdict"), [(2, "holds"), (1, "fails"), (0.5, "fails")])
def test_deeper_layers_must_move_more(growth, verdict):
    runs = against_plain("batch", {"growth": growth}, growth=2)
    assert judge(claims.deeper_moves_more, runs).verdict == verdict


@pytest.mark.parametrize(("accuracy", "verdict"), [(0.78, "holds"), (0.68, "fails")])
def test_noisy_test_accuracy_is_compared_in_points(accuracy, verdict):
    runs = [Quadratic("batch"), Quadratic("noisy_batch", accuracy=accuracy)]
    assert judge(claims.noisy_tests_as_well, runs).verdict == verdict


def test_surviving_needs_a_rate_at_which_the_plain_net_fails():
    main = against_plain("batch", {}, {})

    def verdict(batch, **plain):
        high = against_plain("batch", batch, rate=0.5, **plain)
        return judge(claims.survives_high_rate, main + high).verdict

    assert verdict({}, status="diverged") == verdict({}, loss=2.0) == "holds"
    assert verdict({}) == verdict({"loss": 2.0}, loss=2.0) == "fails"
    with pytest.raises(MissingRuns, match="no higher rate"):
        judge(claims.survives_high_rate, main)


def test_the_lower_rate_is_judged_on_its_own():
    main = against_plain("batch", {"curvature": 15}, {"curvature": 15})
    runs = main + against_plain("batch", {"curvature": 200, "cosine": 0}, rate=0.01)
    assert judge(claims.lowers_beta, runs).verdict == "holds"
    assert judge(claims.smoother_at_low_rate, runs).verdict == "fails"
    assert judge(claims.beta_at_edge, runs).verdict == "holds"
    assert judge(claims.beta_at_edge_at_low_rate, runs).verdict == "fails"
    assert judge(claims.drift_raised, runs).verdict == "holds"
    with pytest.raises(MissingRuns, match="rate below"):
        judge(claims.smoother_at_low_rate, main)


def test_noise_cannot_stop_a_net_that_never_learns():
    runs = against_plain("noise", {"loss": 2.0}, loss=2.0)
    assert judge(claims.noise_stops_plain, runs).verdict == "inconclusive"


def test_probes_of_a_diverged_run_decide_nothing():
    evidence = judge(claims.lowers_beta, against_plain("batch", {}, status="diverged"))
    assert evidence.verdict == "inconclusive"
    assert "plain (did not converge)" in evidence.details[0]


def test_undefined_cosines_are_left_out_and_counted():
    runs = against_plain("batch", {"cosine": -0.5})
    runs[0].stored["drift/cosine"][:2, 1] = np.nan
    evidence = judge(claims.drift_raised, runs)
    assert evidence.verdict == "holds"
    assert "12 that are NaN" in evidence.details[0]
    figure = figures.drift(Runs(runs), ["layer_2"])
    assert [text.get_text() for ax in figure.axes for text in ax.texts] == ["2 NaN: zero gradient"]


def test_a_seed_with_no_gradient_at_all_is_inconclusive_and_says_why():
    evidence = judge(claims.drift_raised, against_plain("batch", {"cosine": np.nan}))
    assert evidence.verdict == "inconclusive"
    assert "a gradient is zero" in evidence.details[0]


def test_beta_within_the_step_ignores_larger_sizes():
    run = Quadratic("none")
    run.stored["step_sweep/gradient_change"][:, 2:] = [1e9, np.nan]
    np.testing.assert_allclose(measures.beta_within_step(run), 20)
    assert np.isinf(measures.gradient_change(run)).all()


def test_movement_puts_mean_and_spread_on_one_scale():
    run = Quadratic("none", jump=3)
    run.stored["activations/next_unit_variance"] = 25 * run.stored["activations/unit_variance"]
    assert measures.step_movement(run) == pytest.approx(math.hypot(3, 5 - 1))


@pytest.mark.parametrize(
    ("depth", "expected"), [(14, [2, 9, 13]), (9, [2, 6, 8]), (4, [2, 3]), (2, [1])]
)
def test_layers_are_chosen_by_relative_depth(depth, expected):
    runs = Runs([Quadratic("none", depth=depth)])
    assert layers_like(runs, (2, 9, 13), of=14) == [f"layer_{n}" for n in expected]


def test_the_main_rate_has_the_most_runs_or_is_the_middle_one():
    runs = [Quadratic("none", rate) for rate in (0.5, 0.01, 0.1)]
    assert main_rate(Runs(runs)) == 0.1
    assert main_rate(Runs([*runs, Quadratic("batch", 0.01)])) == 0.01


def test_the_reference_table_names_what_it_cannot_give():
    runs = Runs(against_plain("batch", {"loss": 0.5}, {"loss": 0.7}, status="diverged"))
    rows = [
        tables.Reference("final loss", lambda run: run.final_loss, norm, 0.1, "1")
        for norm in ("batch", "none", "l1")
    ]
    ours = tables.beside_paper(runs, rows)["ours"].map(str).tolist()
    assert ours == ["0.6 (0.5 to 0.7)", "did not converge", "not run"]


@pytest.mark.parametrize(
    ("cosines", "cell"),
    [
        ((0.2, np.nan, 0.4), "0.3 (0.2 to 0.4; NaN in 1 of 3)"),
        ((0.2, np.nan), "0.2 (NaN in 1 of 2)"),
        ((np.nan, np.nan), "NaN"),
    ],
)
def test_a_cell_leaves_out_undefined_seeds_and_says_so(cosines, cell):
    runs = Runs(Quadratic("batch", seed=seed, cosine=x) for seed, x in enumerate(cosines))
    row = tables.Reference("cosine", measures.drift_cosine, "batch", 0.1, "1")
    assert tables.beside_paper(runs, [row])["ours"].map(str).item() == cell


def test_the_linear_nets_table_says_that_its_cosine_covers_the_whole_run():
    run = Quadratic("none", 1e-7)
    run.stored["drift/cosine"][4:] = -1
    table = batchnorm_dln.study.tables[0]
    cosine = table.make(Runs([run])).query("quantity.str.contains('cosine') and net == 'plain'")
    assert (cosine["ours"].map(str).item(), measures.drift_cosine(run)) == ("-1", 0.5)
    assert "whole run" in table.caption


@pytest.mark.parametrize("figure", [figures.lp_training, figures.lp_landscape])
def test_a_figure_of_the_lp_norms_needs_one_of_them(figure):
    with pytest.raises(MissingRuns, match="l1 or l2 or linf"):
        figure(Runs(against_plain("batch", {})))


def test_a_probe_that_overflows_shows_in_the_figures():
    runs = Runs(against_plain("batch", {}))
    runs[0].stored["step_sweep/beta"][3] = np.inf
    runs[0].stored["step_sweep/gradient_change"][3, -1] = np.nan
    marked = points(figures.landscape(runs)).query("series == 'BatchNorm: infinite'")
    assert marked[["x", "y"]].values.tolist() == [[30, np.inf]]
    batch = figures.predictiveness(runs, log=False).axes[1]
    assert [text.get_text() for text in batch.texts] == ["probes that overflow: 1"]

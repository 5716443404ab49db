"""Every built-in study: through the real command, and each claim where it holds and fails."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from research.analysis import zero_init
from research.analysis.batchnorm import claims

import research
from benchmarks import replication
from research.cli import main
from research.launching.studies import open_studies
from research.report import Runs
from tests.constructed import MadeUp, Quadratic

LAUNCH = Path(__file__).parent.parent / "launch.py"
STUDIES = {file.name: file.analysis() for file in open_studies("tour")}
CLAIMS = [(name, claim) for name, study in STUDIES.items() for claim in study.claims]
SEEDS = {"initial_weights_decide_speed": 32}  # Quartiles need more than the usual six.

# The paper scale has every arm, so its figures and claims all have the runs that they need.
TINY = {
    "zero_init": "--set hidden=4,4 --set examples=256",
    "xor_depth": f"--sweep activation=sigmoid,relu --set init=he --set hidden=2{',2' * 9}",
    "batchnorm_dln": "--scale=paper --set hidden=10,10",
    "batchnorm_vgg": "--scale=paper --set data.name=PICTURES --set conv=2,2 --set batch_size=8",
    "init_activation": "--set hidden=4 --sweep activation=maxout,sigmoid,relu --sweep init=lsuv,he",
    "landscape": "--set hidden=4 --set surface_points=3 --set weights_every=1",
}


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_launches_and_draws_and_judges_everything(name, pictures, tmp_path):
    flags = f"--config={name} --workdir={tmp_path} --set steps=3 --set seed=0 {TINY[name]}"
    flags += " --set checkpoint_every=0 --set eval_every=0"
    command = [sys.executable, LAUNCH, *flags.replace("PICTURES", str(pictures)).split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    study, judged = STUDIES[name], json.loads((tmp_path / "claims.json").read_text())
    assert [claim["id"] for claim in judged] == [f"{name}/{claim.id}" for claim in study.claims]
    assert "There is no run" not in json.dumps(judged)
    written = {path.stem for path in tmp_path.glob("figures/**/*.csv")}
    for exhibit in study.figures + study.tables:
        assert any(stem.endswith(exhibit.name) for stem in written), exhibit.name


def zero_start(seed, *, unequal=0, blank=0, classes=(1, -1), hidden=0, odds=3, control=0.1):
    """Two pixels, the first blank; three hidden units; two classes, at odds of 3 to 1."""
    ramp = np.linspace(0, 1, 3)
    sigmoid = {
        "layer_1/kernel": np.multiply.outer(ramp, [[blank] * 3, [1, 1, 1 + unequal]]),
        "layer_1/bias": np.outer(ramp, [1, 1, 1]),
        "layer_2/kernel": np.multiply.outer(ramp, [classes] * 3),
    }
    stuck = {name: hidden * values for name, values in sigmoid.items()}
    stuck["layer_2/bias"] = np.outer(ramp, [np.log(odds), 0])
    run = partial(MadeUp, seed=seed, data={"class_frequencies": [0.75, 0.25]})
    weights = {"sigmoid": sigmoid, "relu": stuck, "tanh": stuck}
    return [
        *(run({}, weights[name], tag="zeros", init="zeros", activation=name) for name in weights),
        *(run({"train/loss": [0.7, control]}, tag=tag) for tag in ("glorot", "last_zero")),
    ]


def xor(seed, *, sigmoid=False, relu=True, shallow=True, factor=4, spread=4):
    """Whether each net solves XOR. The ReLU net takes `spread` times as long in odd seeds."""

    def net(solves, tag, activation, layers, after=2):
        series = {
            "train/loss": [0.7, 0.01 if solves else 0.693],
            "train/accuracy": np.where(solves & (np.arange(11) >= after), 1, 0.5),
            "layer_stats/gradient_norm": [factor ** np.arange(-layers - 1.0, 0)],
        }
        fields = {"tag": tag, "activation": activation, "hidden": (5,) * layers, "seed": seed}
        return MadeUp(series, depth=layers + 1, **fields)

    return [
        net(sigmoid, "deep", "sigmoid", 10),
        net(relu, "deep", "relu", 10, after=2 * spread if seed % 2 else 2),
        net(shallow, "depth", "sigmoid", 1),
    ]


def normed(seed, *, norm="batch", rate=0.1, plain=(), **knobs):
    """The knobs of one arm and of the plain net, at `rate`. The main rate is 0.1."""
    arms = {(name, 0.1): {} for name in ("none", "batch", "l1")}
    arms |= {("none", rate): dict(plain), (norm, rate): knobs}
    return [Quadratic(*arm, seed, **own) for arm, own in arms.items()]


def starts(seed, *, sigmoid=0.5, maxout=0.9, lsuv=0.05):
    """Test accuracies from He's start, and what LSUV adds to them."""

    def cell(activation, init, accuracy):
        series = {"train/loss": [0.7, 0.1 if accuracy > 0.5 else 0.69], "test/accuracy": [accuracy]}
        return MadeUp(series, activation=activation, init=init, seed=seed)

    columns = {"sigmoid": (sigmoid, 0), "maxout": (maxout, lsuv), "relu": (0.8, lsuv)}
    return [
        cell(name, init, accuracy + gain * (init == "lsuv"))
        for name, (accuracy, gain) in columns.items()
        for init in ("he", "lsuv")
    ]


def descent(seed, *, first=5, late=21):
    """2 / rate is 20."""
    series = {"sharpness/value": [first, late], "sharpness/converged": [True, True]}
    return [MadeUp({**series, "train/loss": [0.7, 0.1]}, tag="sharpness", seed=seed)]


BETTER = {"loss": 0.5, "curvature": 10}
NOISY, LOW_RATE = partial(normed, norm="noisy_batch"), partial(normed, rate=0.01)
# For each claim: what makes the runs, its knobs where the claim holds, and those where it fails.
CASES = {
    "sigmoid_units_stay_identical": (zero_start, {}, {"unequal": 1e-9}),
    "sigmoid_blank_pixels_never_move": (zero_start, {}, {"blank": 1e-30}),
    "sigmoid_output_differs_by_class": (zero_start, {}, {"classes": (1, 1)}),
    "relu_and_tanh_weights_never_move": (zero_start, {}, {"hidden": 1e-30}),
    "relu_and_tanh_only_output_bias_moves": (zero_start, {}, {"odds": 1}),
    "relu_and_tanh_learn_class_frequencies": (zero_start, {}, {"odds": 2}),
    "controls_learn": (zero_start, {}, {"control": 0.69}),
    "deep_sigmoid_stays_at_chance": (xor, {}, {"sigmoid": True}),
    "sigmoid_gradient_vanishes": (xor, {}, {"factor": 1.5}),
    "deep_relu_solves_xor": (xor, {}, {"relu": False}),
    "shallow_sigmoid_learns": (xor, {}, {"shallow": False}),
    "initial_weights_decide_speed": (xor, {}, {"spread": 1.5}),
    "trains_faster": (normed, {"loss": 0.5}, {"loss": 0.95}),
    "survives_high_rate": (partial(normed, rate=0.5), {"plain": {"loss": 2.0}}, {}),
    "moves_as_much": (normed, {"pace": 0.6}, {"pace": 0.4}),
    "noise_moves_more": (NOISY, {"jump": -0.4}, {"jump": 0.2}),
    "noisy_trains_faster": (NOISY, {"loss": 0.5}, {"loss": 1.5}),
    "noisy_tests_as_well": (NOISY, {"accuracy": 0.78}, {"accuracy": 0.68}),
    "noise_stops_plain": (partial(normed, norm="noise"), {"loss": 1.99}, {"loss": 1.9}),
    "drift_not_reduced": (normed, {"cosine": 0.55}, {"cosine": 0.7}),
    "drift_raised": (normed, {"cosine": -0.5}, {"cosine": 0.45}),
    "narrows_loss_range": (normed, {"curvature": 10}, {}),
    "gradients_more_predictive": (normed, {"curvature": 10}, {"curvature": 19}),
    "lowers_beta": (normed, {"curvature": 10}, {"curvature": 19}),
    "smoother_at_low_rate": (partial(LOW_RATE, plain={"curvature": 400}), {}, {"curvature": 400}),
    "l1_same_benefits": (partial(normed, norm="l1"), BETTER, {"loss": 0.5}),
    "l2_same_benefits": (partial(normed, norm="l2"), BETTER, {"curvature": 10}),
    "linf_same_benefits": (partial(normed, norm="linf"), BETTER, {}),
    "gradient_identity": (normed, {"gap": 1e-4}, {"gap": 0.05}),
    "beta_at_edge": (normed, {"curvature": 25}, {"curvature": 5}),
    "beta_at_edge_at_low_rate": (
        partial(LOW_RATE, plain={"curvature": 200}),
        {"curvature": 200},
        {"curvature": 20},
    ),
    "deeper_moves_more": (partial(normed, plain={"growth": 2}), {"growth": 2}, {"growth": 1}),
    "sigmoid_never_converges": (starts, {}, {"sigmoid": 0.7}),
    "maxout_is_best": (starts, {}, {"maxout": 0.7}),
    "initializer_matters": (starts, {}, {"lsuv": 0.01}),
    "lsuv_is_best_or_tied": (starts, {"lsuv": -0.005}, {"lsuv": -0.05}),
    "sharpness_rises_to_the_edge": (descent, {}, {"late": 10}),
}

# The claims that one seed decides: the symmetries of a zero start, and Theorem 4.1.
EXACT = {claim.id for _, claim in CLAIMS if claim.fair in (zero_init.SYMMETRY, claims.IDENTITY)}


def test_every_claim_has_a_case_where_it_holds_and_one_where_it_fails():
    assert {claim.id for _, claim in CLAIMS} == set(CASES)
    assert set(TINY) == set(STUDIES)


@pytest.mark.parametrize(("name", "claim"), CLAIMS, ids=[f"{n}/{c.id}" for n, c in CLAIMS])
def test_a_claim_tells_right_runs_from_wrong_ones(name, claim):
    make, right, wrong = CASES[claim.id]
    for knobs, verdict in ((right, "holds"), (wrong, "fails")):
        seeds = range(SEEDS.get(claim.id, 6))
        evidence = claim.judge(Runs(run for seed in seeds for run in make(seed, **knobs)))
        assert evidence.verdict == verdict, evidence.details
        for headline in STUDIES[name].headlines:
            if headline.claim == claim.id:
                assert headline.clause(evidence).startswith(getattr(headline, verdict))
        alone = claim.judge(Runs(make(0, **knobs)))
        assert alone.verdict == (verdict if claim.id in EXACT else "inconclusive")


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_says_how_far_to_trust_it_and_the_docs_give_each_verdict(name):
    study, in_docs = STUDIES[name], replication.documented(replication.DOCS.read_text())
    assert set(study.trust) == {"quick", "small", "paper"}
    assert study.headlines and {h.claim for h in study.headlines} <= {c.id for c in study.claims}
    for claim in study.claims:
        assert claim.fair.reason and (name, claim.statement.rstrip(".")) in in_docs


def test_more_seeds_add_to_every_arm_and_train_only_the_new_runs(tmp_path, capsys):
    flags = f"--config=mlp --workdir={tmp_path} --set data.name=xor --set batch_size=4"
    flags += " --set hidden=2 --set steps=2 --set checkpoint_every=0 --sweep learning_rate=0.1,1"
    assert main([*flags.split(), "--seeds=2"]) == main([*flags.split(), "--seeds=4"]) == 0
    assert "Training 4 of 8 runs" in capsys.readouterr().out
    arms = research.load(tmp_path).by("learning_rate").values()
    assert [sorted(arm.by("seed")) for arm in arms] == [[0, 1, 2, 3]] * 2
    for wrong in ("--seeds=0", "--seeds=2 --set seed=1", "--seeds=999999"):
        assert main([*flags.split(), *wrong.split()]) == 2

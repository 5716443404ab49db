"""The report, written from small made-up runs."""

import json
import re
from html.parser import HTMLParser
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing import event_accumulator
from test_report_labels import label_faults

from research.config import RunConfig
from research.report import (
    Cell,
    Fair,
    Headline,
    Run,
    Runs,
    Section,
    Study,
    all_of,
    arms,
    band,
    bands,
    below,
    bundle,
    colours,
    exactly,
    heat_map,
    legend,
    line,
    panels,
    paper_style,
    per_seed,
    spread,
    summary_table,
    write_report,
)
from research.report.comparison import comparison
from research.report.files import LISTING, Files
from research.report.health import worth_diagnosing
from research.report.points import points
from research.report.prose import cite
from research.report.strips import strip
from research.report.style import allow_math, finish
from research.store.folder import Folder
from research.store.records import Track
from research.store.thinning import MAX_POINTS, thin

BASE = RunConfig().set(steps=10, batch_size=None, hidden=(3,))
LAYERS = ["layer_1", "layer_2"]
FALLING = np.linspace(1, 0.1, 11)
AWKWARD = "=1+1 <script>alert(1)</script> $\\frac$ a/b 한글"


def stored(path, config=BASE, tracks=None, seeds=1, layers=LAYERS, data=None, **state):
    """Seeds of one arm. `tracks` maps a name to (step, ...) values, or to them and their dims."""
    facts = {
        "name": "toy",
        "digest": "",
        "credit": "Made up.",
        "examples": 4,
        "input_shape": [2],
        "class_frequencies": [0.5, 0.5],
        "chance_loss": np.log(2),
        "constant_inputs": [],
    }
    configs = [config.set(seed=seed) for seed in range(seeds)]
    folder = Folder.create(path, configs, data=facts | (data or {}), layers=layers, code_digest="")
    made = {}
    for name, track in ({"train/loss": FALLING} | (tracks or {})).items():
        values, dims = track if isinstance(track, tuple) else (track, ())
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype.kind in "if" else values
        values = np.repeat(values[:, None], seeds, axis=1)
        made[name] = Track(np.linspace(0, config.train.steps, len(values), dtype=int), values, dims)
    folder.append(made, {}, step=config.train.steps, done=True)
    folder.update(**state)
    return Runs(Run(folder, member) for member in range(seeds))


def finding(layer, message, kind="dead_units"):
    return {"kind": kind, "layer": layer, "message": message}


def retold(runs, **changes):
    """The same stored numbers under another config, which saves writing them again."""
    copies = [Run(run.folder, run.member) for run in runs]
    for run in copies:
        run.config = run.config.set(**changes)
    return copies


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    tracks = {
        "train/accuracy": 1 - FALLING,
        "drift/l2": (np.ones((3, 2)), ("layer",)),
        "activations/histogram": (np.ones((3, 2, 4)), ("layer", "bin")),
        "activations/low": (-np.ones((3, 2)), ("layer",)),
        "activations/high": (np.ones((3, 2)), ("layer",)),
        "weights/layer_1/kernel": (np.arange(12).reshape(2, 2, 3), ("input", "unit")),
    }
    return stored(tmp_path_factory.mktemp("runs") / "relu", tracks=tracks, seeds=6)


def toy_study(title="Toy"):
    study = Study(title, f"Does {title} learn?", axes=("activation",), source="Folklore")

    @study.figure(title)
    def loss(runs):
        """Loss against step."""
        figure, (ax,) = panels([title], x="step", y="loss")
        bands(ax, {title: runs.where(activation="relu")}, "train/loss")
        return figure

    @study.claim(threshold="Below 0.2.", figure=loss)
    def learns(runs):
        """It learns."""
        return below("Loss", per_seed(lambda r: r.final_loss, runs.where(activation="relu")), 0.2)

    return study


def report(workdir, runs, study, name="toy", swept=(), overrides=(), **more):
    section = Section(name, study, Runs(runs), "quick", list(overrides), list(swept), **more)
    return write_report(workdir, [section])


class Page(HTMLParser):
    """`text` has single spaces, and leaves out the style and the scripts."""

    def __init__(self, path):
        super().__init__()
        self.links, self.scripts, self.text, self._tag = [], [], "", ""
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        self._tag = tag
        self.links += [value for name, value in attrs if name in ("href", "src")]

    def handle_endtag(self, tag):
        self._tag = ""

    def handle_data(self, data):
        if self._tag == "script":
            self.scripts.append(data)
        elif self._tag != "style":
            self.text += data

    @property
    def has_only_our_scripts(self):
        """They are the panel's data, plotly.js and the panel's code."""
        return len(self.scripts) == 3 and "<" not in self.scripts[0]


def test_a_report_has_its_claims_figures_and_facts(tmp_path, runs):
    made = report(tmp_path, runs, toy_study(), overrides=["--set steps=10"])
    assert made.errors == []
    assert json.loads((tmp_path / "claims.json").read_text()) == made.claims
    (claim,) = made.claims
    assert (claim["id"], claim["statement"]) == ("toy/learns", "It learns.")
    assert (claim["verdict"], claim["seeds"]) == ("holds", 6)
    assert (tmp_path / claim["figure"]).read_bytes().startswith(b"%PDF")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "figures/toy-loss.csv").y, FALLING, 1e-6)
    page = Page(made.path)
    for words in ("Does Toy learn?", "quick", "Made up.", "--set steps=10", "Loss against step."):
        assert words in page.text
    assert all(link.startswith(("data:", "#", "figures/")) for link in page.links)


def test_missing_runs_are_inconclusive_and_no_error(tmp_path, runs):
    made = report(tmp_path, retold(runs, activation="tanh"), toy_study())
    assert made.errors == []
    assert made.claims[0]["verdict"] == "inconclusive"
    assert "Not shown. There is no run with activation=relu." in Page(made.path).text


@pytest.mark.parametrize(("activation", "verdict"), [("relu", "inconclusive"), ("tanh", "holds")])
def test_an_unfinished_run_blocks_only_what_needs_it(tmp_path, runs, activation, verdict):
    stopped = stored(tmp_path / "run", done=False, step=5)
    made = report(tmp_path, [*runs, *retold(stopped, seed=9, activation=activation)], toy_study())
    assert made.claims[0]["verdict"] == verdict
    assert ("is unfinished, at step 5 of 10" in Page(made.path).text) == (verdict != "holds")


def test_runs_that_raised_are_named_with_their_error(tmp_path, runs):
    broken = stored(tmp_path / "folder", seeds=2, done=False, step=5, error=f"KeyError: {AWKWARD}")
    both = [*broken, *retold(runs, activation="elu")]
    made = report(tmp_path, both, toy_study(), errors=["Error in a probe: no memory"])
    assert made.errors == []
    assert made.claims[0]["evidence"] == [
        f"The run folder raised an error at step 5 of 10: KeyError: {AWKWARD}"
    ]
    page = Page(made.path)
    assert page.has_only_our_scripts
    assert f"KeyError: {AWKWARD}Raised by relu, seeds 0, 1, in folder." in page.text
    assert "Error in a probe: no memory" in page.text
    assert "8 in all, 2 raised an error" in page.text


def test_the_page_opens_with_the_answer_and_says_how_to_remake_it(tmp_path):
    launch = {"commit": "abc123-dirty", "versions": {"dynamics-lab": "0.3.0"}}
    runs = stored(tmp_path / "run", seeds=6, provenance=[launch])
    study = toy_study()
    study.headlines = (Headline("learns", "the net learns", "it does not", "loss {estimate}"),)
    study.trust, study.terms = {"quick": "It is a toy."}, {"net": "A <network>."}
    study.links = {"Folklore": "https://example.org/a?b=1&c"}
    flags = ["--set model.hidden=[3]", "--seeds=6"]
    page = Page(report(tmp_path, runs, study, overrides=flags, config="my study.py").path)
    assert "Does Toy learn? The net learns (loss 0.10). It is a toy. netA <network>." in page.text
    command = "launch.py '--config=my study.py' --scale=quick --set 'model.hidden=[3]' --seeds=6"
    for words in (command, "seeds 0 to 5", "abc123", "not committed", "optimizer.learning_rate0.1"):
        assert words in page.text
    assert {"#term-1-1", "https://example.org/a?b=1&c"} <= set(page.links)


def test_only_web_addresses_become_links():
    links = {"Evil": "javascript:alert(1)", "A (2015)": "https://a.org/"}
    assert cite("Evil <b>, A (2015); see http://b.org/x.", links) == (
        'Evil &lt;b&gt;, <a href="https://a.org/" rel="noreferrer">A (2015)</a>; see '
        '<a href="http://b.org/x" rel="noreferrer">http://b.org/x</a>.'
    )


def test_each_check_has_its_figure_and_a_failed_one_is_marked(tmp_path, runs):
    study = Study("Toy", "Toy?")
    checks = below("Small", np.arange(6) / 10, 1), below("Large", [2, 3, 4, 5, 6, np.inf], 1)
    study.claim(id="both", threshold="")(lambda runs: all_of(*checks))
    made = report(tmp_path, runs, study)
    html = made.path.read_text(encoding="utf-8")
    assert re.findall(r'class="check (\w+)"', html) == ["holds", "fails"]
    assert (html.count('class="seed"'), html.count('class="interval"')) == (12, 2)
    assert Page(made.path).text.count("This check fails. Large") == 1
    large = json.loads((tmp_path / "claims.json").read_text())[0]["checks"][1]
    assert (large["estimate"], large["interval"], large["verdict"]) == (4.5, [2, "inf"], "fails")


def test_a_checks_figure_puts_each_number_in_its_place():
    def placed(evidence):
        return strip(evidence.checks[0])

    linear = placed(below("x", [0, 1, 1, 1, 2, np.nan, -np.inf], 4))  # 0 to 4 spans 7% to 93%.
    assert [x for x, _ in linear.seeds] == [7, 28.5, 28.5, 28.5, 50, 2.33]
    assert (linear.estimate, linear.thresholds, linear.accepted) == (28.5, [93], [2.33, 93])
    log = placed(below("x", [1e-4, 1e-2], 1))
    assert ([x for x, _ in log.seeds], log.interval, log.ticks[0]) == ([7, 50], [], (7, "1e-4"))
    exact = placed(exactly("x", [0, 0], 0))
    assert (exact.estimate, exact.thresholds, exact.ticks) == (50, [50], [(50, "0")])


def test_a_claim_below_its_fair_scale_is_measured_or_only_named(tmp_path, runs):
    study, fair = Study("Toy", "Toy?"), Fair("paper", "This net is too shallow.")
    study.claim(id="measured", threshold="", fair=fair)(lambda runs: below("x", [2] * 6, 1))
    study.figure("Deep", name="deep")(lambda runs: runs.where(activation="elu"))
    unrun = study.claim(id="unrun", threshold="", fair=fair, figure="deep")
    unrun(lambda runs: runs.where(activation="elu"))
    made = report(tmp_path, runs, study)
    assert [(c["id"], c["verdict"]) for c in made.claims] == [("toy/measured", "inconclusive")]
    text = Page(made.path).text
    assert "This net is too shallow." in text
    assert "This check fails" not in text
    assert "Deep. Not shown. It needs the runs of a larger scale." in text
    assert "Tested only at a larger scale. unrun (--scale=paper)" in text


def test_every_failed_run_is_listed_with_its_cause(tmp_path):
    start = [finding("a", AWKWARD), finding("b", "Dead."), finding("", "Far.", "step_too_large")]
    stuck = {"train/loss": np.full(11, np.log(2))}
    found = {"0": {"10": [], "0": start}, "1": {"0": start}, "2": {"0": [], "10": []}}
    late = {"0": {"0": [], "10": start[:1]}}
    every = [
        *stored(tmp_path / "a", BASE.set(tag="stuck"), stuck, seeds=4, findings=found),
        *stored(tmp_path / "b", BASE.set(tag="blown"), diverged_at=[5], findings=late),
        *stored(tmp_path / "c", BASE.set(tag="high"), {"train/loss": np.full(11, 9)}),
        *stored(tmp_path / "d", BASE.set(tag="flat"), stuck, data={"chance_loss": None}),
        *stored(tmp_path / "e", BASE.set(tag="well"), findings=late),
    ]
    page = Page(report(tmp_path, every, Study("Nothing", "Nothing?")).path)
    assert page.has_only_our_scripts
    failed, others = page.text.split("Runs that did not converge")[1].split("in the other runs")
    for words in (
        "stuck Seeds 0, 1 (2 of 4) stayed at guessing dead units, step too large",
        "stuck Seed 2 (1 of 4) stayed at guessing cause not found None of the checks",
        "stuck Seed 3 (1 of 4) stayed at guessing cause not found (not diagnosed)",
        "blown Seed 0 diverged dead units",
        "high Seed 0 ended worse than guessing",
        "flat Seed 0 did not improve on its first loss",
        f"dead units, a. {AWKWARD}",
    ):
        assert words in failed
    assert "well Seed 0 converged dead units" in others
    assert "Of 8 runs, 4 stayed at guessing, 1 diverged," in page.text
    assert "figures/toy-findings.csv" in page.links
    rows = pd.read_csv(tmp_path / "figures/toy-findings.csv").astype(object).fillna("")
    assert len(rows.groupby(["arm", "seed"])) == 8
    assert rows.drop(columns="outcome").values.tolist()[:4] == [
        ["stuck", 0, 0, "dead_units", "a", f"'{AWKWARD}"],
        ["stuck", 0, 0, "dead_units", "b", "Dead."],
        ["stuck", 0, 0, "step_too_large", "", "Far."],
        ["stuck", 0, 10, "", "", ""],
    ]


@pytest.mark.parametrize(("seeds", "diagnosed"), [(64, 64), (65, 5)])
def test_a_launch_diagnoses_every_failed_seed_unless_the_arm_is_huge(tmp_path, seeds, diagnosed):
    blown = [None, 3] + [None] * (seeds - 2)
    arm = stored(tmp_path, tracks={"train/loss": [0.7] * 11}, seeds=seeds, diverged_at=blown)
    chosen = [(run.config.seed, brief) for run, brief in worth_diagnosing(arm)]
    assert chosen == [(seed, seed > 1) for seed in range(diagnosed)]


def test_a_users_figure_adds_to_the_usual_ones(tmp_path):
    report(tmp_path, stored(tmp_path / "run"), toy_study(), compare=True)
    assert {path.stem for path in tmp_path.glob("figures/*.png")} == {"toy-loss", "toy-curves"}


def test_a_broken_function_loses_nothing_else(tmp_path, runs):
    study = toy_study()
    study.figure("Broken", name="broken")(lambda runs: 1 / 0)
    study.claim(id="forgetful", threshold="")(lambda runs: None)
    made = report(tmp_path, runs, study)
    assert [claim["verdict"] for claim in made.claims] == ["holds", "inconclusive"]
    assert re.search("forgetful.*NoneType.*broken.*ZeroDivisionError", " ".join(made.errors))
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == {"toy-loss"}


def test_a_swept_field_is_never_pooled(tmp_path, runs):
    stuck = stored(tmp_path / "run", BASE.set(learning_rate=0), {"train/loss": np.ones(11)}, 6)
    plain = stored(tmp_path / "other", seeds=6)
    swept = ["optimizer.learning_rate", "model.activation", "seed"]
    made = report(tmp_path, [*plain, *stuck], toy_study(), swept=swept)
    verdicts = {claim["variant"]: claim["verdict"] for claim in made.claims}
    assert verdicts == {"learning_rate=0.1": "holds", "learning_rate=0": "fails"}
    assert "Comparison" in Page(made.path).text


def test_a_redraw_removes_only_our_own_stale_files(tmp_path, runs):
    report(tmp_path, runs, toy_study(), name="old")
    (tmp_path / "figures/mine.png").touch()
    (tmp_path / "notes.txt").touch()
    with (tmp_path / LISTING).open("a") as listing:
        listing.write("\nnotes.txt\nfigures/../notes.txt\n")
    for _ in range(2):
        report(tmp_path, runs, toy_study())
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == {"mine", "toy-loss"}
    assert (tmp_path / "notes.txt").exists()
    assert len(list(tmp_path.glob("tensorboard/*/*"))) == 1


@pytest.mark.filterwarnings("ignore:Glyph")  # No Korean font need be installed.
def test_users_text_stays_text(tmp_path, runs):
    study, runs = toy_study(AWKWARD), retold(runs, tag=AWKWARD)
    study.table(AWKWARD, name=f"../{AWKWARD}")(lambda runs: pd.DataFrame({AWKWARD: [AWKWARD]}))
    made = report(tmp_path, runs, study, name=f"../{AWKWARD}", overrides=[AWKWARD])
    assert made.errors == []
    page = Page(made.path)
    assert page.has_only_our_scripts
    assert AWKWARD in page.text
    linked = {tmp_path / unquote(link) for link in page.links if link.startswith("figures/")}
    assert linked == set((tmp_path / "figures").iterdir())
    for path in linked:
        assert "한글" in path.name
        if path.suffix == ".csv":
            assert f"'{AWKWARD}" in pd.read_csv(path).iloc[0].tolist()
        if path.suffix == ".tex":
            assert r"\$\textbackslash frac\$" in path.read_text(encoding="utf-8")


def test_names_that_look_alike_get_files_of_their_own(tmp_path):
    files = Files(tmp_path)
    stems = [files.stem("figures", name) for name in ("a/b", "a b", "A_B", "한" * 300, "..")]
    assert len({stem.casefold() for stem in stems}) == len(stems)
    for stem in stems:
        files.path(f"{stem}.png").touch()


def test_tensorboard_reads_the_events(tmp_path, runs):
    report(tmp_path, runs, Study("Nothing", "Nothing?"))
    (folder,) = (tmp_path / "tensorboard").iterdir()
    events = event_accumulator.EventAccumulator(
        str(folder), {"histograms": 0, "scalars": 0}
    ).Reload()
    np.testing.assert_allclose([e.value for e in events.Scalars("train/loss")], FALLING, 1e-6)
    assert [e.step for e in events.Scalars("drift/l2/layer_2")] == [0, 5, 10]
    assert events.Histograms("activations/layer_1")[0].histogram_value.bucket == [1] * 4
    last = events.Histograms("weights/layer_1/kernel")[-1].histogram_value
    assert (last.min, last.max, last.num) == (6, 11, 6)
    inputs = {node.name: list(node.input) for node in events.Graph().node}
    assert inputs["layer_1/(layer)"] == ["layer_1/kernel", "^(input)"]


def test_the_comparison_draws_every_probe_and_marks_divergence(tmp_path, runs):
    blown = {"train/loss": [1, 1e30, np.inf]}
    diverged = stored(tmp_path / "run", BASE.set(activation="elu"), blown, diverged_at=[10])
    made = report(tmp_path, [*runs, *diverged], None)
    assert made.errors == []
    drawn = {path.stem.removeprefix("toy-") for path in (tmp_path / "figures").glob("*.png")}
    assert drawn == {"final", "curves", "drift", "drift_l2_distance_map", "histograms"}
    curves = pd.read_csv(tmp_path / "figures/toy-curves.csv")
    assert set(curves.series) == {"relu", "elu"}
    assert set(curves.dropna(subset="diverged_seed").series) == {"elu"}
    table = summary_table(Runs([*runs, *diverged])).set_index("arm")
    assert table.loc["relu"].tolist() == [6, "0.1 ± 0", "90.0% ± 0.0", 0]
    assert table.loc["elu"].tolist() == [1, "diverged", "", 1]


def made_figures(runs):
    return {figure.name: figure.make(runs) for figure in comparison(runs).figures}


def test_a_swept_number_gets_the_final_values_against_it(tmp_path):
    def arm(name, depth, **state):
        config = BASE.set({"model.name": "mine", "model.options.depth": depth}, activation=name)
        loss = {"train/loss": FALLING * depth * len(name)}
        return stored(tmp_path / f"{name}{depth}", config, loss, **state)

    every = [run for name in ("elu", "tanh") for depth in (4, 1) for run in arm(name, depth)]
    every = Runs([*every, *arm("elu", 16, diverged_at=[3])])
    assert next(iter(arms(every))) == "depth=4, elu"
    figure = made_figures(every)["final_by_depth"]
    rows = points(figure).dropna(subset="y")
    assert rows.series.tolist() == ["elu", "elu", "elu: infinite", "tanh", "tanh"]
    np.testing.assert_allclose(
        rows[["x", "y"]], [[1, 0.3], [4, 1.2], [16, np.inf], [1, 0.4], [4, 1.6]], 1e-6
    )
    assert (figure.axes[0].get_xscale(), set(rows.x_label)) == ("log", {"depth"})
    assert figure.axes[0].get_xlim()[1] > 16


def test_a_map_has_each_layers_median_over_seeds_at_each_step(tmp_path):
    values = np.arange(1, 7).reshape(3, 2)
    seeds = [
        stored(tmp_path / str(k), tracks={"drift/l2": (k * values, ("layer",))}) for k in (1, 2, 9)
    ]
    arm = Runs(run for seed, runs in enumerate(seeds) for run in retold(runs, seed=seed))
    figure = made_figures(arm)["drift_l2 distance_map"]
    cells = points(figure).pivot(index="x", columns="name", values="value")
    assert (cells.index.tolist(), list(cells)) == ([0, 5, 10], LAYERS)
    np.testing.assert_array_equal(cells, 2 * values)
    np.testing.assert_array_equal(figure.axes[0].collections[0].get_array(), 2 * values.T)


def test_captions_speak_of_bands_and_crosses_only_where_there_are_any(tmp_path, runs):
    def captions(runs):
        study = comparison(Runs(runs))
        return " ".join(exhibit.caption for exhibit in (*study.tables, *study.figures))

    assert not re.search("band|median|±|cross|5%", captions(runs[:1]))
    assert re.search("±.*median.*band", captions(runs))
    assert "cross" in captions(stored(tmp_path, diverged_at=[5]))


def test_a_tables_csv_holds_numbers(tmp_path, runs):
    study = Study("Toy", "Toy?")
    cells = [spread([1, 3]), Cell("5 (4 to 7)", 5, {"low": 4}), "not run"]
    study.table("Mine", name="mine")(lambda runs: pd.DataFrame({"score": cells}))
    assert (
        "2.0 ± 1.4 5 (4 to 7) not run"
        in Page(report(tmp_path, runs, study, compare=True).path).text
    )
    mine = pd.read_csv(tmp_path / "figures/toy-mine.csv")
    assert list(mine) == ["score", "score sd", "score low", "score note"]
    np.testing.assert_allclose(mine.iloc[:2, :3], [[2, 2**0.5, np.nan], [5, np.nan, 4]])
    usual = pd.read_csv(tmp_path / "figures/toy-arms.csv", index_col="arm")
    assert usual.select_dtypes("number").shape == usual.shape
    assert usual["train accuracy"].item() == pytest.approx(0.9)


def test_a_figures_csv_names_its_axes_and_thins_all_arms_alike():
    figure, axes = panels(["a", "b", "c", "d"], columns=2, x="step", y="loss")
    curves = np.random.default_rng(0).uniform(1, 2, (3, 20_000)) * [[1], [1e6], [1]]
    curves[0, 7_777], curves[1, 12_345] = 50, 0
    for name, curve, length in zip("xyz", curves, (None, None, 9_000), strict=True):
        line(axes[1], np.arange(20_000)[:length], curve[:length], label=name)
    rows = points(figure)
    assert rows.iloc[0, :4].tolist() == ["2: b", "x", "step", "loss"]
    x, y, z = (group.x.tolist() for _, group in rows.groupby("series"))
    assert x == y
    assert z == [step for step in x if step < 9_000]
    assert {7_777, 12_345, 8_999, 19_999} <= set(x)
    assert len(x) < 1.05 * MAX_POINTS
    np.testing.assert_array_equal(rows.y[rows.series == "y"], curves[1, x])


@pytest.mark.parametrize("tag", [r"$\frac$", "$x$", "5$", "US$ 5 or US$ 6"])
def test_an_author_writes_math_while_text_from_data_stays_text(runs, tag):
    with paper_style():
        figure, (ax,) = panels([f"{tag} and {tag}"], x=r"$\eta \beta$")
        line(ax, [0, 1], [0, 1], label=tag)
        line(ax, [0, 1], [1, 0], label=r"$2/\eta$")
        legend(figure)
        allow_math(figure, Runs(retold(runs, tag=tag)))
        finish(figure)
        figure.draw_without_rendering()
    labels = [ax.title, ax.xaxis.label, *figure.legends[0].texts]
    assert [label.get_parse_math() for label in labels] == [False, True, False, True]


def test_the_comparison_says_where_values_are_infinite(tmp_path):
    tracks = {
        "probe/a": [1, np.inf, 2, -np.inf],
        "probe/b": ([[1, np.inf], [np.nan, 2]], ("layer",)),
    }
    runs = stored(tmp_path / "run", tracks=tracks)
    *means, scalar = made_figures(runs)["probe"].axes
    assert {ax.texts[0].get_text() for ax in means} == {"NaN and infinite values are left out"}
    assert scalar.texts[0].get_text() == "infinite values are left out"
    assert [marks.get_marker() for marks in scalar.lines[1:]] == ["^", "v"]
    assert scalar.dataLim.intervaly.tolist() == [1, 2]


def test_a_tasks_own_metrics_are_shown_as_accuracy_is(tmp_path):
    tracks = {"test/psnr": 30 * FALLING, "train/psnr": 40 * FALLING, "test/loss": 2 * FALLING}
    runs = stored(tmp_path, tracks=tracks, data={"examples": 0})
    row = summary_table(runs).iloc[0]
    assert row[["test loss", "train psnr", "test psnr"]].tolist() == ["0.2", "4", "3"]
    labels = [ax.get_ylabel() for ax in comparison(runs).figures[0].make(runs).axes]
    assert labels == ["training loss", "test loss", "training psnr", "test psnr"]


def test_many_arms_are_spread_over_figures(runs):
    grid = [(name, i / 10) for name in ("relu", "tanh", "elu") for i in range(10)]
    many = Runs(r for name, i in grid for r in retold(runs, activation=name, learning_rate=i))
    assert len(arms(many)) == 30
    assert sum(figure.name.startswith("curves") for figure in comparison(many).figures) == 4


def test_long_labels_stay_inside_the_figure(runs):
    tags = [f"{i} of the {'rather long names ' * 4}" for i in range(4)]
    named = Runs(run for tag in tags for run in retold(runs, tag=tag))
    with paper_style():
        for exhibit in comparison(named).figures:
            finish(figure := exhibit.make(named))
            assert label_faults(figure) == []


def test_labels_leave_out_fields_that_follow_from_others(runs):
    both = Runs([*retold(runs, tag="a", steps=5), *retold(runs, tag="b", steps=7)])
    assert list(arms(both)) == ["a", "b"]


def test_colours_are_stable_and_distinct():
    assert colours(["tanh"])["tanh"] == colours(["other", "relu", "tanh"])["tanh"]
    for names in (["relu", "batch", "glorot", 1], range(30)):
        assert len(set(colours(names).values())) == len(names)


def test_thinning_keeps_spikes_gaps_ends_and_early_steps():
    curve = np.sin(np.arange(100_003) / 1000)
    curve[[777, 50_001, 70_000]] = 50, -50, np.nan
    kept = thin(curve)
    assert len(kept) <= MAX_POINTS
    assert {0, 1, 2, 777, 50_001, 70_000, 100_002} <= set(kept)


def test_the_points_are_those_drawn():
    figure, axes = panels(["equal", "band", "table", "plain"])
    bundle(axes[0], [0, 1], [[0.0, -0.0, 0.0], [1, 1, 2]])
    band(axes[1], [0, 1], [[1, 5], [2, np.nan], [9, np.inf]])
    heat_map(axes[2], pd.DataFrame({"a": [0.5, np.nan]}, ["x", "y"]), label="share")
    axes[3].scatter([1], [2])
    axes[3].bar([3], [4])
    axes[3].axhline(9)
    equal, seeds, table, plain = (rows for _, rows in points(figure).groupby("panel"))
    assert equal[["y", "count"]].values.tolist() == [[0, 2], [1, 2], [0, 1], [2, 1]]
    assert seeds[["low", "y", "high"]].values.tolist()[:2] == [[1, 2, 9], [5, 5, 5]]
    assert seeds[["series", "x", "y"]].values.tolist()[2] == ["infinite", 1, np.inf]
    assert table[["x", "y", "value"]].values.tolist()[0] == ["a", "x", 0.5]
    assert plain[["x", "y"]].values.tolist() == [[1, 2], [3, 4]]

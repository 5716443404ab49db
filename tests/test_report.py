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
    Run,
    Runs,
    Section,
    Study,
    arms,
    band,
    bands,
    below,
    bundle,
    colours,
    heat_map,
    panels,
    paper_style,
    per_seed,
    summary_table,
    write_report,
)
from research.report.comparison import comparison
from research.report.files import LISTING, Files
from research.report.points import MAX_POINTS, points, thin
from research.report.style import finish
from research.store.folder import Folder
from research.store.records import Track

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
    return stored(tmp_path_factory.mktemp("runs") / "relu", tracks=tracks, seeds=2)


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


def report(workdir, runs, study, name="toy", swept=(), overrides=(), errors=()):
    section = Section(name, study, Runs(runs), "quick", list(overrides), list(swept), errors=errors)
    return write_report(workdir, [section])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_a_report_has_its_claims_figures_and_facts(tmp_path, runs):
    made = report(tmp_path, runs, toy_study(), overrides=["--set steps=10"])
    assert made.errors == []
    assert json.loads((tmp_path / "claims.json").read_text()) == made.claims
    (claim,) = made.claims
    assert (claim["id"], claim["statement"]) == ("toy/learns", "It learns.")
    assert (claim["verdict"], claim["seeds"]) == ("holds", 2)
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
    assert "script" not in page.tags
    assert f"KeyError: {AWKWARD}Raised by relu, seeds 0, 1, in folder." in page.text
    assert "Error in a probe: no memory" in page.text
    assert "4 in all, 2 raised an error" in page.text


def test_findings_are_summed_up_by_arm_and_listed_in_full(tmp_path, runs):
    start = [finding("a", AWKWARD), finding("b", "Dead."), finding("", "Far.", "step_too_large")]
    diagnoses = {"sick": {"10": [], "0": start}, "well": {"0": []}}
    every = [*runs]
    for tag, by_step in diagnoses.items():
        every += stored(tmp_path / tag, BASE.set(tag=tag), seeds=2, findings={"1": by_step})
    page = Page(report(tmp_path, every, Study("Nothing", "Nothing?")).path)
    assert "script" not in page.tags
    for words in (
        "in 1 of 2 runs diagnosed",
        "sick" + "dead units (2), step too large" + "none",
        "well" + "none" + "not diagnosed",
        f"dead units, a. {AWKWARD}",
    ):
        assert words in page.text
    assert "figures/toy-findings.csv" in page.links
    assert pd.read_csv(tmp_path / "figures/toy-findings.csv").fillna("").values.tolist() == [
        ["sick", 1, 0, "dead_units", "a", f"'{AWKWARD}"],
        ["sick", 1, 0, "dead_units", "b", "Dead."],
        ["sick", 1, 0, "step_too_large", "", "Far."],
        ["sick", 1, 10, "", "", ""],
        ["well", 1, 0, "", "", ""],
    ]


def test_a_broken_function_loses_nothing_else(tmp_path, runs):
    study = toy_study()
    study.figure("Broken", name="broken")(lambda runs: 1 / 0)
    study.claim(id="forgetful", threshold="")(lambda runs: None)
    made = report(tmp_path, runs, study)
    assert [claim["verdict"] for claim in made.claims] == ["holds", "inconclusive"]
    assert re.search("forgetful.*NoneType.*broken.*ZeroDivisionError", " ".join(made.errors))
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == {"toy-loss"}


def test_a_swept_field_is_never_pooled(tmp_path, runs):
    stuck = stored(tmp_path / "run", BASE.set(learning_rate=0), {"train/loss": np.ones(11)})
    plain = stored(tmp_path / "other")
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
    study = toy_study(AWKWARD)
    study.table(AWKWARD, name=f"../{AWKWARD}")(lambda runs: pd.DataFrame({AWKWARD: [AWKWARD]}))
    made = report(tmp_path, runs, study, name=f"../{AWKWARD}", overrides=[AWKWARD])
    assert made.errors == []
    page = Page(made.path)
    assert "script" not in page.tags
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
    assert drawn == {"final", "curves", "drift", "histograms"}
    curves = pd.read_csv(tmp_path / "figures/toy-curves.csv")
    assert set(curves.series) == {"relu", "elu, seed 0 (did not converge)"}
    table = summary_table(Runs([*runs, *diverged])).set_index("arm")
    assert table.loc["relu"].tolist() == [2, "0.1 ± 0", "90.0% ± 0.0", 0]
    assert table.loc["elu"].tolist() == [1, "diverged", "", 1]


def test_the_comparison_says_where_values_are_infinite(tmp_path):
    tracks = {
        "probe/a": [1, np.inf, 2, -np.inf],
        "probe/b": ([[1, np.inf], [np.nan, 2]], ("layer",)),
    }
    runs = stored(tmp_path / "run", tracks=tracks)
    *means, scalar = comparison(runs).figures[-1].make(runs).axes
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
        for exhibit in comparison(named).figures[:2]:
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

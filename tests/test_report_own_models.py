"""The report of users' own models and loops, whose layers and series may have any name."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing import event_accumulator
from test_report import AWKWARD, BASE, FALLING, Page, report, retold, stored
from test_report_labels import label_faults

from research.report import Runs, arms, bands, panels, results
from research.report.comparison import comparison
from research.report.points import points

PARTS = ("attention/query", "attention/key", "mlp/up", "mlp/down")
LAYERS = [f"blocks/{block}/{part}" for block in range(50) for part in PARTS]
RECORDED = {"name": "your own", "credit": "", "examples": 0, "input_shape": [], "chance_loss": 1}
OWN = BASE.set({"model.name": "recorded"})


def by_layer(layers, *more):
    """Positive values at three steps, and NaN for the last three layers."""
    values = np.random.default_rng(0).uniform(1, 2, (3, len(layers), *more))
    values[:, -3:] = np.nan
    return values, ("layer", "bin")[: values.ndim - 1]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    high, dims = by_layer(LAYERS)
    tracks = {
        "val/perplexity": 30 * FALLING,
        "tokens": np.arange(11),
        "final/score": FALLING,
        "activations/std": (high, dims),
        "activations/histogram": by_layer(LAYERS, 8),
        "activations/low": (-high, dims),
        "activations/high": (high, dims),
        "weights/blocks/1/mlp/up/kernel": (np.ones((2, 3), jnp.bfloat16), ("unit",)),
        "weights/loss": np.full(2, 1e30),
    }
    path = tmp_path_factory.mktemp("runs") / "deep"
    return stored(path, OWN.set(tag="deep"), tracks, layers=LAYERS, data=RECORDED)


def drawn_report(workdir, runs):
    """The page, and each figure by its name. All are checked for their labels on the way."""
    figures, save = {}, results.Analyst._save_figure

    def keep(analyst, runs, shown, figure):
        save(analyst, runs, shown, figure)
        figures[shown.stem.removeprefix("figures/toy-")] = figure
        assert label_faults(figure) == []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(results.Analyst, "_save_figure", keep)
        made = report(workdir, runs, None)
    assert made.errors == []
    return Page(made.path), figures


@pytest.fixture(scope="module")
def deep_report(tmp_path_factory, deep):
    workdir = tmp_path_factory.mktemp("report")
    return workdir, *drawn_report(workdir, deep)


def test_the_facts_invent_nothing(deep_report):
    _, page, _ = deep_report
    assert "recorded" in page.text
    for invented in ("training examples", "relu", "quick", "Not shown"):
        assert invented not in page.text


def test_layers_are_named_where_they_fit_and_all_in_the_csv(deep_report):
    workdir, _, figures = deep_report
    ax = figures["activations_std_map"].axes[0]
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert 20 < len(names) < len(LAYERS)
    assert names == [LAYERS[row - 1] for row in ax.get_yticks()]
    assert pd.read_csv(workdir / "figures/toy-activations.csv").name.dropna().tolist() == LAYERS
    assert figures["histograms"].axes[0].get_xlabel() == f"pre-activation after {LAYERS[-4]}"


def test_tensorboard_gets_the_models_own_layers(deep_report):
    (folder,) = (deep_report[0] / "tensorboard").iterdir()
    events = event_accumulator.EventAccumulator(
        str(folder), {"histograms": 0, "scalars": 0}
    ).Reload()
    measured = {f"activations/std/{layer}" for layer in LAYERS[:-3]}
    others = {"train/loss", "val/perplexity", "tokens", "final/score"}
    assert set(events.Tags()["scalars"]) == measured | others
    for name, count in (("blocks/1/mlp/up/kernel", 3), ("loss", 1)):
        assert events.Histograms(f"weights/{name}")[0].histogram_value.num == count
    nodes = events.Graph().node
    assert {node.op for node in nodes} == {"Input", "Parameter", "Layer", "Loss"}
    inputs = {node.name: list(node.input) for node in nodes}
    assert len(inputs) == len(nodes)
    assert inputs["blocks/1/mlp/up/(layer)"] == ["blocks/1/mlp/up/kernel", f"^{LAYERS[5]}/(layer)"]
    assert inputs["(loss)"] == ["loss", f"^{LAYERS[-1]}/(layer)"]


@pytest.mark.filterwarnings("ignore:Glyph")  # No Korean font need be installed.
def test_runs_with_other_layers_series_and_lengths_share_a_section(tmp_path, deep):
    layers = [AWKWARD, "b", "c", "d"]
    tracks = {"activations/std": by_layer(layers), "tokens": by_layer(layers), AWKWARD: FALLING}
    config = OWN.set(tag=AWKWARD, activation=AWKWARD, steps=30)
    short = stored(tmp_path / "run", config, tracks, layers=layers, data=RECORDED)
    page, figures = drawn_report(tmp_path, [*deep, *short])
    assert page.has_only_our_scripts
    assert figures["final"].axes[1].get_xlabel() == "final val/perplexity"
    assert figures["final-2"].axes[0].get_ylabel() == "score"
    assert [len(ax.lines) for ax in figures["series"].axes] == [1, 1, 1]
    odd = next(figure for name, figure in figures.items() if "script" in name)
    assert "".join(odd.axes[0].get_ylabel().split()) == "".join(AWKWARD.partition("/")[2].split())
    assert AWKWARD in [text.get_text() for text in figures["curves"].legends[0].texts]
    rows = pd.read_csv(tmp_path / "figures/toy-activations.csv").dropna(subset="name")
    names = rows.groupby("series").name.agg(list).to_dict()
    assert names == {"deep": LAYERS, f"'{AWKWARD}": [f"'{AWKWARD}", *layers[1:]]}
    written = [*(tmp_path / "figures").iterdir(), *(tmp_path / "tensorboard").iterdir()]
    assert not any(set(path.name) & set("<>$\\ ") for path in written)
    assert sum("한글" in path.name for path in written) == 1


def test_a_loop_recorded_twice_is_two_arms(deep):
    twice = Runs([*deep, *retold(deep)])
    assert [len(arm) for arm in arms(twice).values()] == [1, 1]
    curves = next(figure for figure in comparison(twice).figures if figure.name == "curves")
    assert points(curves.make(twice)).series.nunique() == 2


def test_seeds_logged_at_other_steps_are_drawn_in_order(tmp_path, deep):
    (sparse,) = stored(tmp_path / "run", deep[0].config, {"tokens": [0, 5, 10]}, layers=LAYERS)
    sparse.config = sparse.config.set(seed=1)
    figure, (ax,) = panels()
    bands(ax, {"both": Runs([sparse, *deep])}, "tokens")
    assert points(figure)[["x", "y"]].values.tolist() == [[i, i] for i in range(11)]

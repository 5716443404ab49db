"""TensorBoard events for a run: its scalars, its histograms and the graph of its layers."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

from research.data import tfrecord
from research.report.files import Files
from research.report.layer_graph import layer_graph
from research.report.points import thin
from research.report.views import HISTOGRAM, SUPPORTING, axes_of
from research.store.runs import Run
from research.store.trajectory import Trajectory

WEIGHT_HISTOGRAMS = 5  # Saved steps, spread evenly.
SMALL_TRAJECTORY = 2**18  # In values. Reading all of one costs less than reading five states.
# A curve keeps as many points as TensorBoard shows, or fewer if its series has very many layers.
MOST_POINTS, FEWEST_POINTS, POINTS_OF_A_SERIES = 1000, 100, 20_000
Entry = tuple[int, dict[str, Any]]  # A step, and the fields of a summary's value.


def write_events(files: Files, folder: str, run: Run) -> None:
    """The file is named after the run's state, so a redraw finds it done, and adds no second."""
    state = f"{run.folder.identities()[run.member]} {run.step} {run.series_names}"
    path = files.path(
        f"{folder}/events.out.tfevents.{hashlib.sha256(state.encode()).hexdigest():.12}"
    )
    if path.exists():
        return
    weights = {name: run.weights(name) for name in run.weight_names}
    by_step = defaultdict(list)
    for step, value in (*_scalars(run), *_activations(run), *_weights(weights)):
        by_step[int(step)].append(value)
    graph = layer_graph(run, {name: saved.shape[1:] for name, saved in weights.items()})
    events = [Event(file_version="brain.Event:2"), Event(graph_def=graph.SerializeToString())]
    events += [Event(step=step, summary=Summary(value=by_step[step])) for step in sorted(by_step)]

    draft = path.with_name("draft")
    tfrecord.write(draft, (event.SerializeToString() for event in events))
    draft.replace(path)


def _scalars(run: Run) -> Iterator[Entry]:
    for name in run.series_names:
        if name.startswith(SUPPORTING) or len(axes_of(run, name)) > 2:
            continue
        if not (series := run.series(name)).size:
            continue
        places = [f"/{x}" for x in series[series.dims[1]].values] if series.ndim == 2 else [""]
        steps, curves = series["step"].values, series.values.astype(float).reshape(-1, len(places))
        most = int(np.clip(POINTS_OF_A_SERIES // len(places), FEWEST_POINTS, MOST_POINTS))
        for place, curve in zip(places, curves.T, strict=True):
            if place and np.isnan(curve).all():
                continue  # Not measured for this layer.
            kept = thin(curve, most=most)
            for step, value in zip(steps[kept].tolist(), curve[kept].tolist(), strict=True):
                yield step, {"tag": name + place, "simple_value": value}


def _activations(run: Run) -> Iterator[Entry]:
    if HISTOGRAM not in run.series_names:
        return
    counts = run.series(HISTOGRAM)
    steps, heights = counts["step"].values, counts.values.astype(float)
    low, high = (run.series(f"activations/{end}").values.astype(float) for end in ("low", "high"))
    for at in zip(*np.nonzero(np.isfinite(low) & np.isfinite(high + heights.sum(-1))), strict=True):
        tag = f"activations/{run.layers[at[1]]}"
        yield steps[at[0]], _histogram(tag, heights[at], low[at], high[at])


def _weights(weights: Mapping[str, Trajectory]) -> Iterator[Entry]:
    steps: dict[int, np.ndarray] = {}  # Parameters are saved together, so one read serves all.
    for name, saved in weights.items():
        if not math.prod(saved.shape):
            continue
        if len(saved) not in steps:
            steps[len(saved)] = saved.steps
        states = saved[:] if math.prod(saved.shape) <= SMALL_TRAJECTORY else saved
        for i in np.unique(np.linspace(0, len(saved) - 1, WEIGHT_HISTOGRAMS).astype(int)):
            if np.isfinite(values := np.asarray(states[i], float)).all():
                low, high = values.min(), values.max()
                if low == high:  # NumPy widens this by 0.5, which a huge value would not notice.
                    low, high = low + np.array([-0.5, 0.5]) * max(1, abs(low))
                counts, _ = np.histogram(values, 32, (low, high))
                yield steps[len(saved)][i], _histogram(f"weights/{name}", counts, low, high)


def _histogram(tag: str, counts: np.ndarray, low: float, high: float) -> dict[str, Any]:
    edges = np.linspace(low, high, len(counts) + 1)
    centres = (edges[1:] + edges[:-1]) / 2
    moments = {"num": counts.sum(), "sum": counts @ centres, "sum_squares": counts @ centres**2}
    bins = {"bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()}
    return {"tag": tag, "histo": HistogramProto(min=low, max=high, **moments, **bins)}

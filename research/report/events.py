"""TensorBoard events for a run: its scalars, its histograms and the graph of its layers."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

from research.data import tfrecord
from research.report.files import Files
from research.report.grouping import axes_of
from research.report.points import thin
from research.report.views import HISTOGRAM, SUPPORTING
from research.store.runs import Run
from research.store.trajectory import Trajectory

WEIGHT_HISTOGRAMS = 5  # They are of saved steps that are spread evenly.
MAX_POINTS = 1000  # TensorBoard shows no more of a curve. Those of the layers share 20 times that.
Entry = tuple[int, dict[str, Any]]  # A step, and the fields of a summary's value.


def write_events(files: Files, folder: str, run: Run) -> None:
    """Writes a run's events. The file is named after the run's state, so a redraw finds it done."""
    state = f"{run.path.name} {run.member} {run.step} {run.series_names}"
    path = files.path(f"{folder}/events.out.tfevents.{zlib.crc32(state.encode()):08x}")
    if path.exists():
        return
    weights = {name: run.weights(name) for name in run.weight_names}
    by_step = defaultdict(list)
    for step, value in (*_scalars(run), *_activations(run), *_weights(weights)):
        by_step[int(step)].append(value)
    graph = _graph(run.layers, weights)
    events = [Event(file_version="brain.Event:2"), Event(graph_def=graph.SerializeToString())]
    events += [Event(step=step, summary=Summary(value=by_step[step])) for step in sorted(by_step)]

    draft = path.with_name("draft")
    tfrecord.write(draft, (event.SerializeToString() for event in events))
    draft.replace(path)


def _graph(layers: list[str], weights: Mapping[str, Trajectory]) -> GraphDef:
    """Only the order of the layers is known, and a dotted edge ("^") stands for it."""
    graph = GraphDef(versions={"producer": 22})
    owned = defaultdict(list)
    for name, saved in weights.items():
        owners = (layer for layer in layers if f"{name}/".startswith(f"{layer}/"))
        owned[max(owners, key=len, default=None)].append(name)
        shape = graph.node.add(name=name, op="Parameter").attr["_output_shapes"].list.shape
        shape.add(dim=[{"size": size} for size in saved.shape[1:]])
    last = graph.node.add(name="(input)", op="Input")
    for layer in layers:
        inputs = [*owned[layer], f"^{last.name}"]
        last = graph.node.add(name=f"{layer}/(layer)", op="Layer", input=inputs)
    graph.node.add(name="(loss)", op="Loss", input=[*owned[None], f"^{last.name}"])
    return graph


def _scalars(run: Run) -> Iterator[Entry]:
    for name in run.series_names:
        if name.startswith(SUPPORTING) or len(axes_of(run, name)) > 2:
            continue
        if not (series := run.series(name)).size:
            continue
        places = [f"/{x}" for x in series[series.dims[1]].values] if series.ndim == 2 else [""]
        steps, curves = series["step"].values, series.values.astype(float).reshape(-1, len(places))
        most = int(np.clip(20 * MAX_POINTS // len(places), 100, MAX_POINTS))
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
    for name, saved in weights.items():
        picked = np.unique(np.linspace(0, len(saved) - 1, WEIGHT_HISTOGRAMS).astype(int))
        # Small states are read at once. Large ones are read alone, without all that lie between.
        states = saved[picked] if np.prod(saved.shape) < 2**18 else (saved[i] for i in picked)
        for step, state in zip(saved.steps[picked], states, strict=True):
            if (values := state.astype(float)).size and np.isfinite(values).all():
                low, high = values.min(), values.max()
                if low == high:  # NumPy widens this by 0.5, which a huge value would not notice.
                    low, high = low + np.array([-0.5, 0.5]) * max(1, abs(low))
                counts, _ = np.histogram(values, 32, (low, high))
                yield step, _histogram(f"weights/{name}", counts, low, high)


def _histogram(tag: str, counts: np.ndarray, low: float, high: float) -> dict[str, Any]:
    edges = np.linspace(low, high, len(counts) + 1)
    bins = {"bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()}
    return {"tag": tag, "histo": HistogramProto(min=low, max=high, num=counts.sum(), **bins)}

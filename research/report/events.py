"""TensorBoard events for a run: its scalars, its histograms and the graph of its layers."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.graph_pb2 import GraphDef
from tensorboardX.proto.summary_pb2 import HistogramProto, Summary
from tensorboardX.record_writer import RecordWriter

from research.report.comparison import HISTOGRAM, SUPPORTING
from research.report.files import Files
from research.report.points import thin
from research.store.runs import Run

WEIGHT_HISTOGRAMS = 5  # Saved steps, spread evenly.
Entry = tuple[int, dict[str, Any]]  # A step, and the fields of a summary's value.


def write_events(files: Files, folder: str, run: Run) -> None:
    """The file is named after the run's state, so a redraw finds it done, and adds no second."""
    state = f"{run.folder.identities()[run.member]} {run.step} {run.series_names}"
    path = files.path(
        f"{folder}/events.out.tfevents.{hashlib.sha256(state.encode()).hexdigest():.12}"
    )
    if path.exists():
        return
    by_step = defaultdict(list)
    for step, value in (*_scalars(run), *_activations(run), *_weights(run)):
        by_step[int(step)].append(value)
    events = [Event(file_version="brain.Event:2"), Event(graph_def=_graph(run).SerializeToString())]
    events += [Event(step=step, summary=Summary(value=by_step[step])) for step in sorted(by_step)]

    # SummaryWriter would start a thread and a queue for each of a sweep's many small runs.
    draft = path.with_name("draft")
    with contextlib.closing(RecordWriter(str(draft))) as writer:
        for event in events:
            writer.write(event.SerializeToString())
    draft.replace(path)


def _scalars(run: Run) -> Iterator[Entry]:
    for name in run.series_names:
        if name.startswith(SUPPORTING) or (series := run.series(name)).ndim > 2:
            continue
        places = [f"/{x}" for x in series[series.dims[1]].values] if series.ndim == 2 else [""]
        curves = series.values.astype(float).reshape(-1, len(places)).T
        for place, curve in zip(places, curves, strict=True):
            kept = thin(curve, most=1000)  # As many as TensorBoard shows.
            for step, value in zip(series["step"].values[kept], curve[kept], strict=True):
                yield step, {"tag": name + place, "simple_value": value}


def _activations(run: Run) -> Iterator[Entry]:
    if HISTOGRAM not in run.series_names:
        return
    counts = run.series(HISTOGRAM)
    steps, heights = counts["step"].values, counts.values
    low, high = (run.series(f"activations/{end}").values.astype(float) for end in ("low", "high"))
    for at in zip(*np.nonzero(np.isfinite(low) & np.isfinite(high)), strict=True):
        tag = f"activations/{run.layers[at[1]]}"
        yield steps[at[0]], _histogram(tag, heights[at], low[at], high[at])


def _weights(run: Run) -> Iterator[Entry]:
    for name in run.weight_names:
        saved = run.weights(name)
        for i in np.unique(np.linspace(0, len(saved) - 1, WEIGHT_HISTOGRAMS).astype(int)):
            if np.isfinite(values := saved[i].astype(float)).all():
                counts, edges = np.histogram(values, 32)
                yield saved.steps[i], _histogram(f"weights/{name}", counts, edges[0], edges[-1])


def _histogram(tag: str, counts: np.ndarray, low: float, high: float) -> dict[str, Any]:
    edges = np.linspace(low, high, len(counts) + 1)
    centres = (edges[1:] + edges[:-1]) / 2
    moments = {"num": counts.sum(), "sum": counts @ centres, "sum_squares": counts @ centres**2}
    bins = {"bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()}
    return {"tag": tag, "histo": HistogramProto(min=low, max=high, **moments, **bins)}


def _graph(run: Run) -> GraphDef:
    graph, model = GraphDef(), run.config.model
    graph.versions.producer = 22

    def add(name: str, op: str, *inputs: str, shape: tuple[int, ...] = ()) -> str:
        node = graph.node.add(name=name, op=op, input=inputs)
        if shape:
            dims = node.attr["_output_shapes"].list.shape.add().dim
            for size in shape:
                dims.add(size=size)
        return name

    last = add("input", "Input", shape=(-1, *run.data.input_shape))
    for layer in run.layers:
        owned = [name for name in run.weight_names if name.startswith(f"{layer}/")]
        parameters = [add(name, "Parameter", shape=run.weights(name).shape[1:]) for name in owned]
        last = add(f"{layer}/affine", "Affine", last, *parameters)
        if layer != run.layers[-1]:
            if model.norm != "none":
                last = add(f"{layer}/norm", model.norm, last)
            last = add(f"{layer}/{model.activation}", model.activation, last)
    add("loss", run.config.train.loss, last)
    return graph

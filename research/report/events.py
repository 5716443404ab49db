"""What TensorBoard gets of a run once it is stored: histograms, and the graph of its layers.

Its scalars were written while it trained, except those that were added since.
"""

import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

from research.config import RECORDED
from research.data import tfrecord
from research.report.grouping import axes_of
from research.report.views import HISTOGRAM
from research.store.runs import Run
from research.store.tracking import EVENT_FILE, LIVE, Board, Curves, scalar_events, tags
from research.store.trajectory import Trajectory

WEIGHT_HISTOGRAMS = 5  # They are of saved steps that are spread evenly.


def write_events(workdir: Path, board: Board, run: Run) -> None:
    """Writes a run's events. The file is named after the run's state, so a redraw finds it done."""
    folder = board.folder(workdir / run.path.name)
    state = f"{zlib.crc32(f'{run.step} {run.series_names}'.encode()):08x}"
    earlier = list(folder.glob(f"{EVENT_FILE}.*.stored-*"))
    if any(path.name.endswith(state) for path in earlier):
        return
    was_followed = any(folder.glob(f"{EVENT_FILE}.*.{LIVE}"))
    weights = {name: run.weights(name) for name in run.weight_names}
    graph = _graph(run.layers, weights).SerializeToString()
    events = [Event(file_version="brain.Event:2"), Event(graph_def=graph)]
    events += [*scalar_events(_curves(run, was_followed)), *_activations(run), *_weights(weights)]
    draft = folder / "draft"
    draft.write_bytes(tfrecord.encode(event.SerializeToString() for event in events))
    # TensorBoard reads files in the order of their names.
    draft.replace(folder / f"{EVENT_FILE}.{time.time():.3f}.stored-{state}")
    for outdated in earlier:
        outdated.unlink()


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


def _curves(run: Run, was_followed: bool) -> Iterator[Curves]:
    """When these were measured is not stored, so they get the time at which they are written."""
    live = ("train/", "test/", *(f"{probe}/" for probe in run.config.probes))
    for name in run.series_names:
        if was_followed and (name.startswith(live) or run.config.model.name == RECORDED):
            continue
        if len(dims := axes_of(run, name)[1:]) > 1 or not (series := run.series(name)).size:
            continue
        steps, values = series["step"].values, series.values.astype(float).reshape(len(series), -1)
        if names := tags(name, dims, values.shape[1], run.config, run.layers):
            yield Curves(names, steps, np.full(len(steps), time.time()), values)


def _activations(run: Run) -> Iterator[Event]:
    if HISTOGRAM not in run.series_names:
        return
    counts = run.series(HISTOGRAM)
    steps, heights = counts["step"].values, counts.values.astype(float)
    low, high = (run.series(f"activations/{end}").values.astype(float) for end in ("low", "high"))
    for at in zip(*np.nonzero(np.isfinite(low) & np.isfinite(high + heights.sum(-1))), strict=True):
        tag = f"activations/{run.layers[at[1]]}"
        yield _histogram(tag, steps[at[0]], heights[at], low[at], high[at])


def _weights(weights: Mapping[str, Trajectory]) -> Iterator[Event]:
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
                yield _histogram(f"weights/{name}", step, counts, low, high)


def _histogram(tag: str, step: int, counts: np.ndarray, low: float, high: float) -> Event:
    edges = np.linspace(low, high, len(counts) + 1)
    bins = {"bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()}
    histogram = HistogramProto(min=low, max=high, num=counts.sum(), **bins)
    summary = Summary(value=[{"tag": tag, "histo": histogram}])
    return Event(step=int(step), wall_time=time.time(), summary=summary)

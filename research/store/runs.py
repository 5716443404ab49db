"""Stored runs, as analyses and users read them."""

import functools
import math
from collections import UserList
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from research.config import RECORDED, RunConfig, varying
from research.errors import MissingRuns, unknown
from research.store.folder import Folder
from research.store.records import WEIGHTS
from research.store.trajectory import Trajectory

if TYPE_CHECKING:
    # They take a second to import, so the methods that need them do that.
    import pandas as pd
    import xarray as xr

CHANCE_MARGIN = 0.02  # A loss within this share of that of guessing is no better than it.
_IN_EVALUATION_MODE = ("test/", "surface/")


class DataFacts(NamedTuple):
    """What a run's folder keeps about its data, so that a report needs no data set."""

    name: str  # The data set's name.
    digest: str  # A hash of its content.
    credit: str  # Whom to cite for it.
    examples: int  # The number trained on; 0 for a recorded loop and for generated data.
    input_shape: list[int]  # The shape of one example.
    class_frequencies: list[float] | None  # Each class's share; None for regression.
    # The loss of the best answer that ignores the input, or a recorded loop's start, or None.
    chance_loss: float | Any
    constant_inputs: list[int]  # Flat positions that are 0 in every example, unscaled.


class Run:
    """One stored run. Its series and weights are read only when they are asked for.

    Attributes:
      config: The fields that it was trained with.
      data: Facts about its data.
      layers: The names of its layers, from the input to the output.
      path: Its folder.
      folder: The reader of that folder, which seeds that trained together share.
      member: This run's position among those seeds.
    """

    def __init__(self, folder: Folder, member: int) -> None:
        self.folder, self.member = folder, member
        self.path: Path = folder.path
        self.config: RunConfig = folder.configs[member]
        self.data = DataFacts(**folder.manifest["data"])
        self.layers: list[str] = folder.manifest["layers"]

    def __repr__(self) -> str:
        return f"Run({self.path.name!r}, seed={self.config.seed}, {self.status})"

    @property
    def status(self) -> Literal["finished", "diverged", "unfinished"]:
        """A run has diverged if its loss stopped being finite."""
        if self._diverged_at is not None:
            return "diverged"
        return "finished" if self.folder.manifest["done"] else "unfinished"

    @property
    def step(self) -> int:
        """How far the run has come."""
        return self.folder.manifest["step"] if self._diverged_at is None else self._diverged_at

    @property
    def provenance(self) -> list[dict[str, Any]]:
        """Versions, device and commit of each launch that trained a part of this run."""
        return self.folder.manifest["provenance"]

    @property
    def error(self) -> str | None:
        """What an unfinished run raised when it was last launched."""
        return self.folder.manifest.get("error")

    @property
    def findings(self) -> dict[int, list[dict[str, str]]]:
        """By step, the `kind`, `layer` and `message` of each finding. Empty if not diagnosed."""
        by_step = self.folder.manifest.get("findings", {}).get(str(self.member), {})
        return {int(step): found for step, found in by_step.items()}

    @property
    def series_names(self) -> list[str]:
        """The names that `series` and `final` accept."""
        state = set(self.folder.state_tracks)
        return [key for key in self.folder.tracks(self.member) if key not in state]

    @property
    def weight_names(self) -> list[str]:
        """The names that `weights` accepts."""
        tracks = self.folder.state_tracks
        return [key.removeprefix(WEIGHTS) for key in tracks if key.startswith(WEIGHTS)]

    @functools.cached_property
    def final_loss(self) -> float:
        """The last training loss; with minibatches, its mean over the last 5% of the run."""
        if self.status == "diverged":
            return math.inf
        return self.final("train/loss")

    @property
    def converged(self) -> bool:
        """Whether the loss ended finite, and more than 2% below that of guessing.

        Where the loss of guessing is not known, the run's own first loss takes its place.
        """
        baseline = self.data.chance_loss
        baseline = float(self.arrays("train/loss")[1][0]) if baseline is None else baseline
        return self.final_loss < baseline - CHANCE_MARGIN * abs(baseline)

    @property
    def code(self) -> set[str]:
        """A name for each version of the code that is known to compute this run."""
        manifest = self.folder.manifest
        versions = [{**parts, "libraries": ""} for parts in manifest.get("code", [])]
        names = {str(sorted(parts.items())) for parts in versions}
        # Formats 1 and 2 told versions of the user's own parts apart. A loop has only its layers.
        if manifest["format"] < 3 or not names:
            names.add(manifest.get("code_digest", "") if self.data.digest else str(self.layers))
        return names

    def final(self, name: str) -> float:
        """A scalar series' last value. Minibatch series are averaged over the last 5% of steps."""
        steps, values = self.arrays(name)
        noisy = name.startswith("train/") and self._batch_size != self.data.examples
        if name == "train/loss" and self.status != "diverged":  # A loop may skip a bad batch.
            steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
        if not len(steps):
            return math.nan
        return float(values[steps >= steps[-1] * (0.95 if noisy else 1)].mean())

    def series(self, name: str) -> "xr.DataArray":
        """A measured quantity over `step`. Step s is measured before update s is applied."""
        import xarray as xr

        steps, values = self.arrays(name)
        dims = self.folder.tracks(self.member)[name]["dims"]
        known = {"layer": self.layers, "size": list(self.config.probe_options.step_sizes)}
        coords = {"step": steps, **{dim: known[dim] for dim in dims if dim in known}}
        attrs = {
            "mode": "training",
            "batch_size": self._batch_size,
            "precision": self.config.train.precision,
            **self.folder.manifest.get("conditions", {}),
        }
        if name.startswith(_IN_EVALUATION_MODE):
            attrs["mode"] = "evaluation"
        return xr.DataArray(values, coords, ("step", *dims), name=name, attrs=attrs)

    def arrays(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A series' steps and values in NumPy, which is quicker than `series` for many runs."""
        if name not in self.series_names:
            raise MissingRuns(str(unknown("series", name, self.series_names)))
        steps, values = self.folder.series(name, self.member)
        kept = steps <= self.step
        shape = self.folder.tracks(self.member)[name]["shape"]
        return steps[kept], values[kept].reshape(-1, *shape)

    def weights(self, name: str) -> Trajectory:
        """A parameter such as "layer_1/kernel" at each saved step, unread until it is indexed."""
        if name not in self.weight_names:
            raise MissingRuns(str(unknown("saved parameter", name, self.weight_names)))
        return Trajectory(self.folder, WEIGHTS + name, self.member, self.step)

    def params(self, step: int) -> dict[Any, Any]:
        """The parameters at a saved step, as nested dicts of NumPy arrays.

        The items of a list have their positions as keys, and a key with slashes is split at them.
        A run of format 1 or 2 also gives its running statistics, since it did not tell them apart.
        """
        statistics = self.folder.manifest.get("statistics", [])
        saved = {name: self.weights(name) for name in self.weight_names if name not in statistics}
        steps = next(iter(saved.values())).steps.tolist() if saved else []
        if step not in steps:
            nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:2])
            fix = f"Try {' or '.join(map(str, nearest))}." if steps else "It has saved none yet."
            raise MissingRuns(f"Step {step} of {self.path.name} is not a saved step. {fix}")
        tree: dict[Any, Any] = {}
        for name, trajectory in saved.items():
            *parents, leaf = (int(key) if key.isdecimal() else key for key in name.split("/"))
            node = functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)
            node[leaf] = trajectory[steps.index(step)]
        return tree

    @property
    def _diverged_at(self) -> int | None:
        return self.folder.manifest["diverged_at"][self.member]

    @property
    def _batch_size(self) -> int:
        return self.config.train.batch_size or self.data.examples


class Runs(UserList[Run]):
    """Runs to select from by config field, named in full or by its unique last part."""

    def __repr__(self) -> str:
        return f"Runs({len(self)} runs, varying {', '.join(self.varying()) or 'nothing'})"

    def where(self, **wanted: Any) -> "Runs":
        """The runs with these values, as in `where(norm="batch")`, or else `MissingRuns`."""
        found = [run for run in self if all(run.config.get(k) == v for k, v in wanted.items())]
        if not found:
            fields = " and ".join(f"{path}={value}" for path, value in wanted.items())
            raise MissingRuns(f"There is no run with {fields}.")
        return Runs(found)

    def by(self, path: str) -> dict[Any, "Runs"]:
        """The runs for each value of a field, in order of first appearance."""
        groups: dict[Any, list[Run]] = {}
        for run in self:
            value = run.config.get(path)
            key = tuple(value.items()) if isinstance(value, dict) else value
            groups.setdefault(key, []).append(run)
        return {value: Runs(runs) for value, runs in groups.items()}

    def varying(self) -> list[str]:
        """The config fields in which these runs differ."""
        paths = varying(run.config for run in self)
        if all(run.config.model.name == RECORDED for run in self):  # A loop stops when it likes.
            return [path for path in paths if path != "train.steps"]
        return paths

    def to_frame(self) -> "pd.DataFrame":
        """One row for each run: the fields that vary, its seed, its status and its final values.

        Each series with one number a step gives a column. A run that diverged has an infinite
        "train/loss" and no other final value, and an unfinished run has none at all.
        """
        import pandas as pd

        paths, rows = [path for path in self.varying() if path != "seed"], []
        for run in self:
            row: dict[str, Any] = {}
            for path in paths:
                if isinstance(value := run.config.get(path), Mapping):  # Such as model.options.
                    row |= {f"{path}.{key}": inner for key, inner in value.items()}
                else:
                    row[path] = value
            row |= {"seed": run.config.seed, "status": run.status}
            tracks = run.folder.tracks(run.member)
            for name in (name for name in run.series_names if not tracks[name]["dims"]):
                column = f"final {name}" if name in (*paths, "seed", "status") else name
                row[column] = run.final(name) if run.status == "finished" else math.nan
            rows.append(row | ({"train/loss": math.inf} if run.status == "diverged" else {}))
        return pd.DataFrame(rows)

    def series(self, name: str) -> "xr.DataArray":
        """One arm's series over (seed, step, ...), with NaN after a run has diverged."""
        import xarray as xr

        seeds = [run.config.seed for run in one_arm(self)]
        stacked = xr.concat([run.series(name) for run in self], "seed", join="outer")
        return stacked.assign_coords(seed=seeds)


def one_arm(runs: Runs) -> Runs:
    """The runs, if they differ only in their seed. Anything else must not be pooled."""
    if not runs or len(runs.by("seed")) < len(runs) or set(runs.varying()) - {"seed"}:
        raise MissingRuns(f"Expected seeds of one arm, but got {runs!r}.")
    trained = [run for run in runs if run.folder.manifest["segments"]] or runs[:1]
    if not set.intersection(*(run.code for run in trained)):
        raise MissingRuns(
            "These seeds were trained by different code, and are not pooled. Launch them together, "
            "and read the result with research.load(workdir, latest=True)."
        )
    return runs

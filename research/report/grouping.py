"""Arms: the runs that differ only in their seed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from research.config import RECORDED
from research.store.runs import Run, Runs

NOT_CONVERGED = "did not converge"


def text(value: Any) -> str:
    """Returns a config value as text that is short enough for a label."""
    if isinstance(value, Mapping):
        return " ".join(f"{key}:{text(inner)}" for key, inner in value.items()) or "none"
    if isinstance(value, tuple):
        if len(value) > 3 and len(set(value)) == 1:
            return f"{len(value)} x {text(value[0])}"
        return "-".join(map(text, value)) or "none"
    return f"{value:.6g}" if isinstance(value, float) else str(value) or "none"


def split(runs: Runs, paths: Iterable[str]) -> list[tuple[dict[str, Any], Runs]]:
    """Returns each combination of the fields' values that occurs, with its runs."""
    groups: list[tuple[dict[str, Any], Runs]] = [({}, runs)]
    for path in paths:
        groups = [
            ({**values, path: inner[0].config.get(path)}, inner)
            for values, group in groups
            for inner in group.by(path).values()
        ]
    return groups


def describe(values: Mapping[str, Any]) -> str:
    """Returns a label for these values. A name such as "relu" needs no field; a number does."""
    words = []
    for path, value in values.items():
        field, word = path.rpartition(".")[2], text(value)
        if value is None and path.startswith("model.options."):
            word = "default"
        if path == "model.name" and not value:
            word = "built-in net"
        words.append(word if isinstance(value, str) and word != "none" else f"{field}={word}")
    return ", ".join(words)


def fields(runs: Runs) -> list[str]:
    """Returns the fields that vary, besides the seed. Each of a model's options is a field."""
    paths = [path for path in runs.varying() if path != "seed"]
    if "model.options" in paths:
        names = dict.fromkeys(name for run in runs for name in run.config.model.options)
        options = [f"model.options.{name}" for name in names]
        at = paths.index("model.options")
        paths[at : at + 1] = [path for path in options if len(runs.by(path)) > 1]
    return paths


def arms(runs: Runs, *, named_by: str | None = None) -> dict[str, Runs]:
    """Returns every arm, by a label that tells it apart and starts with the field `named_by`."""
    labelled: dict[str, Runs] = {}
    paths = fields(runs)
    for known, group in split(runs, [named_by] if named_by else []):
        for values, arm in _arms(group, known, paths):
            label = describe(values) or arm[0].config.tag or "all runs"
            labelled[f"{label} ({len(labelled) + 1})" if label in labelled else label] = arm
    return labelled


def _arms(
    runs: Runs, known: dict[str, Any], paths: list[str]
) -> Iterator[tuple[dict[str, Any], Runs]]:
    # One field at a time, so that a field which only follows from another stays out of the label.
    for i, path in enumerate(paths):
        if len(groups := split(runs, [path])) > 1:
            for values, group in groups:
                yield from _arms(group, known | values, paths[i + 1 :])
            return
    # A config may come twice, as when a loop is recorded again. Those are not seeds of one arm.
    seen, repeats = Counter[Any](), dict[Any, list[Run]]()
    for run in runs:
        # A recorded loop's config does not say which model it trained.
        model = tuple(run.layers) if run.config.model.name == RECORDED else ()
        seen[model, run.config.seed] += 1
        repeats.setdefault((model, seen[model, run.config.seed]), []).append(run)
    yield from ((known, Runs(arm)) for arm in repeats.values())


def has_failed(run: Run) -> bool:
    """Whether a run did not converge. An unfinished one still may; one with no loss cannot tell."""
    return run.status == "diverged" or (_has_ended(run, "train/loss") and not run.converged)


def failures(runs: Runs) -> int:
    """Counts the runs that did not converge."""
    return sum(map(has_failed, runs))


def _has_ended(run: Run, series: str) -> bool:
    return run.status == "finished" and series in run.series_names


def with_outcome(label: str, runs: Runs) -> str:
    """Returns the label, with how many of the runs did not converge, if any."""
    failed = failures(runs)
    share = "" if failed == len(runs) else f"{failed} of {len(runs)} "
    return f"{label} ({share}{NOT_CONVERGED})" if failed else label


def axes_of(run: Run, series: str) -> tuple[str, ...]:
    """Returns the names of a series' axes, without reading its values."""
    return ("step", *run.folder.tracks(run.member)[series]["dims"])


def scalars(runs: Runs) -> list[str]:
    """Returns the names of the series that hold one number a step."""
    found = (name for run in runs for name in run.series_names if len(axes_of(run, name)) == 1)
    return list(dict.fromkeys(found))


def metrics(runs: Runs) -> list[str]:
    """Returns the task's own series, the loss first, with each `train/NAME` before `test/NAME`."""
    names = [name for name in scalars(runs) if name.startswith(("train/", "test/"))]
    return sorted(names, key=lambda x: (not x.endswith("/loss"), x.split("/")[1:], "test/" in x))


def final_values(arm: Runs, series: str) -> list[float]:
    """Returns the final value of each seed that finished."""
    return [run.final(series) for run in arm if _has_ended(run, series)]

"""The analysis that any runs get: which tables and figures show everything that they stored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from matplotlib.figure import Figure

from research.report import drawings
from research.report.drawings import Arms, every_run, those
from research.report.grouping import arms, describe, fields, split
from research.report.study import Exhibit, Study
from research.report.style import PALETTE
from research.report.tables import summary_cells
from research.report.views import HISTOGRAM, View, views
from research.store.runs import Runs

T = TypeVar("T")
TITLES = {
    "curves": "Learning curves",
    "drift": "Gradient drift",
    "step_sweep": "Steps along the gradient",
    "layer_stats": "Gradients, weights and updates",
    "activations": "Outputs of the layers",
    "norm_gradient": "Gradient at the norm's input",
    "sharpness": "Sharpness",
    "": "Other series",
}
MAX_PANELS, MAX_ROWS = 12, 64  # Of one figure.


def comparison(runs: Runs) -> Study:
    """Returns the study that sets the arms side by side."""
    every = arms(runs)
    study = Study("Comparison", "How do the arms differ?")
    caption = "Final values"
    if _has_seeds(every):
        caption += ", as mean ± standard deviation over the seeds that finished"
    if any(run.config.train.batch_size not in (None, run.data.examples) for run in runs):
        caption += ". Training values are means over the last 5% of steps"
    study.table("Arms", name="arms", caption=f"{caption}.")(summary_cells)
    study.figures += _against_numbers(runs)
    for lot in _lots(list(every.items()), MAX_ROWS) if len(every) > 1 else ():
        caption = "Each dot is one run that finished."
        study.figures.append(_figure("final", "Final values", caption, drawings.dots, dict(lot)))
    for lot in _lots(list(every.items()), len(PALETTE)):  # No more arms than there are colours.
        study.figures += _over_steps(dict(lot))
    return study


def _against_numbers(runs: Runs) -> Iterator[Exhibit[Figure]]:
    """A figure for each field whose number varies while all other fields stay as they are."""
    paths = fields(runs)
    for path in paths:
        if not all(type(run.config.get(path)) in (int, float) for run in runs):
            continue
        groups = split(runs, [other for other in paths if other != path])
        curves = [(describe(x) or "all runs", group) for x, group in groups]
        swept = [(label, group) for label, group in curves if len(group.by(path)) > 1]
        name = path.rpartition(".")[2]
        for lot in map(dict, _lots(swept, len(PALETTE))):
            arguments = f"final_by_{name}", f"Final values against {name}"
            caption = _lines(arms(every_run(lot)))
            if any(run.status == "diverged" for run in every_run(lot)):
                caption += " A triangle on the top edge marks a value at which a run diverged."
            yield _figure(*arguments, caption, drawings.against, lot, path)


def _over_steps(shown: Arms) -> Iterator[Exhibit[Figure]]:
    for prefix, group in views(every_run(shown)).items():
        name, title = prefix or "series", TITLES.get(prefix, prefix)
        for lot in _lots(group, MAX_PANELS):
            caption = _lines(shown)
            diverged = [run for run in every_run(shown) if run.status == "diverged"]
            if any(
                view.axis == "step" and view.applies_to(run) for view in lot for run in diverged
            ):
                caption += (
                    " A run that diverged is dotted, ends in a cross, and may leave the panel."
                )
            yield _figure(name, title, caption, drawings.curves, shown, lot)
        for view in group:
            if view.axis == "layer" and (having := those(shown, view.has_values)):
                yield _map(name, title, having, view)
    if having := those(shown, lambda run: HISTOGRAM in run.series_names):
        caption = (
            "The last hidden layer's output, before any non-linearity, in each arm's first seed."
        )
        yield _figure("histograms", "Activation histograms", caption, drawings.ridges, having)


def _map(name: str, title: str, shown: Arms, view: View) -> Exhibit[Figure]:
    caption = "Each row is a layer, with the input at the top. Grey means no finite value."
    if _has_seeds(shown):
        caption += " Each cell is the median over seeds."
    if "unit" in view.axes:
        caption += " A layer's value is the mean over its units."
    title = f"{title}: {view.quantity}, by layer and step"
    return _figure(f"{name}_{view.quantity}_map", title, caption, drawings.maps, shown, view)


def _lines(shown: Arms) -> str:
    most = max(map(len, shown.values()))
    if most == 1:
        return "There is one seed for each line."
    spread = "all seeds" if most <= 10 else "all seeds, or the middle 80% of more than ten"
    return f"Each line is the median over seeds, in a band that spans {spread}."


def _has_seeds(shown: Mapping[str, Runs]) -> bool:
    return any(len(arm) > 1 for arm in shown.values())


def _figure(
    name: str, title: str, caption: str, draw: Callable[..., Figure], *args: Any
) -> Exhibit[Figure]:
    return Exhibit(name, title, caption, lambda runs: draw(*args))


def _lots(items: Sequence[T], most: int) -> list[list[T]]:
    return [list(items[start : start + most]) for start in range(0, len(items), most)]

"""A diagnosis, and how it is shown in a terminal and a notebook."""

import dataclasses
import functools
import html
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from research.diagnosis.finding import Finding
from research.diagnosis.snapshot import (
    Snapshot,
    norm,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

WIDTH = 100  # Of the printed text.


class Row(NamedTuple):
    """One layer's line of the table. NaN means that a column does not apply to it.

    Attributes:
        layer: The layer's name.
        weight_norm: The norm of its parameters.
        gradient_norm: The norm of their gradient.
        arriving: The norm of the gradient at its output.
        mean: The mean of that output.
        std: Its standard deviation.
        units: How many units there are.
        distinct: How many of them differ in their incoming weights.
        dead: The share of units that are off on every example.
        saturated: The share of values at which the non-linearity is flat.
    """

    layer: str
    weight_norm: float
    gradient_norm: float
    arriving: float = math.nan
    mean: float = math.nan
    std: float = math.nan
    units: float = math.nan
    distinct: float = math.nan
    dead: float = math.nan
    saturated: float = math.nan


def rows(snapshot: Snapshot) -> tuple[Row, ...]:
    """A layer with several outputs shows its last, and its worst shares of stuck units."""

    def row(name: str, leaves: Sequence[int]) -> Row:
        weights = norm(snapshot.leaves[leaf] for leaf in leaves)
        gradients = norm(snapshot.gradients[leaf] for leaf in leaves)
        own = [call for call in snapshot.calls if call.layer == name]
        if not own:
            return Row(name, weights, gradients)
        last = own[-1]
        dead, saturated = np.fmax.reduce([(call.dead, call.saturated) for call in own]).tolist()
        outputs = last.arriving, last.mean, last.std, last.units, last.distinct
        return Row(name, weights, gradients, *outputs, dead, saturated)

    return tuple(row(name, leaves) for name, leaves in snapshot.layout.layers.items())


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Printing it shows the table, the findings and the notes.

    Attributes:
        findings: At most one of each kind, with causes before their effects.
        notes: What was not checked, or was checked only after a step.
        loss: The loss on the batch.
        rows: The lines of `table`.
    """

    findings: list[Finding]
    notes: list[str]
    loss: float
    rows: tuple[Row, ...]

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each layer, from the input to the output. NaN is "does not apply"."""
        import pandas as pd

        return pd.DataFrame(self.rows).set_index("layer")

    def plot(self) -> "Figure":
        """Gradients, outputs and stuck units against depth, with the layers at fault shaded."""
        from research.diagnosis.plot import plot

        return plot(self.table, self.findings)

    def __repr__(self) -> str:
        findings = [
            f"{found.kind} in {found.layer}\n{_wrapped(found.message, '  ')}"
            for found in self.findings
        ]
        notes = [_wrapped(f"Note: {note}") for note in self.notes]
        table = "\n".join(line.rstrip() for line in self._cells().to_string().splitlines())
        return "\n\n".join([table, self._headline(), *findings, *notes])

    def _repr_html_(self) -> str:
        findings = "".join(
            "<li><b>{}</b> in <code>{}</code>: {}</li>".format(*map(html.escape, found[:3]))
            for found in self.findings
        )
        notes = "".join(f"<p><i>{html.escape(note)}</i></p>" for note in self.notes)
        table = self._cells().to_html(escape=True, border=0)
        return f"<div><p><b>{self._headline()}</b></p><ul>{findings}</ul>{notes}{table}</div>"

    def _headline(self) -> str:
        count = len(self.findings)
        return f"Loss {self.loss:.4g}. {count or 'No'} finding{'s' * (count != 1)}."

    def _cells(self) -> "pd.DataFrame":
        formats = {"units": ".0f", "distinct": ".0f", "dead": ".0%", "saturated": ".0%"}

        def cell(value: float, row: Row, column: str) -> str:
            absent = column in formats or (math.isnan(row.units) and not column.endswith("norm"))
            return "-" if math.isnan(value) and absent else f"{value:{formats.get(column, '.3g')}}"

        cells: Any = self.table.astype(object).rename_axis(None)
        for i, row in enumerate(self.rows):
            cells.iloc[i] = [cell(getattr(row, column), row, column) for column in cells.columns]
        return cells


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.indent(textwrap.fill(text, WIDTH - len(indent), break_on_hyphens=False), indent)

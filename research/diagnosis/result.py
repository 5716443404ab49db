"""A diagnosis, and how it is shown in a terminal and a notebook."""

import dataclasses
import functools
import html
import math
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from research.diagnosis.finding import Finding
from research.diagnosis.snapshot import Snapshot
from research.diagnosis.sums import norm

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

WIDTH = 100  # Of the printed text.
# The table's columns that are not printed with three digits.
FORMATS = {"units": ".0f", "distinct": ".0f", "dead": ".0%", "saturated": ".0%"}
COLUMNS = ("weight_norm", "gradient_norm", "arriving", "mean", "std", *FORMATS)


def rows(snapshot: Snapshot) -> dict[str, dict[str, float]]:
    """Each layer's line of the table.

    A layer that is called several times shows its last call, but the worst of any call's
    `distinct`, `dead` and `saturated`.
    """
    found = {}
    for name, leaves in snapshot.layout.layers.items():
        found[name] = row = {
            "weight_norm": norm(snapshot.leaves[leaf] for leaf in leaves),
            "gradient_norm": norm(snapshot.gradients[leaf] for leaf in leaves),
        }
        if own := [call for call in snapshot.calls if call.layer == name]:
            row |= {column: getattr(own[-1], column) for column in COLUMNS[2:]}
            row["distinct"] = min(c.distinct for c in own if c.units == own[-1].units)
            row["dead"], row["saturated"] = np.fmax.reduce([(c.dead, c.saturated) for c in own])
    return found


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` found. Printing it shows the table, the findings and the notes.

    Attributes:
        findings: At most one of each kind, with causes before their effects.
        notes: What was not checked, or was checked only after a step.
        loss: The loss on the batch.
        rows: The lines of `table`, by layer. The later columns are explained in `CallStats`.
    """

    findings: list[Finding]
    notes: list[str]
    loss: float
    rows: dict[str, dict[str, float]]

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each layer, from the input to the output. NaN is "does not apply"."""
        import pandas as pd

        return pd.DataFrame(self.rows.values(), pd.Index(self.rows, name="layer"), COLUMNS)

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
        def cell(row: dict[str, float], column: str) -> str:
            absent = column not in row or (column in FORMATS and math.isnan(row[column]))
            return "-" if absent else format(row[column], FORMATS.get(column, ".3g"))

        cells: Any = self.table.rename_axis(None)
        return cells.assign(**{c: [cell(row, c) for row in self.rows.values()] for c in cells})


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.indent(textwrap.fill(text, WIDTH - len(indent), break_on_hyphens=False), indent)

"""The report's files: safe names, tables as text, and the removal of earlier reports' files."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

FIGURES, EVENTS = "figures", "tensorboard"
LISTING = ".report_files"  # What the last report wrote. No other file is ever removed.
MAX_NAME_BYTES = 120


class Files:
    """Hands out paths in a work directory, and at the end removes what only earlier reports had."""

    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir
        self._written: list[str] = []
        self._stems: set[str] = set()

    def stem(self, folder: str, *words: str) -> str:
        """Returns `folder/words`, unlike any earlier stem even where file names ignore case."""
        name = "-".join(re.sub(r"[^\w.=+-]+", "_", word).strip("._") for word in words if word)
        name = name.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip(".-=+") or "unnamed"
        stem, copy = f"{folder}/{name}", 1
        while stem.casefold() in self._stems:
            copy += 1
            stem = f"{folder}/{name}-{copy}"
        self._stems.add(stem.casefold())
        return stem

    def path(self, name: str) -> Path:
        """Returns where to write a file of this report."""
        self._written.append(name)
        path = self.workdir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def remove_stale(self) -> None:
        """Removes the files that the last report wrote, and this one did not."""
        listing = self.path(LISTING)
        listing.touch()
        stale = set(listing.read_text("utf-8", "replace").splitlines()) - set(self._written)
        for path in (*self.workdir.glob(f"{FIGURES}/*"), *self.workdir.glob(f"{EVENTS}/*/*")):
            if path.relative_to(self.workdir).as_posix() in stale:
                path.unlink()
        listing.write_text("\n".join(self._written), "utf-8")


def flatten(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the table with one row of headings, and any telling index as a column."""
    table = table.copy()
    table.columns = [" ".join(map(str, c)) if isinstance(c, tuple) else str(c) for c in table]
    if table.index.names == [None] and pd.api.types.is_integer_dtype(table.index):
        return table
    return table.reset_index(
        names=[name or "" for name in table.index.names], allow_duplicates=True
    )


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Writes a table whose text no spreadsheet will run as a formula."""
    words = table.select_dtypes(exclude="number").to_numpy().ravel()
    formulas = {word: f"'{word}" for word in {*words, *table.columns} if _is_formula(word)}
    safe = table.replace(formulas).rename(columns=formulas)
    safe.to_csv(path, index=False, float_format="%.9g", lineterminator="\n")


def write_latex(path: Path, table: pd.DataFrame) -> None:
    """Writes a table for the booktabs package, with its text escaped."""
    style = table.style.hide().format(escape="latex").format_index(escape="latex", axis="columns")
    path.write_text(style.to_latex(hrules=True), encoding="utf-8")


def _is_formula(cell: Any) -> bool:
    """Spreadsheets run text that starts like a formula, unless it follows an apostrophe."""
    return isinstance(cell, str) and bool(re.match(r"[=+@\t\r]|-(?![\d.e ±%,-]*$)", cell))

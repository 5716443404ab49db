"""The report's files: safe names, tables as text, and a ledger of what is ours to remove."""

import contextlib
import re
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

FIGURES, EVENTS = "figures", "tensorboard"
LEDGER = ".report_files"
LONGEST_NAME = 120  # In bytes.


class Files:
    """Hands out paths in a work directory, and at the end removes what only earlier reports had."""

    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir.absolute()
        self._ledger = self.workdir / LEDGER
        self._current: list[str] = []
        self._stems: set[str] = set()
        self.workdir.mkdir(parents=True, exist_ok=True)
        self._ledger.touch()

    def stem(self, folder: str, *words: str) -> str:
        """`folder/words`, unlike any earlier one even where names ignore case."""
        name = "-".join(re.sub(r"[^\w.=+-]+", "_", word).strip("._") for word in words if word)
        name = name.encode()[:LONGEST_NAME].decode(errors="ignore").strip(".-=+") or "unnamed"
        stem, copy = f"{folder}/{name}", 1
        while stem.casefold() in self._stems:
            copy += 1
            stem = f"{folder}/{name}-{copy}"
        self._stems.add(stem.casefold())
        return stem

    def path(self, name: str) -> Path:
        """Enters a file in the ledger before it is written, so that a crash leaves no orphan."""
        with self._ledger.open("a", encoding="utf-8") as ledger:
            ledger.write(f"{name}\n")
        self._current.append(name)
        path = self.workdir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def disown(self, stem: str) -> None:
        """Marks what was written under a stem as stale."""
        self._current = [name for name in self._current if name.rpartition(".")[0] != stem]

    def remove_stale(self) -> None:
        listed = self._ledger.read_text(encoding="utf-8", errors="replace").splitlines()
        for name in map(PurePosixPath, set(listed) - set(self._current)):
            if (
                len(name.parts) > 1
                and name.parts[0] in (FIGURES, EVENTS)
                and ".." not in name.parts
            ):
                with contextlib.suppress(OSError):  # Gone already, or the folder holds more.
                    (self.workdir / name).unlink()
                    (self.workdir / name.parent).rmdir()
        self._ledger.write_text("".join(f"{name}\n" for name in self._current), encoding="utf-8")


def flatten(table: pd.DataFrame) -> pd.DataFrame:
    """With one row of headings, and any index that says something moved into the columns."""
    table = table.copy()
    table.columns = [" ".join(map(str, c)) if isinstance(c, tuple) else str(c) for c in table]
    if table.index.names == [None] and pd.api.types.is_integer_dtype(table.index):
        return table
    return table.reset_index(
        names=[name or "" for name in table.index.names], allow_duplicates=True
    )


def write_csv(path: Path, table: pd.DataFrame) -> None:
    safe = table.rename(columns=_inert)
    for i, dtype in enumerate(safe.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            column = safe.iloc[:, i]
            safe.isetitem(i, column.map({cell: _inert(cell) for cell in column.unique()}))
    safe.to_csv(path, index=False, float_format="%.9g", lineterminator="\n")


def write_latex(path: Path, table: pd.DataFrame) -> None:
    style = table.style.hide().format(escape="latex").format_index(escape="latex", axis="columns")
    path.write_text(style.to_latex(hrules=True), encoding="utf-8")


def _inert(cell: Any) -> Any:
    """Spreadsheets run text that starts like a formula, unless it follows an apostrophe."""
    formula = isinstance(cell, str) and re.match(r"[=+@\t\r]|-(?![\d.e ±%,-]*$)", cell)
    return f"'{cell}" if formula else cell

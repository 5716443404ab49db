"""The report's files: their safe names, and the removal of earlier reports' files."""

from pathlib import Path

from research.store.tracking import EVENTS, safe_name

FIGURES = "figures"
LISTING = ".report_files"  # What the last report wrote. No other file is ever removed.


class Files:
    """Hands out paths in a work directory, and at the end removes what only earlier reports had."""

    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir
        self._written: list[str] = []
        self._stems: set[str] = set()

    def stem(self, folder: str, *words: str) -> str:
        """Returns `folder/words`, unlike any earlier stem even where file names ignore case."""
        name = safe_name(*words)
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
        # Release 0.2 also listed its event files.
        for path in (*self.workdir.glob(f"{FIGURES}/*"), *self.workdir.glob(f"{EVENTS}/*/*")):
            if path.relative_to(self.workdir).as_posix() in stale:
                path.unlink()
        listing.write_text("\n".join(self._written), "utf-8")

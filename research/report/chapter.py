"""One section of the report: what the launcher gives, and what the page says about it."""

from collections.abc import Sequence
from dataclasses import dataclass

from research.config import RECORDED
from research.report.grouping import failures
from research.report.results import Results
from research.report.study import Study
from research.store.runs import DataFacts, Run, Runs


@dataclass(frozen=True)
class Section:
    """One study of a launch, with its runs."""

    name: str  # The name of its config file.
    study: Study | None  # None gets the generic comparison.
    runs: Runs  # Those of its runs that are stored.
    scale: str  # The value of --scale.
    overrides: list[str]  # The user's flags, as text.
    swept: list[str]  # The full paths that the user swept.
    missing: int = 0  # Runs of the launch that were never started, or are damaged.
    errors: Sequence[str] = ()  # One line for each failure that left no run to tell of it.


@dataclass(frozen=True)
class Chapter:
    """A section once it is analysed, as the page reads it."""

    section: Section  # What the launcher gave.
    results: list[Results]  # One for each value of a swept field, and then the comparison.
    raised: dict[str, list[str]]  # The runs behind each error.
    diagnosed: list[tuple[str, Run]]  # The runs that were diagnosed, each with its arm's label.
    findings_file: str  # The CSV of their findings.

    @property
    def title(self) -> str:
        """The section's heading."""
        return self.section.study.title if self.section.study else self.section.name

    @property
    def sick(self) -> list[tuple[str, Run]]:
        """Those of the diagnosed runs that have a finding."""
        return [(label, run) for label, run in self.diagnosed if any(run.findings.values())]

    @property
    def facts(self) -> dict[str, list[str]]:
        """What the results stand on."""
        runs = self.section.runs
        counts = {
            "in all": len(runs),
            "did not converge": failures(runs),
            "raised an error": sum(bool(run.error) for run in runs),
            "unfinished": sum(run.status == "unfinished" and not run.error for run in runs),
            "more missing": self.section.missing,
        }
        launched = any(run.config.model.name != RECORDED for run in runs)  # A loop has no scale.
        steps = sorted({run.config.train.steps for run in runs})
        facts = {
            "Scale": [self.section.scale] if launched else [],
            "Model": [run.config.model.name for run in runs],
            "Data": [_data(run.data) for run in runs],
            "Runs": [", ".join(f"{n:,} {what}" for what, n in counts.items() if n) or "none"],
            "Steps": [" to ".join(f"{n:,}" for n in dict.fromkeys(steps[:1] + steps[-1:]))],
            "Overrides": self.section.overrides or ["none"],
        }
        stated = {name: [*filter(None, dict.fromkeys(lines))] for name, lines in facts.items()}
        return {name: lines for name, lines in stated.items() if lines}


def _data(data: DataFacts) -> str:
    size = f"{data.examples:,} training examples" if data.examples else ""
    return ". ".join(filter(None, (", ".join(filter(None, (data.name, size))), data.credit)))

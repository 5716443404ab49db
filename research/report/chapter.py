"""One section of the report: what the launcher gives, and what the page says about it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from research.report.grouping import failures
from research.report.health import Diagnosed
from research.report.results import Results
from research.report.study import Study
from research.store.runs import DataFacts, Runs

MOST_LENGTHS = 4  # Of runs, that are listed one by one.


@dataclass(frozen=True)
class Section:
    name: str
    study: Study | None  # None gets the generic comparison.
    runs: Runs
    scale: str
    overrides: list[str]  # The user's flags, as text.
    swept: list[str]  # The full paths that the user swept.
    missing: int = 0  # Runs of the launch that were never started, or are damaged.
    errors: Sequence[str] = ()  # One line for each failure that left no run to tell of it.


@dataclass(frozen=True)
class Chapter:
    section: Section
    results: list[Results]
    raised: dict[str, list[str]]  # The runs behind each error.
    diagnosed: list[Diagnosed]
    findings_file: str

    @property
    def title(self) -> str:
        return self.section.study.title if self.section.study else self.section.name

    @property
    def question(self) -> str:
        if self.results:
            return self.results[0].study.question
        return "" if self.section.runs else "No runs are stored."

    @property
    def verdicts(self) -> Counter[str]:
        return Counter(j.evidence.verdict for part in self.results for j in part.claims)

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
        launched = any(run.data.examples for run in runs)  # A recorded loop has no scale.
        facts = {
            "Scale": [self.section.scale] if launched else [],
            "Model": [run.config.model.name for run in runs],
            "Data": [_data(run.data) for run in runs],
            "Runs": [", ".join(f"{n:,} {what}" for what, n in counts.items() if n) or "none"],
            "Steps": [_lengths(sorted({run.config.train.steps for run in runs}))],
            "Overrides": self.section.overrides or ["none"],
        }
        stated = {name: [*filter(None, dict.fromkeys(lines))] for name, lines in facts.items()}
        return {name: lines for name, lines in stated.items() if lines}


def _data(data: DataFacts) -> str:
    size = f"{data.examples:,} training examples" if data.examples else ""
    return ". ".join(filter(None, (", ".join(filter(None, (data.name, size))), data.credit)))


def _lengths(steps: list[int]) -> str:
    if len(steps) > MOST_LENGTHS:
        return f"{steps[0]:,} to {steps[-1]:,}"
    return " or ".join(f"{n:,}" for n in steps)

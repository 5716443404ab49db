"""One section of the report: what the launcher gives, and what the page says about it."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from research.config import PATHS, RECORDED, RunConfig
from research.report import health
from research.report.grouping import arms, failures, text
from research.report.overview import caution, overview
from research.report.results import Results
from research.report.study import Study
from research.store.runs import DataFacts, Runs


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
    config: str | None = None  # The value of --config; None if no command made these runs.
    compare: bool = False  # Whether the generic comparison follows the study's own figures.


@dataclass
class Chapter:
    """A section once it is analysed, as the page reads it."""

    section: Section  # What the launcher gave.
    results: list[Results]  # One for each value of a swept field, and then the comparison.
    findings_file: str = ""  # The CSV of its runs' findings.

    @cached_property
    def arms(self) -> dict[str, Runs]:
        """The runs of each arm, by the label that it has everywhere."""
        return arms(self.section.runs)

    @cached_property
    def study(self) -> Study:
        """The section's own study, or one that only has a title and a question."""
        question = "How do the arms differ?" if len(self.arms) > 1 else "How did training go?"
        return self.section.study or Study(self.section.name, question)

    @cached_property
    def answers(self) -> list[tuple[str, str]]:
        """The answer for each value of a swept field. Runs with no claims are summed up."""
        found = [(part.variant, part.answer) for part in self.results if part.answer]
        return found or [("", overview(self.section.runs, self.arms))]

    @property
    def trust(self) -> str:
        """How far the answers can be trusted."""
        if self.verdicts:
            return self.study.trust.get(self.section.scale, "")
        return caution(self.arms)

    @property
    def verdicts(self) -> Counter[str]:
        """How many claims have each verdict."""
        return Counter(judged.evidence.verdict for part in self.results for judged in part.claims)

    @property
    def command(self) -> str:
        """The shell command that makes these runs and this report again, if there is one."""
        if not self.section.config:
            return ""
        words = [f"--config={self.section.config}", f"--scale={self.section.scale}"]
        words += [word for flag in self.section.overrides for word in flag.split(" ", 1)]
        return shlex.join(["python", "launch.py", *words])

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
        steps = sorted({run.config.train.steps for run in runs})
        by_seeds = Counter(map(health.seeds, self.arms.values()))
        facts = {
            "Scale": [] if self._is_recorded else [self.section.scale],
            "Model": [run.config.model.name for run in runs],
            "Data": [_data(run.data) for run in runs],
            "Runs": [", ".join(f"{n:,} {what}" for what, n in counts.items() if n) or "none"],
            "Seeds": [f"{which} in {n} arm{'s' * (n > 1)}" for which, n in by_seeds.items()],
            "Steps": [" to ".join(f"{n:,}" for n in dict.fromkeys(steps[:1] + steps[-1:]))],
            "Overrides": [] if self.command else self.section.overrides,
            "Commit": [_commit(launch) for run in runs for launch in run.provenance],
        }
        stated = {name: [*filter(None, dict.fromkeys(lines))] for name, lines in facts.items()}
        return {name: lines for name, lines in stated.items() if lines}

    @property
    def settings(self) -> dict[str, list[str]]:
        """The values that each config field takes. Of a recorded loop, only the stated ones."""
        firsts, unstated = [arm[0].config for arm in self.arms.values()], RunConfig()
        values = {path: [config.get(path) for config in firsts] for path in PATHS if path != "seed"}
        if self._is_recorded:
            values = {
                path: [x for x in found if x not in (None, unstated.get(path))]
                for path, found in values.items()
            }
        return {path: [*dict.fromkeys(map(text, found))] for path, found in values.items() if found}

    @property
    def _is_recorded(self) -> bool:
        return all(run.config.model.name == RECORDED for run in self.section.runs)


def _data(data: DataFacts) -> str:
    size = f"{data.examples:,} training examples" if data.examples else ""
    return ". ".join(filter(None, (", ".join(filter(None, (data.name, size))), data.credit)))


def _commit(launch: dict[str, Any]) -> str:
    commit, dirty, _ = (launch.get("commit") or "").partition("-dirty")
    version = f"dynamics-lab {launch['versions']['dynamics-lab']}"
    if not commit:
        return f"none, since {version} was not run from a git checkout"
    return f"{commit} of {version}{', with edits that were not committed' if dirty else ''}"

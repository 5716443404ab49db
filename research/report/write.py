"""From the studies of a launch to report.html, claims.json, figures/ and tensorboard/."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from research.report.comparison import comparison
from research.report.events import write_events
from research.report.evidence import inconclusive
from research.report.files import EVENTS, Files
from research.report.grouping import arms, describe, failures, split
from research.report.results import Analyst, Results, finished_only
from research.report.study import Study
from research.store.runs import Runs


@dataclass(frozen=True)
class Section:
    name: str
    study: Study | None  # None gets the generic comparison.
    runs: Runs
    scale: str
    overrides: list[str]  # The user's flags, as text.
    swept: list[str]  # The full paths that the user swept.
    missing: int = 0  # Runs of the launch that were never started, or are damaged.


@dataclass(frozen=True)
class Report:
    path: Path
    claims: list[dict[str, Any]]  # As in claims.json.
    errors: list[str]  # One line for each figure, table or claim whose code raised.


class Chapter(NamedTuple):
    section: Section
    results: list[Results]

    @property
    def title(self) -> str:
        return self.section.study.title if self.section.study else self.section.name

    @property
    def question(self) -> str:
        return self.results[0].study.question if self.results else "No runs are stored."

    @property
    def verdicts(self) -> Counter[str]:
        return Counter(j.evidence.verdict for part in self.results for j in part.claims)

    @property
    def facts(self) -> dict[str, list[str]]:
        """What the results stand on."""
        runs = self.section.runs
        data = {(run.data.name, run.data.examples, run.data.credit): None for run in runs}
        counts = {
            "in all": len(runs),
            "did not converge": failures(runs),
            "unfinished": sum(run.status == "unfinished" for run in runs),
            "more missing": self.section.missing,
        }
        steps = sorted({run.config.train.steps for run in runs})
        return {
            "Scale": [self.section.scale],
            "Data": [f"{name}, {n:,} training examples. {credit}" for name, n, credit in data],
            "Runs": [", ".join(f"{n:,} {what}" for what, n in counts.items() if n) or "none"],
            "Steps": [" or ".join(f"{n:,}" for n in steps)],
            "Overrides": self.section.overrides or ["none"],
        }


def write_report(workdir: Path, sections: Sequence[Section]) -> Report:
    analyst = Analyst(Files(workdir))
    chapters = [Chapter(section, _analyse(section, analyst)) for section in sections]
    for section in sections:
        for label, (run, *_) in arms(section.runs).items():
            folder = analyst.files.stem(EVENTS, section.name, label)
            analyst.attempt(folder, partial(write_events, analyst.files, folder, run))
    analyst.files.remove_stale()

    claims = [record for chapter in chapters for record in _records(chapter)]
    text = json.dumps(claims, indent=2, ensure_ascii=False, allow_nan=False)
    _replace(workdir / "claims.json", text + "\n")
    _replace(workdir / "report.html", _page().render(chapters=chapters, errors=analyst.errors))
    return Report(workdir / "report.html", claims, analyst.errors)


def withdraw_report(workdir: Path) -> None:
    """Removes the verdicts of an earlier launch, which would pass for those of the next."""
    for name in ("report.html", "claims.json"):
        (workdir / name).unlink(missing_ok=True)


def _analyse(section: Section, analyst: Analyst) -> list[Results]:
    results = []
    if study := section.study:
        apart = [path for path in section.swept if path not in ("seed", *study.axes)]
        for values, runs in split(finished_only(section.runs), apart):
            results.append(analyst.analyse(study, runs, section.name, describe(values)))
        if section.missing:  # A verdict on what is left would pass for one on all the seeds.
            reason = (
                f"{section.missing} runs are not started, or damaged. Launch again to train them."
            )
            for judged in (judged for part in results for judged in part.claims):
                judged.evidence = inconclusive(reason)
    if section.runs and (section.swept or not study):
        generic = analyst.attempt(section.name, partial(comparison, section.runs))
        if isinstance(generic, Study):
            results.append(analyst.analyse(generic, section.runs, section.name))
    return results


def _records(chapter: Chapter) -> list[dict[str, Any]]:
    records = []
    for part in chapter.results:
        drawn = {j.id: f"{s.stem}.pdf" for s in part.exhibits if not s.absent for j in s.claims}
        records += [
            {
                "id": judged.id,
                "statement": judged.claim.statement,
                "verdict": judged.evidence.verdict,
                "evidence": list(judged.evidence.details),
                "threshold": judged.claim.threshold,
                "seeds": judged.evidence.seeds,
                "source": judged.claim.source,
                "figure": drawn.get(judged.id),
                "study": chapter.section.name,
                "variant": part.variant or None,
                "scale": chapter.section.scale,
                "overrides": chapter.section.overrides,
            }
            for judged in part.claims
        ]
    return records


def _page() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.jinja")


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8", errors="replace")
    draft.replace(path)

"""From the studies of a launch to report.html, claims.json, figures/ and tensorboard/."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from research.report.chapter import Chapter, Section
from research.report.comparison import comparison
from research.report.events import write_events
from research.report.evidence import inconclusive
from research.report.files import EVENTS, FIGURES, Files, write_csv
from research.report.grouping import arms, describe, split
from research.report.health import findings_table, kinds, raised
from research.report.results import Analyst, Results, finished_only
from research.report.study import Study


@dataclass(frozen=True)
class Report:
    """What `write_report` made."""

    path: Path  # The page.
    claims: list[dict[str, Any]]  # As in claims.json.
    errors: list[str]  # One line for each figure, table or claim whose code raised.


def write_report(workdir: Path, sections: Sequence[Section]) -> Report:
    """Analyses each section's runs, and writes the page and the files beside it."""
    analyst = Analyst(Files(workdir))
    chapters = [_chapter(section, analyst) for section in sections]
    analyst.files.remove_stale()

    claims = [record for chapter in chapters for record in _records(chapter)]
    text = json.dumps(claims, indent=2, ensure_ascii=False, allow_nan=False)
    _replace(workdir / "claims.json", text + "\n")
    template = Path(__file__).with_name("page.html.jinja").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined)
    _replace(
        workdir / "report.html", page.render(chapters=chapters, errors=analyst.errors, kinds=kinds)
    )
    return Report(workdir / "report.html", claims, analyst.errors)


def _chapter(section: Section, analyst: Analyst) -> Chapter:
    files, every = analyst.files, arms(section.runs)
    results = _analyse(section, analyst)
    for label, (run, *_) in every.items():
        folder = files.stem(EVENTS, section.name, label)
        analyst.attempt(folder, partial(write_events, files, folder, run))
    findings_file = ""
    if diagnosed := [(label, run) for label, arm in every.items() for run in arm if run.findings]:
        findings_file = f"{files.stem(FIGURES, section.name, 'findings')}.csv"
        write_csv(files.path(findings_file), findings_table(diagnosed))
    return Chapter(section, results, raised(every), diagnosed, findings_file)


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
        drawn = {s.exhibit.name: f"{s.stem}.pdf" for s in part.exhibits if s.png}
        records += [
            {
                "id": judged.id,
                "statement": judged.claim.statement,
                "verdict": judged.evidence.verdict,
                "evidence": list(judged.evidence.details),
                "threshold": judged.claim.threshold,
                "seeds": judged.evidence.seeds,
                "source": judged.claim.source,
                "figure": drawn.get(judged.claim.figure or ""),
                "study": chapter.section.name,
                "variant": part.variant or None,
                "scale": chapter.section.scale,
                "overrides": chapter.section.overrides,
            }
            for judged in part.claims
        ]
    return records


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8", errors="replace")
    draft.replace(path)

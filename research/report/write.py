"""From the studies of a launch to report.html, claims.json, figures/ and tensorboard/."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from research.report import health, prose
from research.report.chapter import Chapter, Section
from research.report.comparison import comparison
from research.report.events import write_events
from research.report.evidence import Check, inconclusive
from research.report.files import FIGURES, Files
from research.report.grouping import describe, split
from research.report.panel import panel_data, scripts
from research.report.results import Analyst, Results, finished_only
from research.report.strips import strip
from research.report.study import Study
from research.report.tables import write_csv
from research.store.tracking import EVENTS, Board


@dataclass(frozen=True)
class Report:
    """What `write_report` made."""

    path: Path  # The page.
    claims: list[dict[str, Any]]  # As in claims.json.
    errors: list[str]  # One line for each figure, table or claim whose code raised.
    chapters: list[Chapter]  # What the page says about each section.


def write_report(workdir: Path, sections: Sequence[Section]) -> Report:
    """Analyses each section's runs, and writes the page and the files beside it."""
    analyst = Analyst(Files(workdir))
    chapters = [_chapter(section, analyst) for section in sections]
    claims = [record for chapter in chapters for record in _records(chapter)]
    text = json.dumps(claims, indent=2, ensure_ascii=False, allow_nan=False)
    page = _page(chapters, analyst)
    _replace(workdir / "claims.json", text + "\n")
    _replace(workdir / "report.html", page)
    analyst.files.remove_stale()
    return Report(workdir / "report.html", claims, analyst.errors, chapters)


def _chapter(section: Section, analyst: Analyst) -> Chapter:
    files, chapter = analyst.files, Chapter(section, _analyse(section, analyst))
    for label, (run, *_) in chapter.arms.items():
        board = Board(section.name, label, run.member)
        analyst.attempt(f"{EVENTS}/{label}", partial(write_events, files.workdir, board, run))
    if len(findings := health.findings_table(chapter.arms)):
        chapter.findings_file = f"{files.stem(FIGURES, section.name, 'findings')}.csv"
        write_csv(files.path(chapter.findings_file), findings)
    return chapter


def _analyse(section: Section, analyst: Analyst) -> list[Results]:
    results, where = [], (section.name, section.scale)
    if study := section.study:
        apart = [path for path in section.swept if path not in ("seed", *study.axes)]
        for values, runs in split(finished_only(section.runs), apart):
            results.append(analyst.analyse(study, runs, *where, describe(values)))
        if section.missing:  # A verdict on what is left would pass for one on all the seeds.
            reason = (
                f"{section.missing} runs are not started, or damaged. Launch again to train them."
            )
            for judged in (judged for part in results for judged in part.claims):
                judged.evidence = inconclusive(reason)
    if section.runs and (section.compare or section.swept or not study):
        generic = analyst.attempt(section.name, partial(comparison, section.runs))
        if isinstance(generic, Study):
            results.append(analyst.analyse(generic, section.runs, *where))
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
                "checks": [_check_record(check) for check in judged.evidence.checks],
                "reason": judged.evidence.reason or None,
                "seeds_needed": judged.evidence.seeds_needed,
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


def _check_record(check: Check) -> dict[str, Any]:
    def stored(x: float) -> float | str:
        return float(x) if math.isfinite(x) else str(float(x))  # JSON has no such numbers.

    return {
        "name": check.name,
        "verdict": check.verdict,
        "wanted": check.wanted,
        "estimate": stored(check.estimate),
        "interval": check.interval and [*map(stored, check.interval)],
        "values": [*map(stored, check.values)],
    }


def _page(chapters: list[Chapter], analyst: Analyst) -> str:
    gathered = (
        analyst.attempt(f"{c.section.name}/panel", partial(panel_data, c.study.title, c.arms))
        for c in chapters
    )
    panel = [data for data in gathered if isinstance(data, dict) and data["series"]]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    helpers = health.cases, health.raised, health.seeds, prose.cite, prose.define, strip
    environment.globals |= {helper.__name__: helper for helper in helpers} | {"infinity": math.inf}
    return environment.get_template("page.html.jinja").render(
        chapters=chapters, errors=analyst.errors, panel=panel, scripts=scripts() if panel else {}
    )


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8", errors="replace")
    draft.replace(path)

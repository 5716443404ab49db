"""Stored runs to figures, verdicts and one HTML page. Analysis files import their kit from here."""

# ruff: noqa: F401, since every name that is imported here is public.

from research.report.chapter import Section
from research.report.evidence import (
    Estimate,
    Evidence,
    above,
    all_of,
    any_of,
    at_least,
    at_most,
    below,
    between,
    exactly,
    fact,
    inconclusive,
    per_seed,
    quantile_interval,
)
from research.report.grouping import NOT_CONVERGED, arms, with_outcome
from research.report.parts import (
    band,
    bands,
    bundle,
    envelope,
    guide,
    heat_map,
    line,
    over_layers,
    ridge,
)
from research.report.points import record
from research.report.study import Fair, Headline, Study
from research.report.style import (
    colours,
    legend,
    log_scale,
    note,
    page,
    panels,
    paper_style,
    shades,
)
from research.report.tables import Cell, plus_minus, spread, summary_table
from research.report.write import Report, write_report
from research.store.runs import CHANCE_MARGIN, Run, Runs, one_arm

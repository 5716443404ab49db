"""Do the tour's verdicts replicate? Trains its runs with five disjoint sets of seeds.

python -m benchmarks.replication [--workdir=DIR] [--sets=N] [--analyze_only]

The first set is the tour's own. The same command goes on after a stop. The exit status is 1 unless
no claim holds in one set and fails in another, at least half of the claims are decided in every
set, and each verdict that is the opposite of a larger scale's in the docs has a note that says why.
"""

import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
from absl import app, flags, logging

import research
from research.launching.studies import StudyFile, open_studies

WORKDIR = flags.DEFINE_string("workdir", "runs/replication", "Where the runs are stored.")
SETS = flags.DEFINE_integer("sets", 5, "How many sets of seeds there are.", 1, 10)
ANALYZE_ONLY = flags.DEFINE_bool("analyze_only", False, "Judge the stored runs, and train none.")
# Set k adds k times this to every seed. The quick protocols were chosen on seeds from 1,000 up.
STRIDE = 100
DOCS = Path(__file__).parent.parent / "docs" / "studies.md"


def documented(page: str) -> dict[tuple[str, str], str]:
    """The verdict in each row of the docs' tables, by the study's name and the claim's words."""
    sections = re.split(r"--config=(\w+)", page)[1:]
    row = re.compile(r"^\| (.+?) \| \**(holds|fails|inconclusive)\** \|", re.MULTILINE)
    return {
        (name, statement): verdict
        for name, text in zip(sections[::2], sections[1::2], strict=True)
        for statement, verdict in row.findall(text)
    }


def is_split(verdicts: Sequence[str]) -> bool:
    """Whether a claim both holds and fails."""
    return {"holds", "fails"} <= set(verdicts)


def faults(found: Mapping[str, Sequence[str]], larger: Mapping[str, str]) -> list[str]:
    """What is wrong with each claim's verdicts, given those of a larger scale that have no note."""
    wrong = [f"{id} holds in one set and fails in another." for id in found if is_split(found[id])]
    wrong += [
        f"{id} is the opposite of the docs, and has no note."
        for id in found
        if id in larger and not is_split(found[id]) and is_split([*found[id], larger[id]])
    ]
    if 2 * sum("inconclusive" not in verdicts for verdicts in found.values()) < len(found):
        wrong.append("Fewer than half of the claims are decided in every set.")
    return wrong


def runs_of(study: StudyFile, number: int) -> research.Runs:
    """The study's quick runs with one set of seeds. Those that are not stored yet are trained."""
    workdir = Path(WORKDIR.value, f"set_{number}", study.name)
    if ANALYZE_ONLY.value:
        return research.load(workdir, latest=True)
    configs = [run.set(seed=run.seed + STRIDE * number) for run in study.runs("quick")]
    began = time.process_time()
    runs = research.run_sweep(configs, workdir)
    print(f"{workdir}: {len(runs)} runs, {time.process_time() - began:.0f} CPU-seconds", flush=True)
    return runs


def main(argv: Sequence[str]) -> int:
    """Prints each claim's verdict in each set, and returns the exit status."""
    logging.set_verbosity(logging.WARNING)
    jax.config.update("jax_compilation_cache_dir", os.fspath(Path(WORKDIR.value, "programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    in_docs = documented(DOCS.read_text(encoding="utf-8"))
    found: dict[str, list[str]] = {}
    larger = {}
    for study in open_studies("tour"):
        sets = [runs_of(study, number) for number in range(SETS.value)]
        for claim in study.analysis().claims:
            id, evidence = f"{study.name}/{claim.id}", [claim.evidence(r, "quick") for r in sets]
            if any(evidence):
                found[id] = [each.verdict if each else "inconclusive" for each in evidence]
            if not claim.note:
                larger[id] = in_docs.get((study.name, claim.statement.rstrip(".")), "")
    for id, verdicts in found.items():
        print(f"{id:<52}{''.join(f'{verdict:<14}' for verdict in verdicts).rstrip()}")
    decided = sum("inconclusive" not in verdicts for verdicts in found.values())
    wrong = faults(found, larger)
    print(f"{decided} of {len(found)} claims are decided in every set.", *wrong, sep="\n")
    return int(bool(wrong))


if __name__ == "__main__":
    app.run(main)

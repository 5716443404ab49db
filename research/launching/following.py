"""Tells each job's tracker the name of its arm, and where its records go while it trains."""

from collections.abc import Sequence
from typing import Any

from research.launching.studies import StudyFile
from research.report import Runs, arms
from research.store.tracking import Board
from research.training.plan import PlannedRun
from research.training.sweep import Job


def follow(
    jobs: Sequence[Job], study: StudyFile, runs: Sequence[PlannedRun], places: Sequence[Any]
) -> None:
    """`places` has the folder and member of each run. TensorBoard gets each arm's first seed."""
    trackers = {job.path.name: job.tracker for job in jobs}
    place_of = dict(zip(map(id, runs), places, strict=True))
    # Arms are told apart by their configs, which planned runs have too.
    for label, arm in arms(Runs(runs)).items():  # type: ignore[arg-type]
        for position, run in enumerate(arm):
            folder, member = place_of[id(run)]
            if tracker := trackers.get(folder):
                tracker.label = f"{study.name}: {label}"
                tracker.on_record = getattr(study.module, "on_record", None)
                if position == 0:
                    tracker.board = Board(study.name, label, member)

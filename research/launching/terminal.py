"""Progress and tables: live on a terminal, and plain lines anywhere else."""

import datetime
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from research.errors import explain

if TYPE_CHECKING:
    from research.training.sweep import Job, Sweep

LINE_SECONDS = 30  # The time between two lines of progress in a log file.


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table in plain ASCII, with no spaces at the ends of its lines."""
    table = Table(title=title, title_justify="left", box=box.ASCII2, show_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    # Users' text is never markup, and a log file has no edge to wrap at.
    width = None if sys.stdout.isatty() else 500
    out = Console(markup=False, highlight=False, emoji=False, width=width)
    with out.capture() as captured:
        out.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), end="\n\n")


def print_error(place: object, error: Exception | str) -> str:
    """Prints an error to standard error, and returns what it printed."""
    message = f"Error in {place}: {error if isinstance(error, str) else explain(error)}"
    print(message, file=sys.stderr)
    return message


def train_with_progress(sweep: "Sweep") -> None:
    """Trains a sweep, and shows how far it is, with the loss of each arm that is training."""
    finished: set[Job] = set()
    began, ended = time.monotonic(), threading.Event()
    first_steps = {job: job.step for job in sweep.jobs}
    total = sum(job.work(job.step) for job in sweep.jobs) or 1

    def status() -> str:
        reached = ((job, None if job in finished else job.step) for job in sweep.jobs)
        share = sum(job.work(first_steps[job], step) for job, step in reached) / total
        runs = [sum(len(job.configs) for job in jobs) for jobs in (list(finished), sweep.jobs)]
        text = f"{share:4.0%}  {runs[0]} of {runs[1]} runs"
        if share > 0.005:
            left = round((time.monotonic() - began) * (1 - share) / share)
            text += f", about {datetime.timedelta(seconds=left)} left"
        return "\n".join([text, *filter(None, map(_loss_line, sweep.jobs))])

    def show() -> None:
        while not ended.wait(LINE_SECONDS):
            print(status(), flush=True)

    if not sys.stdout.isatty():
        threading.Thread(target=show).start()
    try:
        with Live(
            get_renderable=lambda: Text(status()), transient=True
        ):  # It draws only on a terminal.
            sweep.train(finished.add)
    finally:
        ended.set()


def _loss_line(job: "Job") -> str:
    if (loss := job.tracker.loss) is None:
        return ""
    first, count = job.configs[0], len(job.configs)
    seeds = f"seed {first.seed}" if count == 1 else f"median of {count} seeds"
    progress = f"step {job.step:,} of {first.train.steps:,}"
    return f"      {job.tracker.label}, {seeds}: loss {loss:.4g}, {progress}"

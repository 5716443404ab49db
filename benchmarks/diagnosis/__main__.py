"""Scores and times diagnose: python -m benchmarks.diagnosis [--notrain] [PART ...]

The parts are development, set_aside and speed.
"""

import functools
from collections.abc import Callable, Sequence

from absl import app, flags, logging

from benchmarks.diagnosis import development, set_aside
from benchmarks.diagnosis.case import LEARNED, Case
from benchmarks.diagnosis.speed import show_speeds
from research.diagnosis.diagnose import diagnose
from research.errors import InputError, lookup

TRAIN = flags.DEFINE_bool("train", True, "Also train each model, to check its label.")


def score(cases: Sequence[Case]) -> None:
    right, learned = {}, {}
    for case in cases:
        model, batch = case.model(), case.batch(case.rows()[0])
        findings = diagnose(model, case.loss, batch, optimizer=case.make_optimizer()).findings
        kinds = [found.kind for found in findings]
        right[case.name] = case.fault in kinds if case.fault else not kinds
        line = f"{'ok' if right[case.name] else 'WRONG':<6}{case.name:<36}{case.fault or '-':<20}"
        if TRAIN.value:
            accuracy = case.accuracy_after_training(model)
            learned[case.name] = accuracy >= LEARNED
            line += f"{accuracy:>4.0%}  "
        print(line + ", ".join(f"{found.kind} in {found.layer}" for found in findings), flush=True)
    for title, faulty in (("Faults named", True), ("Healthy with no finding", False)):
        names = [case.name for case in cases if bool(case.fault) == faulty]
        trained = f"; {sum(map(learned.__getitem__, names))} of them learn" if learned else ""
        print(f"{title}: {sum(right[name] for name in names)} of {len(names)}{trained}")


PARTS: dict[str, Callable[[], None]] = {
    "development": functools.partial(score, development.CASES),
    "set_aside": functools.partial(score, set_aside.CASES),
    "speed": show_speeds,
}


def main(argv: Sequence[str]) -> None:
    logging.set_verbosity(logging.ERROR)
    try:
        parts = {name: lookup("part", name, PARTS) for name in argv[1:] or PARTS}
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None
    for name, part in parts.items():
        print(f"\n{name}")
        part()


if __name__ == "__main__":
    app.run(main)

"""The processes of one launch. They share the work directory, and each trains its own runs."""

import contextlib
import itertools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax

from research.errors import InputError, explain
from research.store.checkpoint import wait_for_all_hosts

T = TypeVar("T")
HEARTBEAT_SECONDS = 30  # After this much silence a process counts as dead, and JAX ends the others.


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Starts `jax.distributed`. What is not given is detected, as under Slurm or on a TPU pod."""
    given = [value is not None for value in (coordinator, count, index)]
    host, _, port = (coordinator or "host:0").rpartition(":")
    if not host or not port.isdigit():
        raise InputError(f"--coordinator must be HOST:PORT, but is {coordinator!r}.")
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.config.update("jax_cpu_collectives_implementation", None)  # No array crosses hosts.
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate" if all(given) else None,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            # JAX would listen on every interface, even for a cluster on one machine.
            coordinator_bind_address=coordinator if host in ("localhost", "127.0.0.1") else None,
        )
    except ValueError as error:
        raise InputError(
            f"--distributed cannot start: {error} Outside Slurm, Open MPI or a TPU pod, give "
            "--coordinator=HOST:PORT, --process_count=N and --process_index=I, from 0 to N - 1."
        ) from None


class Hosts:
    """Without `join`, there is one process, and it waits for nobody."""

    def __init__(self, workdir: Path) -> None:
        joined = jax.distributed.is_initialized()
        self.index: int = jax.process_index() if joined else 0
        self.count: int = jax.process_count() if joined else 1
        self.leads = self.index == 0
        self._board = workdir / ".hosts"
        self._meetings = itertools.count()

    def share(self, work: Sequence[T], cost: Callable[[T], float] = lambda _: 1) -> list[T]:
        """This process's part, in order. The pieces are dealt out from the largest down."""
        by_size = sorted(range(len(work)), key=lambda i: -cost(work[i]))
        return [work[i] for i in sorted(by_size[self.index :: self.count])]

    @contextlib.contextmanager
    def together(self) -> Iterator[list[Any]]:
        """All processes leave the block together, and if one raises, all do.

        It gives a list to add notes to, which afterwards holds those of every process.
        """
        notes: list[Any] = []
        try:
            yield notes
        except BaseException as error:
            with contextlib.suppress(InputError):
                self._exchange({"failure": explain(error)})
            raise
        reports = self._exchange({"notes": notes})
        for index, report in enumerate(reports):
            if "failure" in report:
                raise InputError(f"Process {index} failed: {report['failure']}")
        notes[:] = [note for report in reports for note in report["notes"]]

    @contextlib.contextmanager
    def stopping_as_one(self, stopping: threading.Event) -> Iterator[None]:
        """Within the block, setting the event in one process sets it in all."""
        sign, ended = self._board / "stop", threading.Event()

        def watch() -> None:
            while self.count > 1 and not ended.wait(0.5):
                if stopping.is_set():
                    sign.touch()
                elif sign.exists():
                    stopping.set()

        with self.together():
            sign.unlink(missing_ok=True)
        with ThreadPoolExecutor(1) as watcher:
            watcher.submit(watch)
            try:
                yield
            finally:
                ended.set()
        with self.together() as stopped:  # One may have stopped just as the others ended.
            stopped.append(stopping.is_set())
        if any(stopped):
            stopping.set()

    def _exchange(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        """Through files, which also shows that the work directory really is shared."""
        if self.count == 1:
            return [report]
        meeting = next(self._meetings)
        paths = [self._board / f"{meeting}-{index}.json" for index in range(self.count)]
        with contextlib.suppress(OSError):  # The others must not be left waiting.
            self._board.mkdir(parents=True, exist_ok=True)
            paths[self.index].write_text(json.dumps(report))
        wait_for_all_hosts(f"written {meeting}")
        try:
            return [json.loads(path.read_text()) for path in paths]
        except (OSError, ValueError):
            raise InputError(
                f"The processes cannot all write to and read from {self._board.parent}. "
                "Give them one --workdir, on a shared file system that has room."
            ) from None
        finally:
            wait_for_all_hosts(f"read {meeting}")
            with contextlib.suppress(OSError):
                paths[self.index].unlink()

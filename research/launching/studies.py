"""Finds a study's files, and applies the user's overrides to its runs."""

import contextlib
import dataclasses
import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from research.config import RunConfig, Scale, check_run_count, full_path
from research.errors import InputError, blamed_on, unknown
from research.values import literal

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds both folders inside the package; a checkout has them beside it.
_HOME = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent


def built_in() -> dict[str, Path]:
    """The config files that come with the package, by name."""
    return {path.stem: path for path in sorted((_HOME / "configs").glob("*.py"))}


def find(config: str) -> Path:
    """The file at a path, or of the study of that name in ./configs, or else built in."""
    if config.endswith(".py"):
        path = Path(config).expanduser()
        if not path.is_file():
            raise InputError(f"There is no file {path}. Check the path given to --config.")
        return path.resolve()
    known = built_in() | {path.stem: path.resolve() for path in Path("configs").glob("*.py")}
    if config not in known:
        if Path(f"{config}.py").is_file():
            raise InputError(
                f"There is no study {config!r}. For the file, write --config={config}.py."
            )
        raise unknown("config", config, known)
    return known[config]


@dataclasses.dataclass(frozen=True)
class StudyFile:
    """A config file, once it has been run as a module."""

    path: Path
    module: ModuleType

    @property
    def name(self) -> str:
        """The name of the file, and so of the study."""
        return self.path.stem

    @property
    def reference(self) -> str:
        """What to give `open_studies` later: a built-in study's name outlives its install path."""
        return self.name if self.path.parent == _HOME / "configs" else str(self.path)

    def runs(self, scale: Scale) -> list[RunConfig]:
        """The configs that the file lists for a scale."""
        runs = getattr(self.module, "runs", None)
        with blamed_on(self.path.name):
            configs = list(runs(scale)) if callable(runs) else []
        if not configs or not all(isinstance(config, RunConfig) for config in configs):
            raise InputError(
                f"{self.path} must define runs(scale), which returns a list of research.RunConfig."
            )
        check_run_count(len(configs))
        return configs

    def afterwards(self, run: RunConfig) -> Sequence[str]:
        """The probes to take of a run once it is stored."""
        return self.module.afterwards(run) if hasattr(self.module, "afterwards") else ()

    def analysis(self) -> Any:
        """The file's own `study`, or that of its namesake in ../analysis, or None."""
        namesake = self.path.parent.parent / "analysis" / self.path.name
        if hasattr(self.module, "study") or not namesake.is_file():
            return getattr(self.module, "study", None)
        return getattr(run_file(namesake), "study", None)


def open_studies(config: str) -> list[StudyFile]:
    """The study that `config` names or, if its file lists `STUDIES`, each of those."""
    path = find(config)
    if path.parent != _HOME / "configs":
        # As for a script, it may import its neighbours; and those of its `configs` folder.
        folders = path.parents[: 2 if path.parent.name == "configs" else 1]
        sys.path[:] = dict.fromkeys([*map(str, folders), *sys.path])
    study = StudyFile(path, run_file(path))
    names = getattr(study.module, "STUDIES", None)
    return [study] if names is None else [s for name in names for s in open_studies(name)]


@contextlib.contextmanager
def import_path_restored() -> Iterator[None]:
    """Takes the studies' folders off `sys.path` at the end of a launch.

    They must stay until then, since a model may import a neighbour only when it is built.
    """
    before = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = before


def run_file(path: Path) -> ModuleType:
    """Runs a config or an analysis file as a module."""
    module = ModuleType(f"_{path.parent.name}_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # From the source, since cached bytecode misses an edit of equal length in the same second.
    with blamed_on(path.name):
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


@dataclasses.dataclass(frozen=True)
class Overrides:
    """The values of `--set` and `--sweep`, by full path and still as text, and of `--seeds`."""

    fixed: dict[str, str]
    swept: dict[str, list[str]]
    seeds: int | None = None  # Every arm gets seeds 0 to this number less one.

    @classmethod
    def parse(
        cls, sets: Sequence[str], sweeps: Sequence[str], seeds: int | None = None
    ) -> "Overrides":
        """Reads the values of the three flags."""
        fixed = dict(_assignment("--set", text) for text in sets)
        swept: dict[str, list[str]] = {}
        for path, values in (_assignment("--sweep", text) for text in sweeps):
            if path in fixed or path in swept:
                raise InputError(f"{path} is given twice. Put all its values in one --sweep.")
            is_quoted = re.fullmatch(r"'[^']*'|\"[^\"]*\"", values)  # As a whole, as on Windows.
            swept[path] = _split(path, values[1:-1] if is_quoted else values)
        if seeds and "seed" in fixed | swept:
            raise InputError("--seeds already sets every run's seed. Drop --set or --sweep seed.")
        return cls(fixed, swept, seeds)

    @property
    def of_optimizer(self) -> list[str]:
        """The optimizer's fields that are set, most of which only some optimizers read."""
        return [path for path in self.fixed if path.startswith("optimizer.")]

    def describe(self) -> list[str]:
        """The flags, as they would be typed."""
        sweeps = [f"--sweep {path}={','.join(values)}" for path, values in self.swept.items()]
        sets = [f"--set {path}={value}" for path, value in self.fixed.items()]
        return sets + sweeps + ([f"--seeds={self.seeds}"] if self.seeds else [])

    def apply(self, configs: Sequence[RunConfig]) -> list[RunConfig]:
        """Runs that an override makes equal merge, so a sweep replaces the study's own axis."""
        if self.seeds:
            arms = _distinct(config.set(seed=0) for config in configs)
            check_run_count(len(arms) * self.seeds)
            configs = [arm.set(seed=seed) for seed in range(self.seeds) for arm in arms]
        if not self.fixed and not self.swept:
            return _distinct(configs)
        first = {path: values[0] for path, values in self.swept.items()}
        bases = _merged(config.set(_typed(self.fixed | first)) for config in configs)
        check_run_count(len(bases) * math.prod(map(len, self.swept.values())))
        points = itertools.product(*self.swept.values())
        grid = [_typed(dict(zip(self.swept, point, strict=True))) for point in points]
        return _distinct(base.set(point) for base in bases for point in grid)


def _merged(configs: Iterable[RunConfig]) -> list[RunConfig]:
    """Runs that differ only in their probes train alike, so one run takes the probes of all."""
    merged: dict[str, RunConfig] = {}
    for config in configs:
        key = repr(config.set(probes={}))
        merged[key] = config.set(probes={**config.probes, **merged.get(key, config).probes})
    return list(merged.values())


def _distinct(configs: Iterable[RunConfig]) -> list[RunConfig]:
    return list({repr(config): config for config in configs}.values())


def _assignment(flag: str, text: str) -> tuple[str, str]:
    path, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{flag} takes path=value, as in {flag} seed=1, but got {text!r}.")
    return full_path(path.strip()), value.strip()


def _typed(texts: dict[str, str]) -> dict[str, Any]:
    """A field turns text into its own type. An option has none, so there quotes mean text."""
    return {
        path: literal(text) if path.startswith("model.options.") and text else text.strip("'\"")
        for path, text in texts.items()
    }


def _split(path: str, text: str) -> list[str]:
    """At the commas that are outside brackets."""
    values, depth = [""], 0
    for character in text:
        depth += (character in "[({") - (character in "])}")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    values = [value.strip() for value in values if value.strip()]
    if not values:
        raise InputError(f"--sweep {path}= has no values. List them with commas: a,b,c.")
    if len(values) == 1 and text[0] + text[-1] in ("[]", "()", "{}"):
        with contextlib.suppress(InputError):
            is_list = not path.startswith("model.options.")
            if is_list and isinstance(RunConfig().set({path: text}).get(path), tuple | dict):
                return values
        return _split(path, text[1:-1])  # The brackets are around all the values.
    return values

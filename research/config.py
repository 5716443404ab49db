"""What defines a run: frozen dataclasses that check their own values."""

import dataclasses
import functools
import math
import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from research.errors import InputError, unknown
from research.values import Section, conform

Scale = Literal["quick", "small", "paper"]
RECORDED = "recorded"  # The model.name and data.name of a run from the user's own loop.
# The fields that may be set anew when a stored run is probed.
SURFACE_OPTIONS = ("probe_options.surface_points", "probe_options.surface_examples")
MAX_RUNS = 100_000
MAX_STEPS = 10**9  # Steps are counted in 32 bits.


@dataclass(frozen=True)
class DataConfig(Section):
    """The fields `data.*`."""

    section: ClassVar[str] = "data"

    name: str = "mnist_5k"  # A registered or tensorflow-datasets name, or an .npz file's path.
    # "unit" only maps bytes to [0, 1]; "standard" then standardizes each channel over the
    # training set, and "contrast" each example over its own values.
    scaling: Literal["unit", "standard", "contrast"] = "unit"
    augment: bool = False  # Random shifts by up to 4 pixels, and perhaps flips.
    flip: bool | None = None  # None mirrors only the named sets of photographs and clothes.
    # What your own arrays mean, where that is not evident.
    targets: Literal["auto", "classes", "numbers"] = "auto"
    inputs: Literal["auto", "images", "sequences"] = "auto"
    examples: int | None = None  # Train on the first so many only.

    def _check(self) -> None:
        self.require("examples", lambda n: n >= 1, "at least 1")


@dataclass(frozen=True)
class ModelConfig(Section):
    """The fields `model.*`."""

    section: ClassVar[str] = "model"

    name: str = ""  # Of a model of the user's own, which makes what it will of the other fields.
    options: Mapping[str, Any] = field(default_factory=dict)  # For that one.
    # "vgg11", "vgg13", "vgg16", "vgg19", or channels by stage: each stage ends in a pooling.
    conv: tuple[int | tuple[int, ...], ...] | str = ()
    global_pool: bool = False  # The last stage pools over the whole map.
    hidden: tuple[int, ...] = (200, 100)  # Dense layers between the convolutions and the output.
    width: float = 1.0  # Multiplies every number of channels and of hidden units.
    activation: str = "relu"
    conv_pieces: int = 2  # Of maxout.
    dense_pieces: int = 2
    norm: str = "none"
    bias: bool = True  # Of layers with no norm; a norm brings its own offset.
    init: str = "glorot"
    init_scale: float = 1.0  # Multiplies every initial kernel.
    layer_init: Mapping[str, str] = field(default_factory=dict)  # {"layer_3": "zeros"}
    dropout: float = 0.0  # After each pooling and each hidden dense layer.
    input_dropout: float = 0.0

    def _check(self) -> None:
        self.require("hidden", lambda units: all(n >= 1 for n in units), "positive widths")
        self.require("width", lambda x: x > 0, "positive")
        self.require("conv_pieces dense_pieces", lambda n: n >= 1, "at least 1")
        self.require("dropout input_dropout", lambda x: 0 <= x < 1, "at least 0 and below 1")


@dataclass(frozen=True)
class OptimizerConfig(Section):
    """The fields `optimizer.*`."""

    section: ClassVar[str] = "optimizer"

    name: str = "sgd"
    learning_rate: float = 0.1
    momentum: float = 0.9  # Of "momentum", and Adam's first moment.
    b2: float = 0.999  # The decay of Adam's second moment.
    eps: float = 1e-8  # Added to the root of that moment.
    schedule: str = "constant"
    drops: tuple[float, ...] = (0.5, 0.75)  # Shares of the run at which "step" divides by 10.
    warmup_steps: int = 0
    weight_decay: float = 0.0  # Of kernels only.
    clip_norm: float | None = None

    def _check(self) -> None:
        self.require("learning_rate weight_decay warmup_steps eps", lambda x: x >= 0, "0 or more")
        self.require("momentum b2", lambda x: 0 <= x < 1, "at least 0 and below 1")
        self.require("drops", lambda shares: all(0 < x < 1 for x in shares), "between 0 and 1")
        self.require("clip_norm", lambda x: x > 0, "positive")


@dataclass(frozen=True)
class TrainConfig(Section):
    """The fields `train.*`."""

    section: ClassVar[str] = "train"

    steps: int = 1000
    batch_size: int | None = 128  # None is the whole training set.
    loss: str = "cross_entropy"
    precision: Literal["float32", "tensorfloat32"] = "float32"  # Of matrix products.
    log_every: int = 1
    # For these three, None is about ten times in the run, and 0 is only at its start and end.
    eval_every: int | None = None
    weights_every: int | None = None
    checkpoint_every: int | None = None

    def _check(self) -> None:
        self.require("steps", lambda n: 1 <= n <= MAX_STEPS, f"from 1 to {MAX_STEPS:,}")
        self.require("batch_size log_every", lambda n: n >= 1, "at least 1")
        self.require("eval_every weights_every checkpoint_every", lambda n: n >= 0, "0 or more")

    def cadence(self, every: int | None) -> int:
        """The steps between two records, with None made about a tenth of the run."""
        return math.ceil(self.steps / 10) if every is None else every


@dataclass(frozen=True)
class ProbeOptions(Section):
    """The fields `probe_options.*`."""

    section: ClassVar[str] = "probe_options"

    step_sizes: tuple[float, ...] = (0.5, 1.0, 2.0, 4.0)  # In multiples of the step's own rate.
    surface_points: int = 25  # Along each side of the grid.
    surface_examples: int = 2048  # The first so many of the training set.

    def _check(self) -> None:
        self.require("step_sizes", lambda sizes: sizes and min(sizes) > 0, "positive numbers")
        self.require("surface_points", lambda n: 3 <= n <= 1001 and n % 2, "odd, from 3 to 1001")
        self.require("surface_examples", lambda n: n >= 1, "at least 1")


@dataclass(frozen=True)
class RunConfig(Section):
    """Everything that defines one run. docs/sweeps.md explains each field."""

    seed: int = 0
    tag: str = ""  # Which of a study's experiments this run belongs to.
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    probes: Mapping[str, int] = field(default_factory=dict)  # Steps between calls; 0 is off.
    probe_options: ProbeOptions = field(default_factory=ProbeOptions)

    def _check(self) -> None:
        self.require("seed", lambda n: 0 <= n < 2**32, "from 0 to 2^32 - 1")
        self.require("probes", lambda every: min(every.values(), default=0) >= 0, "0 or more")
        object.__setattr__(self, "probes", {name: n for name, n in self.probes.items() if n})
        if self.model.name != RECORDED:  # Of a user's own loop, most fields are unknown.
            for section in (self.data, self.model, self.optimizer, self.train, self.probe_options):
                section.require_known()

    @staticmethod
    def of_a_loop() -> "RunConfig":
        """The config of a recorded loop. Whatever the recorder cannot see is None."""
        seen = ("seed", "tag", "probe", "train.log_every", "model.options", "model.layer_init")
        unknown = dict.fromkeys(path for path in PATHS if not path.startswith(seen))
        names = {"model.name": RECORDED, "data.name": RECORDED}
        return RunConfig().set(names).set(unknown | names)

    def set(self, changes: Mapping[str, Any] | None = None, /, **short: Any) -> "RunConfig":
        """A copy with fields changed: `set({"model.norm": "batch"})`, or `set(norm="batch")`."""
        config = self
        for path, value in {**(changes or {}), **short}.items():
            config = _replace(config, full_path(path).split("."), value)
        return config

    def get(self, path: str) -> Any:
        """The value of a field, named in full or by its unique last part."""
        found: Any = self
        for name in full_path(path).split("."):
            found = found.get(name) if isinstance(found, Mapping) else getattr(found, name)
        return found

    def flat(self) -> dict[str, Any]:
        """Every field by its full path."""
        return {path: self.get(path) for path in PATHS}

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> "RunConfig":
        """The inverse of `dataclasses.asdict`."""
        return conform(fields, RunConfig, "config")


def _paths(section: Section, prefix: str = "") -> list[str]:
    paths = []
    for name, value in vars(section).items():
        paths += _paths(value, f"{name}.") if isinstance(value, Section) else [prefix + name]
    return paths


PATHS = tuple(_paths(RunConfig()))
_MAPPINGS = ("probes.", "model.layer_init.", "model.options.")
_CUSTOMARY = {"lr": "optimizer.learning_rate", "epochs": "train.steps, which counts batches"}


@functools.cache
def full_path(path: str) -> str:
    """`path` itself, or the only field that ends in it."""
    if path in PATHS or any(path.startswith(m) and "." not in path[len(m) :] for m in _MAPPINGS):
        return path
    matches = [full for full in PATHS if full.endswith(f".{path}")]
    if len(matches) > 1:
        raise InputError(f"The field {path!r} is ambiguous. Write {' or '.join(matches)}.")
    if not matches:
        if meant := _CUSTOMARY.get(path.rpartition(".")[2]):
            raise InputError(f"Unknown field {path!r}. Use {meant}.")
        raise unknown("field", path, PATHS)
    return matches[0]


def _replace(owner: Any, path: list[str], value: Any) -> Any:
    name, *rest = path
    if isinstance(owner, Mapping):
        return {**owner, name: value}
    inner = _replace(getattr(owner, name), rest, value) if rest else value
    return dataclasses.replace(owner, **{name: inner})


def check_run_count(count: int) -> None:
    """Refuses a sweep of more than `MAX_RUNS` runs."""
    if count > MAX_RUNS:
        raise InputError(
            f"This sweep has {count:,} runs, and the limit is {MAX_RUNS:,}. Split it up."
        )


def is_mirrored(dataset: str) -> bool:
    """Whether a mirror image has the same class in this set, as a digit or a sign has not."""
    name = re.split("[/:@]", dataset)[0]
    return name in ("cifar10", "cifar100", "fashion_mnist", "imagenette", "stl10")


def varying(configs: Iterable[RunConfig]) -> list[str]:
    """The paths at which the configs differ."""
    columns = zip(*map(operator.attrgetter(*PATHS), configs), strict=True)
    return [p for p, x in zip(PATHS, columns, strict=False) if x.count(x[0]) < len(x)]

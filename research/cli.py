"""Trains, probes, stores and reports a study of why a network trains, or doesn't.

dynamics-lab                                  the tour: every study at quick scale
dynamics-lab --config=zero_init --scale=paper
dynamics-lab --config=mlp --sweep model.activation=sigmoid,relu --sweep seed=0,1,2
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from absl import flags

from research.config import PATHS, RunConfig, Scale
from research.errors import InputError, explain, lookup
from research.launching import studies
from research.registry import REGISTRIES, check_names, registry

USAGE_ERROR = 2


def define_flags() -> flags.FlagValues:
    """The flags, in a set of their own, so that they never meet those of the user's program."""
    values = flags.FlagValues()
    into: dict[str, Any] = {"flag_values": values, "module_name": __name__}
    flags.DEFINE_string("config", "tour", "A study's name, or the path of a config file.", **into)
    flags.DEFINE_enum("scale", "quick", get_args(Scale), "How large the study is.", **into)
    flags.DEFINE_string("workdir", None, "Where runs go: runs/NAME. Run again to resume.", **into)
    flags.DEFINE_multi_string("set", [], "path=value: overrides a field in every run.", **into)
    flags.DEFINE_multi_string("sweep", [], "path=a,b,c: adds or replaces an axis.", **into)
    flags.DEFINE_integer("seeds", None, "N: every arm gets seeds 0 to N - 1.", 1, **into)
    flags.DEFINE_multi_string("probe", [], "A probe to take at stored runs' saved steps.", **into)
    flags.DEFINE_string("data_dir", None, "Where data sets are, or are downloaded to.", **into)
    flags.DEFINE_bool("shard_batch", False, "Split each batch over the local devices.", **into)
    flags.DEFINE_bool("distributed", False, "Share the runs among a cluster's processes.", **into)
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, if not detected.", **into)
    flags.DEFINE_integer("process_count", None, "How many processes there are.", 1, **into)
    flags.DEFINE_integer("process_index", None, "Which of them this is, from 0.", 0, **into)
    flags.DEFINE_bool("list", False, "Show the studies, fields and choices.", **into)
    flags.DEFINE_bool("dry_run", False, "Show the runs and their disk use.", **into)
    flags.DEFINE_bool("analyze_only", False, "Redraw the report from stored runs.", **into)
    flags.DEFINE_bool("help", False, "Show this text.", short_name="h", **into)
    return values


@studies.import_path_restored()
def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns the exit status."""
    try:
        return _run(_parse(list(sys.argv[1:] if argv is None else argv)))
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return USAGE_ERROR
    except OSError as error:  # Such as a full disk.
        print(f"Error: {explain(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parse(argv: list[str]) -> flags.FlagValues:
    given = define_flags()
    try:
        extra = given(["dynamics-lab", *argv])[1:]
    except flags.Error as error:
        name = getattr(error, "flagname", "")
        is_field = any(f".{path}".endswith(f".{name}") for path in PATHS)
        fix = f"It is a field: write --set {name}=VALUE." if is_field else "See --help."
        raise InputError(f"{str(error).rstrip('.')}. {fix}") from None
    if extra:
        raise InputError(
            f"Unexpected argument {extra[0]!r}. Name a study with --config=NAME, and write each "
            "--set path=value or --sweep path=a,b with its own flag and no spaces."
        )
    return given


def _run(given: flags.FlagValues) -> int:
    if given.help:
        print(__doc__, given.get_help(include_special_flags=False).partition(":")[2], sep="")
        return 0
    if given.list:
        _list()
        return 0
    overrides = studies.Overrides.parse(given.set, given.sweep, given.seeds)
    workdir = Path(given.workdir or Path("runs", studies.find(given.config).stem)).expanduser()
    cluster = given.coordinator, given.process_count, given.process_index
    if given.distributed or cluster != (None, None, None):
        if given.dry_run or given.analyze_only:
            raise InputError("--dry_run and --analyze_only take one process. Drop --distributed.")
        from research.training import hosts

        hosts.join(*cluster)  # Before the user's file can start JAX.
    files = studies.open_studies(given.config)
    if given.analyze_only and not given.probe:  # This needs neither the runs' parts nor JAX.
        from research.launching import reporting

        return reporting.analyze(workdir, overrides, files)
    chosen = [(study, overrides.apply(study.runs(given.scale))) for study in files]

    # The imports come as late as they can, so that a mistyped flag is reported at once.
    for _, configs in chosen:
        for config in configs:
            check_names(config)

    from research.launching.launcher import Launcher
    from research.training.replay import ALL_PROBES

    for name in given.probe:
        lookup("probe", name, ALL_PROBES)
    launcher = Launcher(workdir, given.data_dir, overrides)
    if given.analyze_only:
        return launcher.probe_stored(files, given.probe)
    if given.dry_run:
        return launcher.dry_run(chosen)
    return launcher.launch(chosen, given.scale, given.probe, given.shard_batch)


def _list() -> None:
    from research.data import DATASETS

    known = {path: [*filter(None, registry(path))] for path in REGISTRIES}
    known["data.name"] = [*DATASETS, "any tensorflow-datasets image set", "FILE.npz"]
    print("Studies, for --config:")
    for name, path in studies.built_in().items():
        summary = studies.run_file(path).__doc__ or ""
        print(f"  {name:<17}{summary.splitlines()[0]}")
    print("\nFields, for --set and --sweep, with their defaults and choices:")
    for field, default in RunConfig().flat().items():
        listed = f"   of {', '.join(known[field])}" if known.get(field) else ""
        print(f"  {field} = {default!r}{listed}")

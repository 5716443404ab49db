"""Imports run one way, and reach nothing private."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import research

ROOT = Path(__file__).parent.parent
SOURCE = sorted((ROOT / "research").rglob("*.py"))
# Each may import only itself and the rows below it.
LAYERS = [
    "cli recorder",
    "launching",
    "diagnosis training",
    "measurements report",
    "store",
    "data losses models optimizers",
    "cpu objective probes tracing",
    "registry",
    "config",
    "values",
    "errors",
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row.split()}


def imports(path):
    """Dotted names, leaving out those that only a type checker imports."""

    def walk(node):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            for child in ast.iter_child_nodes(node):
                yield from walk(child)

    return list(walk(ast.parse(path.read_bytes())))


def part(path):
    return path.relative_to(ROOT).with_suffix("").parts[1]


def parts_used(path):
    return {name.split(".")[1] for name in imports(path) if name.startswith("research.")}


def test_imports_run_one_way():
    upward = [
        (str(path.relative_to(ROOT)), used)
        for path in SOURCE
        for used in parts_used(path) - {part(path)}
        if DEPTH[used] < DEPTH[part(path)]
    ]
    assert not upward


def test_analyses_and_reports_never_train():
    for path in [*ROOT.glob("analysis/**/*.py"), *ROOT.glob("research/report/*.py")]:
        assert not parts_used(path) & {"training", "launching"}, path


def test_only_the_store_imports_orbax():
    users = {part(path) for path in SOURCE if any(n.startswith("orbax") for n in imports(path))}
    assert users == {"store"}


def test_nothing_private_is_imported():
    assert not [name for path in SOURCE for name in imports(path) if "._" in name]


def test_reading_runs_needs_no_jax():
    code = "import sys, research; research.load(sys.argv[1]); assert 'jax' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code, "tests/stored/format_1"], cwd=ROOT)
    assert done.returncode == 0


def test_the_wheel_lists_every_package_and_every_public_name_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCE}
    assert found <= set(project["tool"]["setuptools"]["packages"])
    assert project["project"]["version"] == research.__version__
    assert all(getattr(research, name) for name in research.__all__)


def test_few_modules_are_loose_and_no_two_share_a_name():
    names = [path.name for path in SOURCE if path.name != "__init__.py"]
    assert len(names) == len(set(names))
    assert len(list(ROOT.glob("research/*.py"))) <= 12


def test_every_public_name_has_a_docstring():
    def undocumented(node):
        if not ast.get_docstring(node):
            yield getattr(node, "name", "the module")
        for child in [] if isinstance(node, ast.FunctionDef) else node.body:
            if isinstance(child, ast.FunctionDef | ast.ClassDef) and child.name[0] != "_":
                yield from undocumented(child)

    trees = {str(path): ast.parse(path.read_bytes()) for path in SOURCE}
    missing = [f"{file}: {name}" for file, tree in trees.items() for name in undocumented(tree)]
    assert not missing, "\n".join(missing)


def test_a_subpackage_is_an_attribute_after_a_plain_import():
    code = "import research; research.data.load, research.optimizers.OPTIMIZERS"
    code += "; assert not hasattr(research, 'nothing')"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)

"""Study files find what they import: in a checkout, in a wheel's layout, and as a user's copy."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from research.cli import main
from research.launching import studies

ROOT = Path(__file__).parent.parent
OPEN = """
import sys
from research.launching.studies import open_studies

for name in ("batchnorm_vgg", "mine"):
    print(open_studies(name)[0].analysis().title)
print(sys.modules["research.analysis.batchnorm"].__file__)
"""


def installed(site):
    """Lays the files out as pyproject.toml tells a wheel to."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    for package in settings["packages"]:
        top = max((name for name in settings["package-dir"] if package.startswith(name)), key=len)
        source = ROOT / package.replace(top, settings["package-dir"][top]).replace(".", "/")
        target = site / package.replace(".", "/")
        target.mkdir(parents=True, exist_ok=True)
        for file in filter(Path.is_file, source.iterdir()):
            shutil.copy(file, target)
    return site


@pytest.mark.parametrize("layout", ["checkout", "wheel"])
def test_a_copied_study_works_beside_the_built_in_ones(layout, tmp_path, monkeypatch):
    home = ROOT if layout == "checkout" else installed(tmp_path / "site")
    for folder in ("configs", "analysis"):
        (tmp_path / folder).mkdir()
        text = (ROOT / folder / "batchnorm_dln.py").read_text()
        (tmp_path / folder / "mine.py").write_text(text.replace("BatchNorm in a deep", "My"))
    (tmp_path / "analysis" / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(home))
    done = subprocess.run(
        [sys.executable, "-c", OPEN], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stderr == ""
    built_in, copy, shared = done.stdout.splitlines()
    assert (built_in, copy) == ("BatchNorm in a VGG", "My linear network")
    assert Path(shared).is_relative_to(home)


def test_neighbours_can_be_imported_during_a_launch_and_not_after_it(tmp_path):
    (tmp_path / "late_neighbour.py").write_text("STEPS = 3")
    config = tmp_path / "study.py"
    config.write_text(
        "import research\n"
        "def runs(scale):\n"
        "    from late_neighbour import STEPS\n"
        "    return [research.RunConfig().set(steps=STEPS)]\n"
    )
    before = list(sys.path)
    assert main([f"--config={config}", "--dry_run", f"--workdir={tmp_path / 'runs'}"]) == 0
    assert sys.path == before
    with studies.import_path_restored():
        for _ in range(2):
            studies.open_studies(str(config))
        assert sys.path.count(str(tmp_path)) == 1

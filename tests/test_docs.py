import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


@pytest.mark.parametrize("page", ["docs/probes.md", "docs/store.md", "docs/sweeps.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(python_in(page), names)
    assert "research" in names


def test_the_example_study_gives_a_verdict(tmp_path):
    (tmp_path / "my_study.py").write_text(python_in("docs/extending.md"))
    command = [sys.executable, ROOT / "launch.py", "--config=my_study.py"]
    subprocess.run(command, cwd=tmp_path, check=True)
    (claim,) = json.loads((tmp_path / "runs/my_study/claims.json").read_text())
    assert claim["statement"] == "The sine net learns faster."
    assert list(tmp_path.glob("runs/my_study/figures/**/*loss.pdf"))

    shutil.rmtree(next(tmp_path.glob("runs/my_study/sine-seed1-*")))
    subprocess.run([*command, "--analyze_only"], cwd=tmp_path, check=True)
    (claim,) = json.loads((tmp_path / "runs/my_study/claims.json").read_text())
    assert claim["verdict"] == "inconclusive" and "1 runs are not started" in claim["evidence"][0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import research
from research import cli
from research.launching import launcher, reporting
from research.training import hosts

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def launches_in(page):
    blocks = re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    text = "\n".join(blocks).replace("\\\n", "")
    found = re.findall(r"(?:python launch\.py|dynamics-lab)((?: .*)?)$", text, re.MULTILINE)
    return [line.strip().removesuffix(" ...") for line in found]


SCRIPTS = [page for page in PAGES if python_in(page) and page.name != "extending.md"]
LAUNCHES = sorted({line for page in PAGES for line in launches_in(page)})
NEEDS_MORE = r"^$|--scale=|data\.name=|--distributed|--config=(tour|my_)"  # Minutes, data or hosts.


@pytest.mark.parametrize("page", SCRIPTS, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reporting, "analyze", lambda *_, **__: 0)  # Tested with the recorder.
    names = {}
    exec(python_in(page), names)
    assert {"research", "data"} & names.keys()


@pytest.mark.parametrize("line", LAUNCHES)
def test_a_documented_command_is_accepted(line, tmp_path, monkeypatch):
    """Flags, configs and names are checked for all. Those that need nothing more are planned."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(hosts, "join", lambda *_: None)
    monkeypatch.setattr(reporting, "analyze", lambda *_: 0)
    for action in ("launch", "probe_stored", *["dry_run"] * bool(re.search(NEEDS_MORE, line))):
        monkeypatch.setattr(launcher.Launcher, action, lambda *_: 0)
    flags = [*shlex.split(line, comments=True), f"--workdir={tmp_path}"]
    assert cli.main(flags + ["--dry_run"] * (not re.search(NEEDS_MORE, line))) == 0


@pytest.mark.parametrize("name", ["linen_loop", "stuck_network"])
def test_an_example_script_runs(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "claims"), [("new_norm", 1), ("own_model", 0), ("autoencoder", 0)]
)
def test_an_example_config_launches(name, claims, tmp_path):
    flags = f"--config={ROOT / 'examples' / name}.py", f"--workdir={tmp_path}", "--set=steps=10"
    assert cli.main([*flags, "--set=checkpoint_every=0"]) == 0
    assert len(json.loads((tmp_path / "claims.json").read_text())) == claims
    assert list(research.load(tmp_path)[0].findings) == [0, 10]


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

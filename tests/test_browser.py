"""The report in a real, offline Chromium, driven over its DevTools pipe."""

import contextlib
import json
import os
import shutil
import subprocess
import threading
from typing import NamedTuple

import numpy as np
import pytest
from test_report import AWKWARD, BASE, FALLING, finding, report, stored, toy_study

NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, NAMES)), None)
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
WIDE, NARROW = 1400, 360
PATIENCE_SECONDS = 300

pytestmark = [
    pytest.mark.filterwarnings("ignore:Glyph"),
    pytest.mark.skipif(
        not CHROMIUM or os.name != "posix",
        reason=f"needs one of {', '.join(NAMES)} on a POSIX PATH",
    ),
]


class Visit(NamedTuple):
    requests: list[str]  # Besides the page itself and its inlined images.
    complaints: list[str]  # Such as of what the page's own policy had to block.
    scripts: int


class Tab:
    def __init__(self, process):
        self._process, self._unread, self._events, self._session = process, b"", [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime", "Debugger"):
            self.call(f"{domain}.enable")
        unlimited = {"latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
        self.call("Network.emulateNetworkConditions", offline=True, **unlimited)

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while "id" not in (reply := self._receive()):
            self._events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium ended, or stopped answering. See its standard error."
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def _seen(self, method):
        return [event["params"] for event in self._events if event["method"] == method]

    def visit(self, path, width, scheme="light"):
        colours = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[colours])
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        self._events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._events.append(self._receive())
        urls = [sent["request"]["url"] for sent in self._seen("Network.requestWillBeSent")]
        return Visit(
            [url for url in urls if url != path.as_uri() and not url.startswith("data:")],
            self.complaints(),
            len(self._seen("Debugger.scriptParsed")),
        )

    def complaints(self):
        logged = [found["entry"]["text"] for found in self._seen("Log.entryAdded")]
        return logged + [
            found["exceptionDetails"] for found in self._seen("Runtime.exceptionThrown")
        ]

    def value(self, expression):
        reply = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def overflow(self):
        return self.value("(p => p.scrollWidth - p.clientWidth)(document.documentElement)")

    def images_decode(self):
        return self.value("[...document.images].map(image => image.naturalWidth > 0)")

    def place(self, selector, across=0.5, down=0.5):
        """Scrolls to an element, and returns the point at these shares of its size."""
        x, y = self.value(f"""(found => {{
            found.scrollIntoView({{block: "center"}});
            const box = found.getBoundingClientRect();
            return [box.x + box.width * {across}, box.y + box.height * {down}];
        }})(document.querySelector({json.dumps(selector)}))""")
        return {"x": x, "y": y}

    def drag(self, start, end):
        mouse = {"button": "left", "clickCount": 1}
        self.call("Input.dispatchMouseEvent", type="mousePressed", **start, **mouse)
        if end != start:
            self.call("Input.dispatchMouseEvent", type="mouseMoved", buttons=1, **end, **mouse)
        self.call("Input.dispatchMouseEvent", type="mouseReleased", **end, **mouse)

    def click(self, selector):
        self.drag(*[self.place(selector)] * 2)

    def choose(self, selector, option):
        self.value(f"""(menu => {{
            menu.value = {json.dumps(option)};
            menu.dispatchEvent(new Event("change"));
        }})(document.querySelector({json.dumps(selector)}))""")

    def soon(self, expression):
        """Waits until the expression is true, which the watchdog does not let take for ever."""
        return self.value(f"""new Promise(done => {{
            const look = () => ({expression}) ? done({expression}) : setTimeout(look, 20);
            look();
        }})""")

    def text(self):
        return " ".join(self.value("document.body.innerText").split())


@contextlib.contextmanager
def opened_tab(profile):
    flags = [*FLAGS, f"--user-data-dir={profile}"]
    if os.geteuid() == 0:  # Chromium refuses to start as root with its sandbox.
        flags.append("--no-sandbox")
    # It takes commands on descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        watchdog = threading.Timer(PATIENCE_SECONDS, process.kill)
        watchdog.start()
        try:
            yield Tab(process)
        finally:
            watchdog.cancel()
            process.terminate()


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with opened_tab(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """With every kind of block, and with words too long for a line in each."""
    workdir, word = tmp_path_factory.mktemp("report"), "x" * 300
    found = {"0": {"0": [finding(word, f"Evidence {AWKWARD} {word}")], "10": []}}
    runs = [
        *stored(workdir / "a", BASE.set(tag=f"{AWKWARD} {word}"), findings=found),
        *stored(workdir / "b", BASE.set(activation="elu"), done=False, error=f"{AWKWARD} {word}"),
    ]
    study = toy_study(f"{AWKWARD} {word}")
    return report(workdir, runs, study, overrides=[word], swept=["model.activation"]).path


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Of three rates, the second diverges and the third is unfinished."""
    workdir = tmp_path_factory.mktemp("sweep")
    far = {"0": {"0": [finding("", "Use a smaller rate.", "step_too_large")]}}
    states = {
        0.1: {"seeds": 2},
        1: {"diverged_at": [2], "findings": far},
        10: {"done": False, "step": 5},
    }
    runs = []
    for rate, state in states.items():
        tracks = {"train/loss": rate * FALLING, "test/score": [rate, 2 * rate, 3 * rate]}
        config = BASE.set(learning_rate=rate, tag="<b>x</b>")
        runs += stored(workdir / str(rate), config, tracks, **state)
    for run in runs[:2]:
        run.config = run.config.set(tag="<i>y</i>")
    runs += stored(workdir / "more", BASE.set(learning_rate=0.01, tag="<b>x</b>"))
    return report(workdir, runs, None, swept=["optimizer.learning_rate"], config="mlp").path


PLOT = "document.getElementById('panel-plot')"
CURVES = f"{PLOT}.data.filter(trace => trace.name)"


@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_the_page_is_whole_fits_and_runs_only_its_own_scripts(tab, page, width):
    assert tab.visit(page, width) == Visit(requests=[], complaints=[], scripts=2)
    assert tab.images_decode() == [True] * 3
    assert tab.overflow() == 0
    assert AWKWARD in tab.text()

    assert "Evidence" not in tab.text()
    tab.click(".findings summary")
    tab.click(".settings summary")
    assert f"Evidence {AWKWARD}" in tab.text()
    assert tab.overflow() == 0


def test_a_sweep_shows_its_failed_and_its_unfinished_run(tab, sweep):
    assert tab.visit(sweep, NARROW) == Visit(requests=[], complaints=[], scripts=2)
    assert tab.overflow() == 0
    assert tab.value("document.querySelector('.trust').getBoundingClientRect().bottom") < 900
    assert "Of 5 runs, 1 diverged, 1 did not finish." in tab.text()
    assert "Final values against learning_rate" in tab.text()
    assert "learning_rate=1 Seed 0 diverged step too large" in tab.text()
    tab.click(".failed summary")
    assert "Use a smaller rate." in tab.text()
    assert tab.value(f"{CURVES}.map(curve => curve.x.at(-1))") == [10, 2, 5, 10]


def test_the_panel_chooses_series_and_arms_zooms_and_reads_values(tab, sweep):
    tab.visit(sweep, WIDE)
    np.testing.assert_allclose(tab.value(f"{CURVES}[0].y"), 0.1 * FALLING, 1e-3)
    tab.choose("#panel-series", "test/score")
    assert tab.value(f"{CURVES}.map(curve => curve.y)") == [[0.1, 0.2, 0.3], [1], [10, 20]]
    tab.click("#panel-none")
    tab.click("#panel-arms input")
    assert tab.value(f"{CURVES}.map(curve => curve.y)") == [[0.1, 0.2, 0.3]]
    assert tab.value(f"{PLOT}.layout.yaxis.type") == "log"
    tab.click("#panel-log")
    assert tab.value(f"{PLOT}.layout.yaxis.type") == "linear"

    tab.call("Input.dispatchMouseEvent", type="mouseMoved", **tab.place(".nsewdrag"))
    reading = tab.soon("document.querySelector('.hoverlayer').textContent")
    assert reading == "5<i>y</i> : 0.2"  # The arm's name is text, and no tag.

    tab.drag(tab.place(".nsewdrag", 0.3, 0.2), tab.place(".nsewdrag", 0.7, 0.8))
    tab.soon(f"!{PLOT}.layout.xaxis.autorange")
    zoomed = tab.value(f"{PLOT}.layout.xaxis.range")
    assert 2 < zoomed[0] < 5 < zoomed[1] < 8
    tab.click("#panel-all")
    assert tab.value(f"{PLOT}.layout.xaxis.range") == zoomed
    assert tab.complaints() == []


def test_the_page_and_the_panel_follow_dark_mode(tab, sweep):
    def lightness(selector, property):
        style = f"getComputedStyle(document.querySelector('{selector}')).{property}"
        return np.mean(tab.value(f"{style}.match(/\\d+/g).slice(0, 3).map(Number)"))

    for scheme in ("light", "dark"):
        tab.visit(sweep, NARROW, scheme)
        papers = [lightness(x, "backgroundColor") for x in ("body", ".main-svg")]
        inks = lightness(".answer", "color"), lightness(".xtick text", "fill")
        dark, light = (papers, inks) if scheme == "dark" else (inks, papers)
        assert max(dark) < 50 < 200 < min(light)


def test_a_faulty_page_is_noticed(tab, tmp_path):
    faulty = tmp_path / "faulty.html"
    faulty.write_text('<!doctype html><img src="absent.png" width="999" alt=""><script>1</script>')
    visit = tab.visit(faulty, NARROW)
    assert visit.requests == [(tmp_path / "absent.png").as_uri()]
    assert visit.scripts == 1
    assert tab.images_decode() == [False]
    tab.value("document.body.style.width = '999px'")
    assert tab.overflow() > 0

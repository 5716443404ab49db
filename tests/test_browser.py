"""The report in a real, offline Chromium, driven over its DevTools pipe."""

import contextlib
import json
import os
import shutil
import subprocess
import threading
from typing import NamedTuple

import pytest
from test_report import AWKWARD, BASE, finding, report, stored, toy_study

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
        for domain in ("Page", "Network", "Log", "Debugger"):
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

    def visit(self, path, width):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        self._events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._events.append(self._receive())
        urls = [sent["request"]["url"] for sent in self._seen("Network.requestWillBeSent")]
        return Visit(
            [url for url in urls if url != path.as_uri() and not url.startswith("data:")],
            [logged["entry"]["text"] for logged in self._seen("Log.entryAdded")],
            len(self._seen("Debugger.scriptParsed")),
        )

    def value(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def overflow(self):
        return self.value("(p => p.scrollWidth - p.clientWidth)(document.documentElement)")

    def images_decode(self):
        return self.value("[...document.images].map(image => image.naturalWidth > 0)")

    def click(self, selector):
        x, y = self.value(f"""(found => {{
            found.scrollIntoView();
            const box = found.getBoundingClientRect();
            return [box.x + box.width / 2, box.y + box.height / 2];
        }})(document.querySelector({json.dumps(selector)}))""")
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)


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
        *stored(workdir / "a", BASE.set(tag=word), findings=found),
        *stored(workdir / "b", BASE.set(activation="elu"), done=False, error=f"{AWKWARD} {word}"),
    ]
    study = toy_study(f"{AWKWARD} {word}")
    return report(workdir, runs, study, overrides=[word], swept=["model.activation"]).path


@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_the_page_is_whole_fits_and_is_inert(tab, page, width):
    assert tab.visit(page, width) == Visit(requests=[], complaints=[], scripts=0)
    assert tab.images_decode() == [True] * 3
    assert tab.overflow() == 0
    assert AWKWARD in tab.value("document.body.innerText")

    assert "Evidence" not in tab.value("document.body.innerText")
    tab.click(".findings summary")
    assert f"Evidence {AWKWARD}" in tab.value("document.body.innerText")
    assert tab.overflow() == 0


def test_a_faulty_page_is_noticed(tab, tmp_path):
    faulty = tmp_path / "faulty.html"
    faulty.write_text('<!doctype html><img src="absent.png" width="999" alt=""><script>1</script>')
    visit = tab.visit(faulty, NARROW)
    assert visit.requests == [(tmp_path / "absent.png").as_uri()]
    assert visit.scripts == 1
    assert tab.images_decode() == [False]
    tab.value("document.body.style.width = '999px'")
    assert tab.overflow() > 0

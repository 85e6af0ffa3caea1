"""Drives a headless Chromium, by its DevTools protocol over a pair of pipes."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from telemetry.support import eventually

LAPTOP = {"width": 1366, "height": 768}
_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
    *["--no-sandbox"] * (os.geteuid() == 0),  # it does not start as root otherwise
]


class Page:
    def __init__(self, process):
        self.errors = []  # that the page's script has thrown
        self._process = process
        self._numbers = itertools.count(1)
        self._unread = b""
        self._session = {}
        target = self.command("Target.createTarget", url="about:blank")
        self._session = self.command("Target.attachToTarget", **target, flatten=True)
        self.command("Runtime.enable")
        self.command(
            "Emulation.setDeviceMetricsOverride", **LAPTOP, deviceScaleFactor=1, mobile=False
        )

    def command(self, method, **parameters):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while True:
            while b"\0" not in self._unread:
                more = self._process.stdout.read(1 << 20)
                assert more, "Chromium has exited"
                self._unread += more
            data, _, self._unread = self._unread.partition(b"\0")
            if (answer := json.loads(data)).get("id") == number:
                assert "error" not in answer, answer
                return answer["result"]
            if answer.get("method") == "Runtime.exceptionThrown":
                self.errors.append(answer["params"])

    def open(self, url):
        self.command("Page.navigate", url=url)

    def evaluate(self, expression):
        answer = self.command("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def text(self, selector):
        text = self.evaluate(f"document.querySelector({json.dumps(selector)})?.innerText ?? ''")
        assert self.errors == []
        return text

    def wait_for(self, selector, wanted):
        try:
            eventually(lambda: wanted in self.text(selector))
        except AssertionError as error:
            error.add_note(f"{selector} lacks {wanted!r}. The page says:\n{self.text('body')}")
            raise

    def click(self, selector, x=10, y=10):
        """With the mouse, so far into that element."""
        box = f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()"
        place = self.evaluate(box)
        at = {"x": place["x"] + x, "y": place["y"] + y, "button": "left", "clickCount": 1}
        for kind in ("mousePressed", "mouseReleased"):
            self.command("Input.dispatchMouseEvent", type=kind, **at)

    def photograph(self, path):
        Path(path).write_bytes(base64.b64decode(self.command("Page.captureScreenshot")["data"]))


@contextlib.contextmanager
def chromium(folder):
    program = shutil.which("chromium")
    assert program, "these tests need Debian's chromium, which .ci/run installs"
    # It takes commands on descriptor 3, and answers on 4.
    shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    command = [*shell, program, *_FLAGS, f"--user-data-dir={folder}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes, start_new_session=True) as process:
        try:
            yield Page(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)

"""Follows docs/observing.md as a new user would."""

import contextlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from lifecycle.actors import PATIENCE_S
from lifecycle.support import until

from monarch import cli

PAGE = (Path(__file__).parents[2] / "docs" / "observing.md").read_text()
MONARCH = [sys.executable, "-m", "monarch"]


def block(language, containing):
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
    return next(text for text in blocks if containing in text)


def status(*arguments):
    done = CliRunner().invoke(cli.main, ["status", *arguments])
    return done.exit_code, done.output


def general(text):
    """Without what differs from run to run."""
    text = re.sub(
        r"pid \d+|\d+ MiB|[\d.]+ s\b|host \S+:|\(.*train\.py\)|[^\s\"]*train\.py", "_", text
    )
    return [line for line in text.splitlines() if line and not line.startswith("$")]


def stacks(pid):
    code, text = status("--stacks", "--timeout", "20", str(pid))
    return code, general(text)


@pytest.fixture(autouse=True)
def _train_py(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(block("py", "class Trainer"))


def test_on_real_processes():
    assert status() == (
        1,
        "Error: you have no job whose controller runs on this machine\n",
    )
    command = [*MONARCH, "run", "--trace", "hang.json", "train.py"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        try:
            until(lambda: status()[1].count("wait() for") == 3, 4 * PATIENCE_S)
            shown = (0, general(block("console", "$ monarch status")))
            with contextlib.suppress(AssertionError):  # the next line shows what differs
                until(lambda: stacks(job.pid) == shown)  # a call begins a moment before its wait
            assert stacks(job.pid) == shown
            code, text = status("1")
            assert code == 1
            assert f"no job's controller has pid 1. These are running:\n  pid {job.pid} " in text
            job.send_signal(signal.SIGINT)
            assert job.wait(PATIENCE_S) == 130
        finally:
            job.kill()
    events = json.loads(Path("hang.json").read_text())["traceEvents"]
    outcomes = [e["args"]["outcome"] for e in events if e["name"] == "step"]
    assert len(outcomes) == 4
    assert "cut short" in outcomes


def test_in_the_simulator():
    shown = block("console", "$ monarch sim")
    command = [*MONARCH, *shown.splitlines()[0].split()[2:]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode == 1
    expected = {line for line in general(shown) if line.strip() != "..."}
    assert len(expected) == 4
    assert expected <= set(general(done.stderr))

"""Follows docs/tutorial.md in an empty folder, and holds it to the output that it shows."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"
PROGRAMS = {
    "python": [sys.executable],
    "monarch": [sys.executable, "-m", "monarch"],
    "pytest": [sys.executable, "-m", "pytest"],
    "cat": ["cat"],
}


def pattern_of(shown):
    """A line of `...` stands for any lines, and a time for any time."""
    pattern = ""
    for line in shown.splitlines():
        parts = map(re.escape, re.split(r"\d+\.\d+(?= ?s\b)", line))
        pattern += r"(?:.*\n)*" if line.strip() == "..." else r"[\d.]+".join(parts) + r"\n"
    return pattern


def run_commands(block, folder):
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
        program, *arguments = shlex.split(command)
        done = subprocess.run(
            [*PROGRAMS[program], *arguments],
            cwd=folder,
            env={**os.environ, "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60,
        )
        assert re.fullmatch(pattern_of(shown), done.stdout), f"$ {command}\n{done.stdout}"
        assert done.returncode == bool(re.search("AssertionError| failed in", shown)), command


def apply_diff(block, path):
    lines = block.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


def test_the_tutorial_can_be_followed(tmp_path):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```$", TUTORIAL.read_text(), re.MULTILINE | re.DOTALL)
    assert {language for language, _ in blocks} == {"python", "console", "diff"}
    for language, block in blocks:
        if language == "python":
            (tmp_path / block.splitlines()[0].removeprefix("# ")).write_text(block)
        elif language == "diff":
            apply_diff(block, tmp_path / "train.py")
        else:
            run_commands(block, tmp_path)
    assert "the replicas differ" in (tmp_path / "timeline.html").read_text()


def test_its_links_lead_somewhere():
    targets = re.findall(r"\]\(([^)#]+)[^)]*\)", TUTORIAL.read_text())
    assert targets
    assert [target for target in targets if not (TUTORIAL.parent / target).exists()] == []

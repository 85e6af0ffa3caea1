"""Holds the manual to the code: its examples run, its links resolve and its lists are whole."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import api_page
import pytest
from api_page import anchor, prose

from monarch import config, sim
from monarch._aliases import ALIASES

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
DOCS = ROOT / "docs"
SIMULATOR = DOCS / "simulation.md"
UNSCRIPTED = {
    "simulation",
    "search",
    "tutorial",
    "fault-plans",
    "estimates",
}  # these make their own runs
MANUAL = [README, *sorted(DOCS.glob("*.md"))]
SCRIPTED = [page for page in MANUAL[1:] if page.stem not in UNSCRIPTED]


def examples(*pages):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in pages
        for number, code in enumerate(
            re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
        )
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return set(map(anchor, headings))


@pytest.fixture
def script(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "example.py"
    path.write_text(code)
    yield str(path)
    config.clear_runtime_config()


@pytest.mark.parametrize("code", examples(README))
@pytest.mark.parametrize("runner", [[], ["-m", "monarch", "sim"]], ids=["real", "sim"])
def test_the_readme_example_runs(runner, script):
    command = [sys.executable, *runner, script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "['hello world from 0', 'hello world from 1']\n"


@pytest.mark.parametrize("code", examples(*SCRIPTED))
def test_an_example_runs_in_the_simulator(script):
    with sim.Simulation(max_time=3600):
        runpy.run_path(script, run_name="__main__")


@pytest.mark.parametrize("code", examples(DOCS / "estimates.md"))
def test_an_estimate_runs(script):
    runpy.run_path(script, run_name="__main__")


@pytest.mark.parametrize("code", examples(SIMULATOR, DOCS / "search.md"))
def test_the_example_tests_pass(script):
    """They make their own simulations, which do not nest."""
    tests = [test for name, test in runpy.run_path(script).items() if name.startswith("test_")]
    assert tests
    for test in tests:
        test()


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+://)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_table_of_settings_has_each_with_its_default():
    table = prose(DOCS / "configuration.md").partition("## Settings")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", table, re.MULTILINE)
    assert {key: ast.literal_eval(default) for key, default in rows} == config.get_global_config()


def test_every_public_name_is_mentioned():
    public = {*ALIASES, *(name for _, name, _ in api_page.exports())}
    pages = [page for page in MANUAL if page != api_page.PAGE]
    quoted = " ".join(span for page in pages for span in re.findall(r"`([^`]+)`", prose(page)))
    assert [name for name in sorted(public) if not re.search(rf"\b{name}\b", quoted)] == []


def test_the_api_reference_is_current():
    """A line that goes or changes there may be a broken promise."""
    assert api_page.PAGE.read_text() == api_page.render(), "run `python tests/api_page.py`"

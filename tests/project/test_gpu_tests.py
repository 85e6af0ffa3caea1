"""The tests for real GPUs cannot run in CI, so this keeps them able to run elsewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/*/test_gpu.py"))
ABSENT = "hypothesis pexpect jupyter_client xdist numpy psutil pytest_asyncio pytest_timeout"
BARE_PYTEST = f"""
import sys, pytest
sys.modules.update(dict.fromkeys({ABSENT.split()}))
sys.exit(pytest.main(sys.argv[1:]))
"""


def test_only_the_files_that_make_test_gpu_runs_have_such_tests():
    marked = {
        str(path.relative_to(ROOT))
        for path in ROOT.glob("tests/**/*.py")
        if re.search(r"mark\.gpu|^from gpus import", path.read_text(), re.MULTILINE)
    }
    assert marked == {"tests/gpus.py", *FILES}


@pytest.mark.long
def test_each_has_a_simulated_twin_which_passes_with_nothing_but_pytest():
    def run(*options):
        done = subprocess.run(
            [sys.executable, "-c", BARE_PYTEST, "-q", "-p", "no:cacheprovider", *options, *FILES],
            cwd=ROOT,
            env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    real = set(re.findall(r"^(tests/\S+::\w+)", run("-m", "gpu", "--collect-only"), re.MULTILINE))
    passed = set(re.findall(r"^PASSED (\S+::\w+)", run("-m", "not gpu", "-rp"), re.MULTILINE))
    assert real and real <= passed

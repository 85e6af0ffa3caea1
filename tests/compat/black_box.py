"""Runs a script under Meta's Monarch or ours, with only loopback, and ends all that it started."""

import json
import os
import sys
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
sys.path.append(str(ROOT / "benchmarks"))

from contenders import find_isolation, supervise  # noqa: E402

# `make test-compat` builds this.
VENV = Path(os.environ.get("MONARCH_COMPAT_VENV", ROOT / ".venv-compat"))
PAGE = ROOT / "docs" / "migrating.md"
TIMEOUT_S = 300  # only for hangs

COMMANDS = {
    "meta": [VENV / "bin" / "python"],
    "real": [sys.executable],
    "sim": [sys.executable, "-m", "monarch", "sim"],
}


@cache
def isolation():
    prefix = find_isolation()
    assert prefix, "this check needs a network namespace, so `unshare` and `ip`"
    return prefix


@cache
def run(world, script, *more_paths):
    """What the script wrote, as JSON, to the file that is its argument."""
    assert (VENV / "bin" / "python").exists(), "run `make test-compat`, which installs Meta's"
    paths = [HERE / "programs", *([] if world == "meta" else [ROOT]), *more_paths]
    with tempfile.TemporaryDirectory(prefix="c", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        result, log = scratch / "result.json", scratch / "log"
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        env |= {"HOME": name, "TMPDIR": name}
        command = [*isolation(), *COMMANDS[world], HERE / script, result]
        problem = supervise(list(map(str, command)), env, scratch, log, TIMEOUT_S)
        assert not problem, f"{script} on {world}: {problem}\n{log.read_text(errors='replace')}"
        return json.loads(result.read_text())

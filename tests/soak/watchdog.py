"""The controller's parent. It adopts every orphan, and ends a run that makes no progress.

It is a process, because a thread could be stuck with the rest, and would be missing in a fork.
"""

import contextlib
import mmap
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from monarch.backends.system.processes import adopt_orphans, end_all_descendants, when_parent_dies
from soak import evidence, processes

STEP_TIMEOUT_S = 60
_POLL_S = 0.01

PID = os.getpid()
_deadline_s = memoryview(mmap.mmap(-1, 8)).cast("d")  # shared with the controller


def expect_progress(within_s=STEP_TIMEOUT_S):
    """Unless this is called again in time, the run fails with each process's stacks."""
    _deadline_s[0] = time.monotonic() + within_s


def watch(body):
    """Runs `body(folder)` in a child, and gives what went wrong, or None. No process survives."""
    adopt_orphans()
    expect_progress()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    if not (controller := os.fork()):
        when_parent_dies(signal.SIGKILL)
        evidence.offer_stacks()
        body(folder)
        sys.exit()
    try:
        problem = _wait_for(controller)
        complaints = evidence.Evidence(folder).complaints()
        return f"{problem or 'at the very end'}\n{complaints}".rstrip() if complaints else problem
    finally:
        end_all_descendants()
        shutil.rmtree(folder)


def _wait_for(controller):
    while time.monotonic() < _deadline_s[0]:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == controller:
            if code := os.waitstatus_to_exitcode(status):
                return f"the controller exited with code {code}"
            left = sorted(processes.descendants(PID))
            return f"pids {left} outlived the controller" if left else None
        if not pid:
            time.sleep(_POLL_S)
    for pid in sorted(processes.descendants(PID)):
        _print_stacks(pid)
    return "it hung"


def _print_stacks(pid):
    print(f"\n{processes.describe(pid)}", file=sys.stderr, flush=True)
    with contextlib.suppress(OSError):
        if int(processes.status(pid)["SigCgt"], 16) >> (evidence.STACKS_SIGNAL - 1) & 1:
            os.kill(pid, evidence.STACKS_SIGNAL)
            time.sleep(0.2)  # so that they do not all write at once

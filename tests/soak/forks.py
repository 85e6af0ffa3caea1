"""Children that try their parent's handles, and then end in each way that a process can."""

import contextlib
import copy
import multiprocessing
import os
import signal
import sys
import time

from monarch.actor import Channel, SupervisionError, this_host

STARTS = ("os.fork", "multiprocessing")
EXIT_CODES = {"return": 0, "os._exit": 5, "sys.exit": 6, "raise": 1, "SIGKILL": -9, "SIGTERM": -15}
# These wait to be killed, so they outlive their parent. A daemon also leaves its process group.
LINGERINGS = ("linger", "daemon")
# Only these join the job, since that is slow. What they then own must end with them.
JOINING_ENDINGS = ("sys.exit", "SIGKILL")


def fork(start, ending, party, evidence):
    """True in a child of `os.fork` that is to end by returning from its parent's endpoint."""
    uses = _uses_of_handles(party, joins=ending in JOINING_ENDINGS)
    if start == "multiprocessing":
        child = multiprocessing.get_context("fork").Process(
            target=_live, args=(ending, uses, evidence)
        )
        child.start()
        if ending in LINGERINGS:
            return False
        child.join()
        code = child.exitcode
        child.close()
    elif pid := os.fork():
        if ending in LINGERINGS:
            return False
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    else:
        _live(ending, uses, evidence)
        return True
    if code != EXIT_CODES[ending]:
        evidence.complain(f"a child of {start} that ended by {ending} has exit code {code}")
    return False


@contextlib.contextmanager
def bystander():
    """A child that does nothing but keep what it inherited. Gives its pid."""
    if not (pid := os.fork()):
        _linger()
    try:
        yield pid
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _live(ending, uses, evidence):
    _try(uses, evidence)
    if ending == "os._exit":
        os._exit(EXIT_CODES[ending])
    elif ending == "sys.exit":
        sys.exit(EXIT_CODES[ending])
    elif ending == "raise":
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # for the traceback
        raise ValueError("the end of a fork")
    elif ending.startswith("SIG"):
        signal.raise_signal(signal.Signals[ending])
    elif ending in LINGERINGS:
        if ending == "daemon":
            os.setsid()
        _linger()


def _linger():
    while True:
        time.sleep(3600)


def _uses_of_handles(party, joins):
    """Each with whether a fork may do it."""
    host, (_, receiver) = this_host(), Channel.open()
    uses = {"wait on a port": (lambda: receiver.recv().get(), False)}
    if joins:
        uses["reach an actor"] = (lambda: copy.copy(party.sink).get(), True)
        uses["spawn"] = (lambda: host.spawn_procs(escalate=False).get(), True)
    return uses


def _try(uses, evidence):
    for name, (use, is_allowed) in uses.items():
        try:
            outcome = use()
        except Exception as error:
            outcome = error
        if is_allowed:  # what it reaches for may have been killed
            is_right = isinstance(outcome, SupervisionError) or not isinstance(outcome, Exception)
        else:
            is_right = isinstance(outcome, RuntimeError) and "fork" in str(outcome)
        if not is_right:
            evidence.complain(f"a fork's attempt to {name} gave {outcome!r}")

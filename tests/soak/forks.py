"""Children that try their parent's handles, and then end in each way that a process can."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time

from monarch.actor import Channel, this_host

STARTS = ("os.fork", "multiprocessing")
EXIT_CODES = {"return": 0, "os._exit": 5, "sys.exit": 6, "raise": 1, "SIGKILL": -9, "SIGTERM": -15}
# These wait to be killed, so they outlive their parent. A daemon also leaves its process group.
LINGERINGS = ("linger", "daemon")


def fork(start, ending, party, evidence):
    """True in a child of `os.fork` that is to end by returning from its parent's endpoint."""
    uses = _uses_of_handles(party)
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


def _uses_of_handles(party):
    host, (_, receiver) = this_host(), Channel.open()
    return {
        "call": lambda: party.sink.take.call_one(None).get(),
        "broadcast": lambda: party.sink.take.broadcast(None),
        "send to a port": lambda: party.port.send(None),
        "wait on a port": lambda: receiver.recv().get(),
        "spawn": host.spawn_procs,
    }


def _try(uses, evidence):
    for name, use in uses.items():
        try:
            outcome = use()
        except Exception as error:
            outcome = error
        if not (isinstance(outcome, RuntimeError) and "fork" in str(outcome)):
            evidence.complain(f"a fork's attempt to {name} gave {outcome!r}")

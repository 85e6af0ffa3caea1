"""The system's `ssh`."""

import random
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import Any, Final

from monarch._job_keeper import indented
from monarch.job._errors import JobError
from monarch.job._worker_job import checked_text

FAILED: Final = 255  # ssh's own exit status
# They follow the user's own options, and ssh heeds the first value that it is given.
_OPTIONS: Final = (
    "-T",
    "-oBatchMode=yes",
    "-oConnectTimeout=20",
    "-oServerAliveInterval=10",
    "-oRemoteCommand=none",
)
_DROPPED: Final = re.compile(r"(kex|ssh)_exchange_identification: |Exceeded MaxStartups")
_REFUSED: Final = re.compile(
    r"open failed: |Permission denied|verification failed|connect to host |Could not resolve"
)
_RETRY_S: Final = 30.0


def command(ssh_args: Sequence[str], host: str, *remote: str) -> list[str]:
    return ["ssh", *ssh_args, *_OPTIONS, "--", host, *remote]


def run(command: list[str], request: str, timeout_s: float) -> subprocess.CompletedProcess[str]:
    """Runs any command. If that is an ssh that is turned away, it is tried again."""
    options: dict[str, Any] = {"capture_output": True, "text": True, "errors": "replace"}
    try:
        for _ in attempts():
            done = subprocess.run(command, input=request, timeout=timeout_s, **options)
            if not was_turned_away(done.returncode, done.stderr):
                break
        return done
    except OSError as error:
        raise JobError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise JobError(f"no answer within {timeout_s:g} s") from None


def listens(ssh_args: Sequence[str], host: str, target: str) -> bool:
    """Whether a worker answers `host` at a HOST:PORT. JobError if there is no telling."""
    # Below this level, ssh does not say why it could not connect.
    done = run(command(["-oLogLevel=INFO", *ssh_args, "-W", target], host), "", _RETRY_S)
    if done.stdout or re.search(r"open failed: connect failed: Connection refused", done.stderr):
        return bool(done.stdout)
    raise JobError(f"ssh {host} ended with status {done.returncode}{indented(done.stderr)}")


def was_turned_away(status: int, errors: str) -> bool:
    """Whether a server hung up before it greeted us, as sshd does beyond its `MaxStartups`.

    Nothing has run then. A jump host that fails for another reason gives the same line, after its
    reason.
    """
    return status == FAILED and bool(_DROPPED.search(errors)) and not _REFUSED.search(errors)


def attempts() -> Iterator[None]:
    """At random and ever longer intervals, so that those who were turned away spread out."""
    deadline_s, pause_s = time.monotonic() + _RETRY_S, 0.5
    while time.monotonic() < deadline_s:
        yield
        time.sleep(random.SystemRandom().uniform(0, pause_s))
        pause_s = min(2 * pause_s, 4.0)


def checked_host(host: str) -> str:
    # ssh may hand a host's name to a shell, in a ProxyCommand.
    if not re.fullmatch(r"(?!-)[\w.@:%/\[\]+-]+", checked_text("a host for ssh", host)):
        raise ValueError(f"{host!r} is not a host for ssh, like 'gpu1' or 'me@10.0.0.1'")
    return host

"""Starts, checks and stops detached workers on the machine that runs it, and then exits.

One JSON request comes on standard input, so that neither the token nor any other string passes
through argv or a shell. The reply is a marked line, because a login shell may print lines too.
It lies outside `monarch.job` so that it starts without importing the runtime.
"""

import contextlib
import errno
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Final, TypedDict

REPLY_MARK: Final = "monarch-keeper-v1 "
CODE: Final = f"from {__name__} import main; main()"
START_TIMEOUT_S: Final = 120.0
_STOP_TIMEOUT_S: Final = 15.0
_POLL_S: Final = 0.02


class Worker(TypedDict):
    address: str
    pid: int
    started: str  # as the system has it, which tells the worker from a later owner of its pid
    log: str


def this_python(code: str) -> list[str]:
    """Runs `code` with this copy of Monarch, installed or not."""
    root = str(Path(__file__).parents[1])
    return [sys.executable, "-P", "-c", f"import sys; sys.path.append({root!r}); {code}"]


def tcp_address(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def tls_options(**files: str) -> list[str]:
    """For `monarch worker`, from `ca` and `private_key`."""
    return [f"--{key.replace('_', '-')}={os.path.expanduser(path)}" for key, path in files.items()]


def main() -> None:
    request = json.load(sys.stdin)
    actions: dict[str, Any] = {"start": _start, "check": _check, "stop": _stop}
    action = actions[request.pop("action")]
    try:
        reply = {"result": action(**request)}
    except (RuntimeError, OSError) as error:
        reply = {"error": str(error)}
    try:
        print(f"\n{REPLY_MARK}{json.dumps(reply)}", flush=True)
    except BrokenPipeError:  # ssh was interrupted, so nobody will know of new workers
        if action is _start:
            _stop(reply.get("result", []), keep_logs=request["log_dir"] is not None)
        raise


def _start(
    count: int,
    host: str | None,
    port: int,
    token: str,
    env: dict[str, str],
    log_dir: str | None,
    tls: dict[str, str] | None = None,
) -> list[Worker]:
    host = host or _address_that_ssh_reached()
    listen = "@".join(tcp_address(part, port) for part in host.split("@"))
    command = this_python("from monarch.cli import main; main(prog_name='monarch')")
    if log_dir is not None:
        log_dir = os.path.abspath(os.path.expanduser(log_dir))
        os.makedirs(log_dir, exist_ok=True)
    workers: list[Worker] = []
    try:
        for _ in range(count):
            descriptor, log = tempfile.mkstemp(".log", "monarch-worker-", log_dir)
            with open(descriptor, "ab") as output:
                process = subprocess.Popen(
                    [
                        *command,
                        "worker",
                        "--listen",
                        listen,
                        "--token-stdin",
                        *tls_options(**tls or {}),
                    ],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env=os.environ | env,
                    start_new_session=True,
                )
            started = _start_time(process.pid) or ""
            workers.append(Worker(address="", pid=process.pid, started=started, log=log))
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(os.fsencode(f"{token}\n"))
        deadline_s = time.monotonic() + START_TIMEOUT_S
        for worker in workers:
            worker["address"] = _announced_address(worker, deadline_s)
    except BaseException:
        _stop(workers, keep_logs=log_dir is not None)
        raise
    return workers


def _check(workers: list[Worker]) -> str | None:
    for worker in workers:
        if not _is_running(worker):
            return f"the worker at {worker['address']} has ended{indented(_output(worker))}"
    return None


def _stop(workers: list[Worker], keep_logs: bool) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        for worker in filter(_is_running, workers):
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker["pid"], number)
        deadline_s = time.monotonic() + _STOP_TIMEOUT_S
        while any(map(_is_running, workers)) and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)
    if not keep_logs:
        for worker in workers:
            Path(worker["log"]).unlink(missing_ok=True)


def _address_that_ssh_reached() -> str:
    """It needs no DNS, and the name that ssh was given may be an alias."""
    words = os.environ.get("SSH_CONNECTION", "").split()
    if len(words) != 4 or words[2] == "UNKNOWN":
        raise RuntimeError("its sshd does not say at which address it was reached: set addresses=")
    return words[2]


def _announced_address(worker: Worker, deadline_s: float) -> str:
    while not (found := re.search(r"monarch worker listening at (\S+)\n", _output(worker))):
        if not _is_running(worker):
            output = _output(worker)
            if os.strerror(errno.EADDRNOTAVAIL) in output:
                output += (
                    "(in addresses=, write an address that only leads here as OUTSIDE@0.0.0.0)"
                )
            raise RuntimeError(f"a worker ended as it started:{indented(output)}")
        if time.monotonic() > deadline_s:
            raise RuntimeError(
                f"a worker did not listen within {START_TIMEOUT_S:g} s{indented(_output(worker))}"
            )
        time.sleep(_POLL_S)
    return found[1]


def _output(worker: Worker) -> str:
    return end_of(worker["log"])


def indented(output: str) -> str:
    """The end of a program's output, to follow a message."""
    return "".join(f"\n  {line}" for line in output.strip().splitlines()[-20:])


def end_of(log: str) -> str:
    try:
        with open(log, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - (1 << 16)))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _is_running(worker: Worker) -> bool:
    return _start_time(worker["pid"]) == worker["started"]


def _start_time(pid: int) -> str | None:
    """None if the process has ended, reaped or not."""
    if sys.platform == "linux":
        try:
            state, *rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            return None
        return None if state == b"Z" else rest[18].decode()
    command = ["/bin/ps", "-o", "state=,lstart=", "-p", str(pid)]
    words = subprocess.run(command, capture_output=True, text=True, env={}).stdout.split()
    return None if not words or words[0].startswith("Z") else " ".join(words[1:])

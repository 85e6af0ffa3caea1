"""The worker that a torchrun rank starts for its machine, and that ends with that rank."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from typing import Final

from monarch import _job_keeper as keeper
from monarch.actor import _backend_choice
from monarch.actor._workers import Worker
from monarch.job._errors import JobError

# These tell of the rank. A proc that found them would take itself for it, or wait for its store.
_RANKS_VARIABLES: Final = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
)
_POLL_S: Final = 0.1


def start(listen: str, tls: dict[str, str]) -> str:
    """Returns its address."""
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rw") as conversation:
        with theirs:
            worker = subprocess.Popen(
                keeper.this_python(f"from {__name__} import main; main({theirs.fileno()})"),
                env={k: v for k, v in os.environ.items() if not _RANKS_VARIABLES.fullmatch(k)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the script, which then stops its procs
            )
        threading.Thread(target=worker.wait, daemon=True).start()
        ours.settimeout(keeper.START_TIMEOUT_S)
        try:
            print(json.dumps([os.getpid(), listen, tls]), file=conversation, flush=True)
            address, error = json.loads(conversation.readline())
        except (OSError, ValueError):
            worker.kill()
            address, error = None, "it ended or hung as it started"
    if error:
        raise JobError(f"cannot start a worker on {socket.gethostname()}: {error}")
    return str(address)


def main(descriptor: int) -> None:
    with socket.socket(fileno=descriptor) as sock, sock.makefile("rw") as conversation:
        rank, listen, tls = json.loads(conversation.readline())
        try:
            worker = Worker(listen, tls.get("ca"), tls.get("private_key"))
        except (OSError, ValueError) as error:
            print(json.dumps([None, str(error)]), file=conversation)
            sys.exit(1)
        print(json.dumps([worker.address, None]), file=conversation)
    worker.pass_notices_on()
    # A pipe would not tell of the rank's end while one of its forks lived.
    while os.getppid() == rank:
        with contextlib.suppress(TimeoutError):
            return worker.ended.get(_POLL_S)
    return worker.end().get()


def where_to_listen(transport: str, port: int, master: str | None) -> str:
    """`master` is a machine that every rank reaches, or None if they are all on this one."""
    if transport == "ipc":
        return _backend_choice.private_address()
    if master is None:
        return keeper.tcp_address("127.0.0.1", port)
    return _backend_choice.address_facing(master, port)

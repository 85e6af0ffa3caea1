"""What every node of a job shares."""

import os
import secrets
from typing import NamedTuple


class Credentials(NamedTuple):
    name: str
    token: bytes
    controller_pid: int  # on a worker, the worker's: the ancestor of this machine's procs
    tls: tuple[str, str] | None = None  # this machine's files

    @staticmethod
    def new(tls: tuple[str, str] | None = None) -> "Credentials":
        return Credentials(
            f"real job {secrets.token_hex(4)}", secrets.token_bytes(32), os.getpid(), tls
        )

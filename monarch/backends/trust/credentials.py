"""What every node of a job shares."""

import os
import secrets
from typing import NamedTuple

from monarch.runtime import ids


class Credentials(NamedTuple):
    name: str
    token: bytes
    controller_pid: int  # on a worker, the worker's: the ancestor of this machine's procs
    tls: tuple[str, str] | None = None  # this machine's files
    controller: str = ""  # empty until the job's first host has an id

    @staticmethod
    def new(tls: tuple[str, str] | None = None) -> "Credentials":
        return Credentials(
            f"{ids.REAL_JOB} {secrets.token_hex(4)}", secrets.token_bytes(32), os.getpid(), tls
        )

    def started_on(self, host: str) -> "Credentials":
        return self._replace(controller=self.controller or ids.client_of(host))

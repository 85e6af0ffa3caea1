"""Jobs on this machine."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from monarch import _job_keeper as keeper
from monarch._public import public
from monarch.actor import enable_transport, this_host
from monarch.job import _record
from monarch.job._detached import DetachedJob
from monarch.job._job import JobState, JobTrait
from monarch.job._worker_job import (
    checked_env,
    checked_names,
    checked_sizes,
    checked_text,
    checked_tls,
    checked_words,
    refuse_client_script,
    tls_here,
)


@public("monarch.job")
@dataclasses.dataclass(eq=False)
class LocalJob(JobTrait):
    """A job that starts nothing, and whose every mesh is `this_host()`.

    Args:
        hosts: The names of the meshes.
        ca: For TLS, a PEM file with the certificate of the authority.
        private_key: For TLS, a PEM file with a key and then its certificate.
    """

    hosts: Sequence[str] = ("hosts",)
    ca: str | None = _record.added()
    private_key: str | None = _record.added()

    _allocation = None

    def __post_init__(self) -> None:
        self.hosts = checked_names(checked_words("hosts", self.hosts))
        self.ca, self.private_key = checked_tls(self.ca, self.private_key)

    def can_run(self, spec: JobTrait) -> bool:
        """Returns False for any `spec`, since this job holds nothing that is worth reusing."""
        return False  # it holds nothing that is worth reusing

    def _why_not(self, spec: JobTrait) -> None:
        return None

    def _create(self, client_script: str | None) -> None:
        refuse_client_script(self, client_script)

    def _state(self) -> JobState:
        if tls := tls_here(self.ca, self.private_key):
            enable_transport("tcp", **tls)
        return self._simulated_state()

    def _simulated_state(self) -> JobState:
        return JobState({name: this_host() for name in self.hosts})

    def _kill(self) -> None:
        pass

    def _restore(self, allocation: Any) -> None:
        if allocation is not None:
            raise ValueError("a local job has no allocation")


@public("monarch.job")
@dataclasses.dataclass(eq=False)
class ProcessJob(DetachedJob):
    """A job whose hosts are worker processes on this machine, which outlive the script.

    They listen only on loopback.

    Args:
        meshes: The number of hosts in each mesh, by name, such as `{"trainers": 4}`.
        env: Variables to add to the environment of the workers, and so of their procs.
        log_dir: A folder in which to keep the workers' output. By default it goes to temporary
            files, which `kill()` removes.
        ca: For TLS, a PEM file with the certificate of the authority.
        private_key: For TLS, a PEM file with a key and then its certificate.
    """

    meshes: Mapping[str, int]
    env: Mapping[str, str] | None = None
    log_dir: str | None = dataclasses.field(default=None, kw_only=True)
    ca: str | None = _record.added()
    private_key: str | None = _record.added()

    def __post_init__(self) -> None:
        self.meshes = checked_sizes(self.meshes)
        self.env = checked_env(self.env)
        self.log_dir = None if self.log_dir is None else checked_text("log_dir", self.log_dir)
        self.ca, self.private_key = checked_tls(self.ca, self.private_key)

    def _sizes(self) -> dict[str, int]:
        return dict(self.meshes)

    def _machines(self) -> list[str]:
        return ["localhost"] * sum(self.meshes.values())

    def _keeper_command(self, machine: str) -> list[str]:
        return keeper.this_python(keeper.CODE)

    def _listen_at(self, machine: str) -> tuple[str, int]:
        return "127.0.0.1", 0

    def _remedy(self, status: int) -> str:
        return ""


_record.KINDS.update(local=LocalJob, process=ProcessJob)

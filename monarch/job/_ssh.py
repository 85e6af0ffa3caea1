"""Workers on machines that the system's `ssh` can reach."""

import dataclasses
import re
import shlex
import sys
from collections.abc import Mapping, Sequence

from monarch import _job_keeper as keeper
from monarch._public import public
from monarch.job import _record
from monarch.job import _ssh_tools as ssh
from monarch.job._detached import DetachedJob
from monarch.job._tunnel import Route, TunnellingJob
from monarch.job._worker_job import (
    checked_env,
    checked_names,
    checked_number,
    checked_text,
    checked_tls,
    checked_words,
)


@public("monarch.job")
@dataclasses.dataclass(eq=False)
class SSHJob(DetachedJob, TunnellingJob):
    """A job that starts a worker on each of some machines through `ssh`, which must be able to log
    in without asking anything.

    Args:
        meshes: The hosts of each mesh as `ssh` names them, such as
            `{"trainers": ["gpu1", "me@gpu2"]}`.
        python_exe: A Python on the hosts that has Monarch; by default, the path of this one.
        ssh_args: More words for `ssh`, such as `["-p", "2222"]`.
        monarch_port: The port at which each worker listens. 0 takes any free one.
        addresses: For some hosts, the name or IP address to listen on. By default a worker listens
            where `ssh` reached it. "OUTSIDE@INSIDE" is for a machine that others reach at an
            address that is not its own, as in "203.0.113.5@0.0.0.0".
        env: Variables to add to the environment of the workers, and so of their procs.
        log_dir: A folder in which to keep the workers' output. By default it goes to temporary
            files, which `kill()` removes.
        ca: For TLS, a PEM file with the certificate of the authority. Every host has it at
            that path too.
        private_key: For TLS, a PEM file with a key and then its certificate, likewise.
        out_of_cluster: Whether all traffic with the hosts goes through an `ssh` tunnel, which is
            reopened if it drops. The hosts then need not be able to connect to this machine.
        attach_to: The address of a gateway of your own, such as a forwarded port of any one of the
            workers. See `monarch.actor.attach`.
    """

    meshes: Mapping[str, Sequence[str]]
    _: dataclasses.KW_ONLY
    python_exe: str | None = None
    ssh_args: Sequence[str] = ()
    monarch_port: int = 0
    addresses: Mapping[str, str] | None = None
    env: Mapping[str, str] | None = None
    log_dir: str | None = None
    ca: str | None = _record.added()
    private_key: str | None = _record.added()
    out_of_cluster: bool = _record.added(False)
    attach_to: str | None = _record.added()

    _NOT_COMPARED = ("out_of_cluster", "attach_to")

    def __post_init__(self) -> None:
        if not isinstance(self.meshes, Mapping):
            raise TypeError(f"meshes maps names to lists of hosts: {self.meshes!r}")
        self.meshes = {name: _hosts(name, self.meshes[name]) for name in checked_names(self.meshes)}
        self.python_exe = checked_text("python_exe", self.python_exe or sys.executable)
        self.ssh_args = checked_words("ssh_args", self.ssh_args)
        checked_number("monarch_port", self.monarch_port, least=0, most=65535)
        self.addresses = dict(self.addresses or {})
        for host, address in self.addresses.items():
            if host not in self._machines():
                raise ValueError(f"addresses names {host!r}, which is in no mesh")
            if not re.fullmatch(
                r"([\w.:%-]+@)?[\w.:%-]+", checked_text(f"the address of {host}", address)
            ):
                raise ValueError(
                    f"the address of {host} must be a name or an IP, or OUTSIDE@INSIDE: {address!r}"
                )
        self.env = checked_env(self.env)
        self.log_dir = None if self.log_dir is None else checked_text("log_dir", self.log_dir)
        self.ca, self.private_key = checked_tls(self.ca, self.private_key)
        self._check_way_in()

    def _sizes(self) -> dict[str, int]:
        return {name: len(hosts) for name, hosts in self.meshes.items()}

    def _machines(self) -> list[str]:
        return [host for hosts in self.meshes.values() for host in hosts]

    def _keeper_command(self, machine: str) -> list[str]:
        # Quoting leaves "~" unexpanded, but the command starts in the home folder.
        python = re.sub("^~/", "./", str(self.python_exe))
        remote = shlex.join([python, "-P", "-c", keeper.CODE])
        return ssh.command(self.ssh_args, machine, remote)

    def _routes(self) -> list[Route]:
        return list(map(Route, self._machines(), self._addresses()))

    def _listen_at(self, machine: str) -> tuple[str | None, int]:
        return (self.addresses or {}).get(machine), self.monarch_port

    def _remedy(self, status: int) -> str:
        if status == ssh.FAILED:
            return "\n  (ssh must be able to log in without asking anything)"
        return f"\n  (python_exe, now {self.python_exe!r}, must be a Python there that has Monarch)"


def _hosts(mesh: str, hosts: Sequence[str]) -> list[str]:
    hosts = checked_words(f"the hosts of mesh {mesh!r}", hosts)
    if not hosts:
        raise ValueError(f"mesh {mesh!r} has no hosts")
    return [ssh.checked_host(host) for host in hosts]


_record.KINDS.update(ssh=SSHJob)

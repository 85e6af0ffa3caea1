"""How a process that Monarch did not start finds its way into a job, and joins it."""

import contextlib
import os
from collections.abc import Iterable
from itertools import islice
from typing import Final

from monarch.backends.control import running_jobs
from monarch.backends.net import addresses, admission
from monarch.backends.node import RealBackend
from monarch.backends.programs.controller_process import ControllerProcess
from monarch.backends.trust import TOKEN_VARIABLE, Credentials, Rejected, join_key
from monarch.runtime import ids
from monarch.runtime.proc import Proc, context
from monarch.runtime.proc.pickling import outside_procs

_HOSTS_ASKED_MAX: Final = 4

Tls = tuple[str, str] | None


def join(home: Proc | context.Unjoined, tls: Tls) -> ControllerProcess:
    """`home` is a fork's copy of its parent's proc, or stands for a job that a handle names."""
    if isinstance(home, context.Unjoined):
        credentials, bind = _be_admitted(home.job, list(home.hosts), tls)
        is_child = outside_procs and outside_procs[0].controller == credentials.controller
        return ControllerProcess(bind, credentials, outside_procs[0] if is_child else None)
    if not isinstance(home.backend, RealBackend):
        raise RuntimeError(
            "this process is a fork, such as a DataLoader's worker, and so has left the simulation."
            " On real processes it could use its parent's meshes and ports. In a Simulation, use"
            " them in the parent, as with num_workers=0"
        )
    credentials, bind = home.backend.invitation
    scripts, machine = home.serializer.scripts, home.backend.machine or ""
    return ControllerProcess(addresses.beside(bind), credentials, scripts, machine)


def _be_admitted(job: str, hosts: list[str], tls: Tls) -> tuple[Credentials, str]:
    """With the address at which to listen."""
    try:
        credentials, bind = _by_its_record(job) or _by_its_hosts(job, hosts)
    except (OSError, ValueError) as error:
        raise ConnectionError(f"this process cannot join {job}: {error}") from None
    if credentials.tls and not (tls or all(map(os.path.exists, credentials.tls))):
        raise ConnectionError(
            f"this process cannot join {job}, which uses TLS, without a certificate."
            ' First call enable_transport("tcp", ca=..., private_key=...)'
        )
    return credentials._replace(
        controller_pid=os.getpid(), tls=credentials.tls and (tls or credentials.tls)
    ), bind


def _by_its_record(job: str) -> tuple[Credentials, str] | None:
    for running in running_jobs():
        if running.name == job:
            # A container may share the folder of records, and not the loopback that they name.
            with contextlib.suppress(ConnectionRefusedError, FileNotFoundError, Rejected):
                credentials, bind = admission.ask(running.address, bytes.fromhex(running.key))
                return credentials, addresses.beside(bind)
    return None


def _by_its_hosts(job: str, hosts: Iterable[str]) -> tuple[Credentials, str]:
    not_here = "it is not one of this user's running jobs on this machine"
    needs_token = (
        f"Any other process needs the token of the job's user, in {TOKEN_VARIABLE} or"
        " ~/.monarch/token"
    )
    try:
        key = join_key(job)
    except OSError:
        raise ConnectionError(f"{not_here}. {needs_token}, and this one has none") from None
    agents = [ids.host_address(host) for host in hosts]
    problem = "no host of it is known"
    try:
        for agent in agents:
            if admitted := admission.ask_next_door(agent, key):
                return admitted.credentials, addresses.beside(agent)
        for agent in islice(agents, _HOSTS_ASKED_MAX):
            if ids.split_gateway(agent)[1]:
                problem = "behind a gateway, only a machine that has a worker of it can join"
                continue
            try:
                credentials = admission.ask(agent, key).credentials
            except OSError as error:
                problem = f"{agent} does not answer ({error.strerror or error}). It may have ended"
            else:
                facing = addresses.facing([ids.split_gateway(agent)[0]])
                return credentials, facing or addresses.LOOPBACK
    except Rejected:
        raise ConnectionError(
            f"{not_here}, and it has ended or refuses this token. {needs_token}"
        ) from None
    raise ConnectionError(f"{not_here}, and {problem}")

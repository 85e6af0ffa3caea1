"""Picks the backend: which job a new mesh belongs to. Nothing else imports a backend."""

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Final

from monarch.runtime import ids
from monarch.runtime.nodes import Controller
from monarch.runtime.proc import Future, Instance, Proc, context, resolved
from monarch.runtime.settings import ChannelTransport, parse_seconds, settings
from monarch.runtime.util import open_files, uninterrupted

if TYPE_CHECKING:
    from monarch.backends.programs import ControllerProcess
    from monarch.backends.workers import WorkerServer

File = str | os.PathLike[str]
_BY_HOSTNAME: Final = ChannelTransport.TcpWithHostname.value
_TCP: Final = ("tcp", _BY_HOSTNAME)
NO_TLS: Final = "trust_all_connections"

_starting = threading.Lock()
_process: "ControllerProcess | None" = None
_transport: str | None = None
_transport_in_use = "tcp"  # by `_process`
_tls: tuple[str, str] | None = None
_ambient_controller: weakref.ref[Instance] | None = None  # set if it made the newest mesh


def for_meshes(workers: Sequence[str] = (), tls: tuple[str, str] | None = None) -> Instance:
    """Whoever is running. If that is nothing yet, a real controller that suits those workers."""
    global _ambient_controller
    running = _able_to_send(context.running() or _start_controller(workers, tls))
    if _is_real_controller(running):
        _ambient_controller = None
        wanted = settings.default_transport
        if wanted is not None and not _transport and not _is_same(wanted, _transport_in_use):
            warnings.warn(
                f"default_transport has no effect on this job, which already uses"
                f" {_transport_in_use!r}; set it before making any mesh",
                stacklevel=3,
            )
    return running


def _is_same(transport: str, other: str) -> bool:
    return transport == other or (transport in _TCP and other in _TCP)


def latest() -> Instance:
    """`current()`, for something that is about to send or be owned."""
    return _able_to_send(current())


def _able_to_send(running: Instance) -> Instance:
    return context.joined(running.proc) if running.proc.is_inherited else running


def current() -> Instance:
    """Whoever is running; where that may be two controllers, the one that made the newest mesh."""
    running = context.running()
    ambient = _ambient_controller and _ambient_controller()
    if ambient and ambient.ending is None and (running is None or _is_real_controller(running)):
        return ambient
    return running or _start_controller()


def simulated() -> Instance:
    from monarch import sim

    global _ambient_controller
    running = context.running()
    if running is not None and simulating() and running.proc.id != running.proc.controller:
        return running
    controller = sim.current()._controller
    if running is not None and running.proc.job == controller.proc.job:
        return running
    _ambient_controller = weakref.ref(controller)
    return controller


def _is_real_controller(instance: Instance) -> bool:
    return _process is not None and instance is _process.controller


def simulating() -> bool:
    running = context.running()
    return running is not None and type(running.proc.backend).__module__.startswith("monarch.sim")


def is_in_process(host: str) -> bool:
    from monarch.backends.hosts import IN_PROCESS_PREFIX

    return ids.host_name(host).startswith(IN_PROCESS_PREFIX)


def enable_transport(
    transport: str | ChannelTransport, *, ca: File | None = None, private_key: File | None = None
) -> None:
    """Chooses where the controller and its procs listen for connections. Call it before making any
    mesh.

    Args:
        transport: "tcp", "ipc" (Unix sockets), a `ChannelTransport`, or an address such as
            "tcp://10.0.0.1:0". "tcp" is loopback, or the interface that reaches the workers if the
            job begins with `attach_to_workers`.
        ca: For TLS, a PEM file with the certificate of the authority. None or
            "trust_all_connections" means no TLS.
        private_key: For TLS, a PEM file with a key and then its certificate.

    Raises:
        ValueError: The address is malformed, or only one of the TLS files is given.
        RuntimeError: The job already has another transport, or other TLS files.
    """
    global _transport, _tls
    name = transport.value if isinstance(transport, ChannelTransport) else transport
    if not isinstance(name, str):
        raise TypeError(f"a transport is a string or a ChannelTransport, not {name!r}")
    if name not in (*_TCP, "ipc"):
        dialled_address(name)
    files = tls_files(ca, private_key)
    in_use = _transport or (_transport_in_use if _process else name)
    if not _is_same(name, in_use):
        raise RuntimeError(f"cannot change to transport {name!r}: {in_use!r} is already in use")
    if files and files != _tls and (_process or _tls):
        raise RuntimeError("cannot change this job's TLS files: give them before making any mesh")
    _transport, _tls = in_use if name == "tcp" else name, files or _tls


def dialled_address(address: str) -> str:
    """The advertised part. ValueError unless each part is an address."""
    from monarch.backends.net import addresses

    for part in addresses.split(address):
        addresses.parse(part)
    return addresses.split(address)[0]


def socket_address(address: str) -> tuple[int, Any]:
    """Its family, and what to connect to."""
    from monarch.backends.net import addresses

    return addresses.parse(address)


def private_address() -> str:
    """A fresh one to listen at, which only this machine reaches."""
    from monarch.backends.net import addresses

    return addresses.fresh_ipc()


def address_facing(machine: str, port: int) -> str:
    """Where to listen for those that reach `machine`, which may be this one."""
    from monarch.backends.net import addresses

    named = addresses.tcp(machine, port)
    if facing := addresses.facing([named]):
        return addresses.tcp(addresses.host(facing), port)
    everywhere = addresses.tcp("0.0.0.0", port)
    return everywhere if addresses.is_private_to_machine(named) else f"{named}@{everywhere}"


def tls_files(ca: File | None, private_key: File | None) -> tuple[str, str] | None:
    if ca is None or ca == NO_TLS:
        if private_key is not None:
            raise ValueError("private_key is for TLS, which also needs ca, a certificate file")
        return None
    if private_key is None:
        raise ValueError(
            f"ca={ca!r} asks for TLS, which also needs private_key, a file with a key and its"
            f" certificate. For no TLS, leave ca out or pass {NO_TLS!r}"
        )
    if isinstance(ca, bytes) or isinstance(private_key, bytes):
        raise TypeError("ca and private_key are the paths of PEM files, not their contents")
    from monarch.backends.trust import Contexts

    files = (os.path.abspath(ca), os.path.abspath(private_key))
    Contexts(files)
    return files


def user_token_text() -> str:
    from monarch.backends.trust import token

    return token.user_token_text()


@open_files.explained()
def start_worker(
    address: str, tls: tuple[str, str] | None, token_text: str | None, on_ended: Callable[[], None]
) -> "WorkerServer":
    from monarch.backends.trust import token
    from monarch.backends.workers import WorkerServer

    if token_text is None:
        return WorkerServer(address, token.user_token(), tls, on_ended)
    return WorkerServer(address, token.token_from_text(token_text, "stdin"), tls, on_ended)


def shutdown_context(host_timeout: float | None = None) -> Future[None]:
    """Stops every actor, proc and host that this controller started.

    It runs by itself when the script exits. Attached workers keep serving, and a mesh that is made
    afterwards starts a new job.

    Args:
        host_timeout: The seconds after which what still runs is killed. The default is the
            `stop_timeout` setting.

    Returns:
        A Future that resolves when everything has stopped.

    Raises:
        RuntimeError: It was called in an actor or a worker, and not in the controller.
    """
    global _process
    budget_s = settings.stop_timeout if host_timeout is None else parse_seconds(host_timeout)
    running = context.running()
    if running is not None and not isinstance(running, Controller):
        raise RuntimeError("shutdown_context() is for the controller, not for an actor or a worker")
    with _starting:
        if _process is None or running is not _process.controller:
            if running is not None:
                return running.shut_down(budget_s)
            return resolved(context.threads(), None)
        process, _process = _process, None
        context.default_roots.remove(process.controller)
    return process.shut_down(budget_s)


@open_files.explained()
@uninterrupted
def _start_controller(workers: Sequence[str] = (), tls: tuple[str, str] | None = None) -> Instance:
    from monarch.backends.programs import ControllerProcess
    from monarch.backends.trust import Credentials

    global _process
    # What this process makes is most likely for the actors whose handle it was given.
    for home in [] if workers else list(context.unjoined.values())[-1:]:
        with contextlib.suppress(ConnectionError):
            return context.joined(home)
    with _starting:
        if _process is None:
            _process = ControllerProcess(_where_to_listen(workers), Credentials.new(_tls or tls))
            context.default_roots.insert(0, _process.controller)
        return _process.controller


@open_files.explained()
@uninterrupted
def _join(home: Proc | context.Unjoined) -> Instance:
    from monarch.backends.programs import join

    global _process
    with _starting:
        root = context.job_roots.get(home.job)
        if root is not None and not (root.proc.is_inherited or root.ending):
            return root  # another thread was first
        process = join(home, _tls)
        if (running := context.instance_var.get()) is not None and running.proc.is_inherited:
            context.instance_var.set(None)
        if _process is None and not context.default_roots:
            _process = process
            context.default_roots.append(process.controller)
        return process.controller


context.join = _join


def _where_to_listen(workers: Sequence[str]) -> str:
    from monarch.backends.net import addresses

    global _transport_in_use
    _transport_in_use = transport = _transport or settings.default_transport or "tcp"
    if transport == "ipc":
        return addresses.fresh_ipc()
    if transport not in _TCP:
        dialled_address(transport)
        return transport
    named = addresses.by_hostname() if transport == _BY_HOSTNAME else None
    return named or addresses.facing(workers) or addresses.LOOPBACK


def _leave_job() -> None:
    """A forked child has none of the job's threads, so it may only start a job of its own."""
    global _process, _starting
    _process, _starting = None, threading.Lock()
    context.default_roots.clear()


os.register_at_fork(after_in_child=_leave_job)

"""Picks the backend: which job a new mesh belongs to. Nothing else imports a backend."""

import enum
import os
import threading
import weakref
from typing import TYPE_CHECKING

from monarch.runtime import context
from monarch.runtime.client import Client
from monarch.runtime.future import Future, resolved
from monarch.runtime.instance import Instance
from monarch.runtime.settings import settings

if TYPE_CHECKING:
    from monarch.backends.controller import Controller


class ChannelTransport(enum.Enum):
    TcpWithHostname = "tcp"
    TcpWithLocalhost = "tcp"  # noqa: PIE796
    Unix = "ipc"


_starting = threading.Lock()
_controller: "Controller | None" = None
_transport: str | None = None
_ambient_controller: weakref.ref[Instance] | None = None  # set if it made the newest mesh


def for_meshes() -> Instance:
    """Whoever is running, which makes this process a real controller if it is nothing yet."""
    global _ambient_controller
    running = context.running() or _start_controller()
    if _is_real_controller(running):
        _ambient_controller = None
    return running


def latest() -> Instance:
    """Whoever is running; where that may be two controllers, the one that made the newest mesh."""
    running = context.running()
    ambient = _ambient_controller and _ambient_controller()
    if ambient and ambient.ending is None and (running is None or _is_real_controller(running)):
        return ambient
    return running or _start_controller()


def simulated() -> Instance:
    from monarch import sim

    global _ambient_controller
    controller = sim.current()._controller
    running = context.running()
    if running is not None and running.proc.job == controller.proc.job:
        return running
    _ambient_controller = weakref.ref(controller)
    return controller


def _is_real_controller(instance: Instance) -> bool:
    return _controller is not None and instance is _controller.client


def enable_transport(transport: str | ChannelTransport) -> None:
    """Chooses how this job listens: "tcp" (loopback), "ipc", or an address. Call it first."""
    from monarch.backends import addresses

    global _transport
    name = transport.value if isinstance(transport, ChannelTransport) else transport
    if not isinstance(name, str):
        raise TypeError(f"a transport is a string or a ChannelTransport, not {name!r}")
    if name not in ("tcp", "ipc"):
        for address in addresses.split(name):
            addresses.parse(address)
    in_use = _transport or ("tcp" if _controller else name)
    if name != in_use:
        raise RuntimeError(f"cannot change to transport {name!r}: {in_use!r} is already in use")
    _transport = name


def shutdown_context() -> Future[None]:
    """Stops all that this controller started. It runs at exit; a later mesh starts a new job."""
    global _controller
    running = context.running()
    if running is not None and not isinstance(running, Client):
        raise RuntimeError("shutdown_context() is for the controller, not for an actor or a worker")
    with _starting:
        if _controller is None or running is not _controller.client:
            if running is not None:
                return running.shut_down(settings.stop_timeout)
            return resolved(context.threads(), None)
        controller, _controller = _controller, None
        context.default_roots.remove(controller.client)
    return controller.shut_down(settings.stop_timeout)


def _start_controller() -> Instance:
    from monarch.backends import addresses
    from monarch.backends.controller import Controller

    global _controller
    with _starting:
        if _controller is None:
            named = {"tcp": addresses.LOOPBACK, "ipc": addresses.fresh_ipc()}
            _controller = Controller(named.get(_transport or "tcp") or str(_transport))
            context.default_roots.insert(0, _controller.client)
        return _controller.client


def _leave_job() -> None:
    """A forked child has none of the job's threads, so it may only start a job of its own."""
    global _controller, _starting
    _controller, _starting = None, threading.Lock()
    context.default_roots.clear()


os.register_at_fork(after_in_child=_leave_job)

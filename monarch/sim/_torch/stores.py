"""`TCPStore` on the simulated network. The data lives in the proc that serves it."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from monarch.sim._backend import SimProc
from monarch.sim._channel import Stays, in_controllers_process
from monarch.sim._stand_ins.process import host_named
from monarch.sim._torch.work import STORE_TIMEOUT, Waiters, refuse_to_wait_under_cpp
from monarch.sim._world import World


class Server(Stays):
    def __init__(self, proc: SimProc) -> None:
        self.proc = proc
        self._values: dict[str, bytes] = {}
        self.clients = 0
        self.in_use = True  # until its default group is destroyed

    def get(self, key: str, default: bytes = b"") -> bytes:
        return self._values.get(key, default)

    def put(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def delete(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def has(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def count(self) -> int:
        return len(self._values)


class Servers(Stays):
    def __init__(self, world: World) -> None:
        self.by_port: dict[int, list[Server]] = {}
        self.waiting: dict[Waiters, Callable[[], bool]] = {}
        world.fabric.watches[self] = None

    def review(self) -> None:
        for waiters, is_over in list(self.waiting.items()):
            if is_over():
                waiters.wake()

    def wake_when(self, waiters: Waiters, is_over: Callable[[], bool] | None) -> None:
        if is_over is None:
            del self.waiting[waiters]
        else:
            self.waiting[waiters] = is_over

    def free_port(self) -> int:
        return max([*self.by_port, 40_000]) + 1

    def serve(self, proc: SimProc, port: int, multi_tenant: bool) -> Server:
        servers = self.by_port[port] = [s for s in self.by_port.get(port, []) if not s.proc.dead]
        for server in [server for server in servers if server.proc.host is proc.host]:
            if server.proc is proc and (multi_tenant or not server.in_use):
                server.in_use = True
                return server
            if server.in_use:
                raise dist.DistNetworkError(
                    f"The server socket has failed to listen on port {port}: address already in"
                    f" use (EADDRINUSE), by {server.proc.name}"
                )
            servers.remove(server)
        servers.append(Server(proc))
        proc.on_death[self.review] = None
        return servers[-1]

    def find(self, proc: SimProc, host_name: str, port: int) -> Server | None:
        """Any name but a simulated host's means this machine, which all the hosts are on."""
        named = host_named(proc.world, host_name)
        live = [s for s in self.by_port.get(port, []) if s.in_use and not s.proc.dead]
        there = [server for server in live if server.proc.host is (named or proc.host)]
        return next(iter(there if named else there or live[::-1]), None)


@in_controllers_process
def _servers_of(proc: SimProc) -> Servers:
    proc.world.stores = proc.world.stores or Servers(proc.world)
    return proc.world.stores


class SimStore(dist.Store):  # type: ignore[misc]
    is_for_init = False
    _is_connected = False

    def __init__(
        self,
        proc: SimProc,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: timedelta = STORE_TIMEOUT,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        master_listen_fd: int | None = None,
        use_libuv: bool = True,
    ) -> None:
        super().__init__()
        self.set_timeout(timeout)
        self._proc = proc
        servers = self._servers = _servers_of(proc)
        if is_master and not port:
            port = servers.free_port()
        self.host, self.port = host_name, port
        if is_master:
            self.server = servers.serve(proc, port, multi_tenant)
        else:
            self._wait(
                lambda: servers.find(proc, host_name, port) is not None,
                f"a store to be served on {host_name}",
                dist.DistNetworkError,
            )
            self.server = servers.find(proc, host_name, port)  # type: ignore[assignment]
            self._reach()
        self.server.clients += 1
        servers.review()
        if is_master and wait_for_workers and world_size:
            if (sample := proc.world.sample) is not None:
                world_size = min(world_size, len(sample.live))
            self._reach(
                lambda: self.server.clients >= world_size, _Joiners(self.server, world_size)
            )
        self._is_connected = True

    def set(self, key: str, value: str | bytes) -> None:
        self._reach()
        self._put(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.server.get(key)

    def add(self, key: str, amount: int) -> int:
        total = int(self._reach().get(key, b"0")) + amount
        self._put(key, str(total))
        return total

    def append(self, key: str, value: str | bytes) -> None:
        self._put(key, self._reach().get(key, b"") + _bytes(value))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        values = self._reach()
        if values.get(key, b"") == _bytes(expected):
            self._put(key, desired)
        return values.get(key, _bytes(expected))

    def delete_key(self, key: str) -> bool:
        return self._reach().delete(key)

    def check(self, keys: Sequence[str]) -> bool:
        return self._reach().has(list(keys))

    def num_keys(self) -> int:
        return self._reach().count()

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._reach(lambda: self.server.has(list(keys)), f"keys {keys} in a store", timeout)

    def _put(self, key: str, value: str | bytes) -> None:
        self.server.put(key, _bytes(value))
        self._servers.review()

    def _reach(
        self,
        until: Callable[[], bool] = lambda: True,
        reason: object = "the store to answer",
        timeout: timedelta | None = None,
    ) -> Server:
        proc, owner = self._proc, self.server.proc
        passes = proc.world.fabric.passes

        def has_news() -> bool:
            is_in_touch = passes(proc.host, owner.host) and passes(owner.host, proc.host)
            return is_in_touch and (owner.dead or (not owner.freezes and until()))

        if not (proc.on_greenlets and self._is_connected):
            proc.sleep(max(proc.world.link_time(0, 2, proc.host is owner.host), 1e-6), reason)
            self._wait(has_news, reason, dist.DistStoreError, timeout)
        elif not has_news():  # a PrefixStore may be the caller
            refuse_to_wait_under_cpp(reason)
        if owner.dead:
            raise dist.DistNetworkError(f"Connection reset by peer: the store's {owner.name} died")
        return self.server

    def _wait(
        self,
        until: Callable[[], bool],
        reason: object,
        error: Any,
        timeout: timedelta | None = None,
    ) -> None:
        waiters, timeout = Waiters(self._proc), timeout or self.timeout
        self._servers.wake_when(waiters, until)
        try:
            if not waiters.wait(until, timeout, reason):
                raise error(f"Timed out after {timeout.total_seconds():g} s waiting for {reason}")
        finally:
            self._servers.wake_when(waiters, None)


class _Joiners:
    def __init__(self, server: Server, world_size: int) -> None:
        self._server, self._world_size = server, world_size

    def __str__(self) -> str:
        return f"ranks to join its store: {self._server.clients} of {self._world_size} have"


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)

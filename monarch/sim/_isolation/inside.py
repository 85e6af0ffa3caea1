"""What runs in an isolated proc's own process: its backend, and its view of the world."""

import atexit
import contextlib
import gc
import io
import itertools
import os
import socket
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any, Final

from monarch.runtime.proc import context
from monarch.runtime.seam import STREAMS, Connection, LaunchSpec, ProcOptions, Receiver
from monarch.runtime.util import Payload
from monarch.sim import _process_state
from monarch.sim._backend import SimProc
from monarch.sim._carriers import here
from monarch.sim._channel import Channel, Far, Lent
from monarch.sim._inspection import SimInspector
from monarch.sim._isolation import preloading, process
from monarch.sim._lines import Lines
from monarch.sim._local_world import LocalWorld
from monarch.sim._observer import SimObserver
from monarch.sim._stand_ins.registry import open_worlds

_real_putenv, _real_unsetenv = os.putenv, os.unsetenv


class _ToController(Channel):
    proc: "IsolatedProc | None"
    last_news = (0, False, 0)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        if here.proc is None:
            raise RuntimeError("a thread or fork that is outside the simulation cannot use it")
        result = super().call(function, *args)
        if not self.is_open:
            os._exit(1)  # the controller has gone
        return result

    def news(self) -> object:
        return _lines.take_news()

    def hear(self, news: Any) -> None:
        self.last_news = news
        if (proc := self.proc) is not None:
            vars(proc.world.scheduler)["now_ns"], proc.dead, proc.freezes = news


_channel: _ToController
_imports = preloading.Imports()
_lines = Lines()
_until_the_end = contextlib.ExitStack()
_first_variables: dict[str, str] = {}


class WorldView(LocalWorld):
    """Whatever it does not have itself is the real `World`'s."""

    is_driven = True  # outside a carrier, this process only ever runs events

    def __init__(self, world: Far, scheduler: Far, observer: Far, injector: Far) -> None:
        super().__init__()
        # Kept, since they never change and each question costs a round trip.
        vars(self).update({name: getattr(world, name) for name in _CONSTANT})
        vars(self).update(_far=world, scheduler=scheduler, injector=injector)
        vars(self).update(observer=_ObserverView(self, observer), serials=itertools.count())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._far, name)

    def resume(self, carrier: Any) -> None:
        super().resume(carrier)
        while self.rung_from_outside:
            self.rung_from_outside.popleft().ring()


_CONSTANT: Final = ("job", "choices", "fabric", "folder", "unsynced", "tensors", "link_time")


class _ObserverView(SimObserver):
    """What happens inside a call runs here, since it may sleep. The rest is the real observer's."""

    def __init__(self, world: Any, far: Far) -> None:
        self._far = far
        self._world, self._scheduler, self._injector = world, world.scheduler, world.injector
        self._add = far.add
        for name in self._SHARED:
            setattr(self, name, getattr(far, name))

    @property
    def is_counting(self) -> bool:
        return bool(self._far.is_counting)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._far, name)


class _Inspector(SimInspector):
    def redirect_output(self, address: str, into_pipe: bool) -> None:
        _Output.pipe = address if into_pipe else None


class IsolatedProc(SimProc):
    """Its `SimProc` in the controller's process does whatever others can see."""

    def __init__(self, world: Any, host: Any, node: Far, facts: tuple[str, str, int, int]) -> None:
        self.id, self.name, self.pid, _ = facts
        self._set_up(world, host)
        self.channel = _channel
        self.on_greenlets = node.on_greenlets
        self._node = node
        for name in _DONE_BY_ITS_NODE:
            setattr(self, name, getattr(node, name))

    @cached_property
    def inspector(self) -> SimInspector:  # type: ignore[override]
        return _Inspector(self)

    def borrow(self, find: Callable[..., Any], *args: object) -> Any:
        return _channel.call(process.lend, find, *args)

    def listen(self, accept: Callable[[Connection], Receiver]) -> str:
        return self._node.listen(lambda connection: Lent(accept(connection)))  # type: ignore[no-any-return]

    def connect(self, address: str, receiver: Receiver) -> Connection:
        return self._node.connect(address, Lent(receiver))  # type: ignore[no-any-return]


_DONE_BY_ITS_NODE: Final = (
    *("unique_name", "call_later", "watch_host", "start_host", "end_host", "fence_host"),
    "attach_host",
    *("pause", "resume", "die", "die_in_good_order"),
)


class _Output(io.RawIOBase):
    pipe: str | None = None

    def __init__(self, stream: str) -> None:
        self.name = f"<{stream}>"
        self._stream = stream

    def fileno(self) -> int:
        return STREAMS.index(self._stream) + 1

    def isatty(self) -> bool:
        return os.isatty(self.fileno())

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if here.proc is None:
            return os.write(self.fileno(), data)
        _channel.call(process.write_output, self._stream, bytes(data), self.pipe)
        return len(data)


def prepare_template() -> None:
    """Before any library can keep the streams that it had, or set a variable."""
    _first_variables.update(os.environ)
    for stream in STREAMS:
        file = io.TextIOWrapper(_Output(stream), "utf-8", "backslashreplace", write_through=True)
        setattr(sys, stream, file)


def serve(sock: socket.socket) -> None:
    global _channel
    _channel = _ToController(sock)
    # The reader's lock may be held, so a fork closes the descriptor beneath it.
    os.register_at_fork(after_in_child=lambda: _shut(sock))
    _channel.serve()


def _shut(sock: socket.socket) -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), sock.fileno())


def boot(
    far: Far,
    scheduler: Far,
    observer: Far,
    injector: Far,
    host: Far,
    node: Far,
    facts: tuple[str, str, int, int],
    spec: LaunchSpec,
    options: ProcOptions,
    bootstrap: Payload,
) -> None:
    proc = here.proc = IsolatedProc.__new__(IsolatedProc)
    proc.is_controller = False  # the stand-ins ask that while it is being made
    world: Any = WorldView(far, scheduler, observer, injector)
    proc.__init__(world, host, node, facts)  # type: ignore[misc]
    _channel.proc = proc
    _channel.hear(_channel.last_news)
    open_worlds[:] = [world]
    set_by_libraries = dict(os.environ.items() - _first_variables.items())
    proc.configure(facts[-1], {**spec, "env": set_by_libraries | spec["env"]}, options)
    _process_state.activate(proc.state)
    _process_state.exported = _process_state.Exports()
    sys.meta_path.insert(0, _imports)
    for name in _process_state.real_variables().keys() - os.environ.keys():
        _real_unsetenv(name)
    for name, value in os.environ.items():
        _real_putenv(name, value)
    extra = options.get("env", {}).get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:] = [*filter(None, extra), *spec["path"]]
    _process_state.activate(_process_state.REAL)  # so that the proc's script is swapped in next
    if far.watches_lines:
        _until_the_end.enter_context(_lines.watching())
    proc.boot(spec, bootstrap)
    _process_state.activate(proc.state)
    assert proc.runtime is not None
    context.default_roots.append(proc.runtime.root)


def end(has_exited: bool) -> object:
    """Its last act. Gives what the template should know for the next time."""
    proc = _channel.proc
    assert proc is not None
    if has_exited:
        here.proc, proc.dead = None, False  # what it writes now takes no virtual time
        atexit._run_exitfuncs()
        for file in [it for it in gc.get_objects() if issubclass(type(it), io.IOBase)]:
            with contextlib.suppress(Exception):
                file.flush()
    assert _process_state.exported is not None
    return _imports.of_libraries(), _process_state.exported.names()

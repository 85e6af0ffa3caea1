"""The seam: everything that the runtime needs from the world, real or simulated.

Each proc and each host agent has a `Backend` of its own. A backend makes its callbacks (timers,
received bytes, exits) on its I/O thread, but for bytes that a waiting thread reads in its
place. They never block or run user code. Its methods may be called from any thread, and only a
doorbell's wait calls back before it returns.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol, TypeVar

from monarch.runtime.errors import MeshFailure
from monarch.runtime.seam.connection import Connection, Receiver
from monarch.runtime.seam.control import ControlServer
from monarch.runtime.seam.devices import Devices
from monarch.runtime.seam.inspector import Inspector
from monarch.runtime.seam.observer import Observer, ObserverPair
from monarch.runtime.seam.remote_memory import RemoteMemory
from monarch.runtime.seam.segments import Segments
from monarch.runtime.seam.threads import Threads
from monarch.runtime.settings import Settings
from monarch.runtime.settings import settings as process_settings

T = TypeVar("T")


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class Backend(Threads, ABC):
    job: str  # meshes work only within the job that made them
    pid: int
    random: random.Random
    settings: Settings = process_settings
    observer: Observer | None = None  # all of them as one, so that having none costs one test
    remote_memory: RemoteMemory | None = None
    segments: Segments | None = None
    machine: str | None = None  # what `this_host()` means; by default, this proc's own host
    inspector: Inspector
    is_locked: Callable[[], bool]  # whether the caller holds this node's lock; its mailbox says
    preloads = False  # its hosts heed a launch's `preload`
    shares_process = False  # with other nodes, and so all of its libraries' state
    has_stuck_threads = False  # inside torch, which may abort if they wake as Python exits
    control_server: ControlServer | None = None  # only a real controller has one
    # A simulation asks its controller's before a Deadlock or a timeout. True if it found a way on.
    last_resort: Callable[[], bool] | None = None

    def add_observer(self, observer: Observer) -> None:
        self.observer = observer if self.observer is None else ObserverPair(self.observer, observer)

    @property
    def devices(self) -> Devices:
        raise NotImplementedError

    @abstractmethod
    def unique_name(self) -> str:
        """Short, and never given twice in one job."""

    @abstractmethod
    def gpu_count(self) -> int: ...

    @abstractmethod
    def call_later(self, delay_s: float, callback: Callable[[], None]) -> Cancellable: ...

    @abstractmethod
    def listen(self, accept: Callable[[Connection], Receiver]) -> str:
        """Starts accepting connections, and returns the address to dial."""

    @abstractmethod
    def connect(self, address: str, receiver: Receiver) -> Connection:
        """The connection can be written to at once."""

    @abstractmethod
    def watch_host(self, host: str, timeout_s: float, on_silent: Callable[[], None]) -> Cancellable:
        """Calls back, once, if that host's agent cannot be heard for `timeout_s`."""

    def fence_host(self, host: str) -> None:
        """That host was given up. Ends it if this node can do so without its agent's help."""

    def silence_lag_s(self, timeout_s: float) -> float:
        """How much later than the other one of two hosts may notice that they are cut off."""
        return 0.0

    @abstractmethod
    def start_host(self, in_process: bool) -> str:
        """Starts an agent that ends with this proc, and returns its id. It blocks for a moment."""

    @abstractmethod
    def end_host(self, host: str, on_ended: Callable[[], None]) -> None:
        """Kills a host from `start_host`, with all that is left on it."""

    @abstractmethod
    def attach_host(
        self,
        worker: str,
        owner: str,
        tls: tuple[str, str] | None,
        on_attached: Callable[[str | None], None],
    ) -> str:
        """Like `start_host`, on the worker at that address. Calls back with the problem, if any."""

    def end_worker(self, host: str, on_ended: Callable[[], None]) -> None:
        """Like `end_host`, and also ends the worker that the host is on, if any."""
        self.end_host(host, on_ended)

    def borrow(self, find: Callable[..., T], *args: object) -> T:
        """The object that `find` gives where the controller's can be used without messages.

        That is in this process, but for a simulated proc that has a process of its own.
        """
        return find(*args)

    def start_actor_thread(self, name: str, body: Callable[[], None]) -> None:
        self.start_thread(name, body)

    @abstractmethod
    def exit(self, code: int) -> None:
        """Ends this proc in good order."""

    def let_script_meet_failure(self, is_over: Callable[[], bool]) -> bool:
        """Blocks for a moment before an interrupt. True if the script has died of the failure."""
        return False

    @abstractmethod
    def interrupt_controller(self, failure: MeshFailure, is_over: bool) -> None:
        """Breaks into the script, because nobody handled `failure`. Its job may be over by now."""

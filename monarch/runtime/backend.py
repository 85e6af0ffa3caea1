"""The seam: everything that the runtime needs from the world, real or simulated.

Each proc and each host agent has a `Backend` of its own. A backend makes its callbacks (timers,
received bytes, exits) one at a time, on its I/O thread, and they never block or run user code.
Its methods may be called from any thread, and never call back before they return.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, runtime_checkable

from monarch.runtime.devices import Devices
from monarch.runtime.door import Door
from monarch.runtime.errors import Cause, MeshFailure
from monarch.runtime.remote_memory import RemoteMemory
from monarch.runtime.settings import Settings
from monarch.runtime.settings import settings as process_settings
from monarch.runtime.threads import Threads

Buffer = bytes | bytearray | memoryview
Payload = bytes | list[Buffer]  # a small pickle, or a pickle and its out-of-band buffers

if TYPE_CHECKING:
    from monarch.runtime.inspector import Inspector
    from monarch.runtime.messages import Envelope
    from monarch.runtime.roster import ProcRoster


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class Connection(Protocol):
    """An authenticated, ordered byte stream that may be reset at any moment."""

    def write(self, data: Buffer) -> None:
        """Never blocks. The data stays as it is until `copy_unsent`, so it need not be copied."""

    def copy_unsent(self) -> None:
        """Only for a connection that keeps views of what it was given."""
        return None

    def close(self) -> None:
        """Later, the receivers at both ends are told."""


class Receiver(Protocol):
    def received(self, data: Buffer) -> None:
        """`data` is valid only during the call."""

    def closed(self, refused: bool) -> None:
        """`refused` means that nothing of this job listens at the address that was dialled."""


@runtime_checkable
class PlacingReceiver(Receiver, Protocol):
    """A backend may use this to save a copy."""

    in_chunk: bool

    def destination(self) -> memoryview | None:
        """While `in_chunk`: where the next bytes belong."""

    def received(self, data: Buffer, in_destination: int = 0) -> None:
        """So many bytes were read into the destination, and `data` came after them."""


class Observer(Protocol):
    """Sees what actors do, for tracing and fault injection."""

    def sent(self, sender: str, what: str) -> int:
        """Returns a tag, which travels with the call."""

    def answered(self, sender: str, what: str, tag: int) -> None: ...

    def delivered(self, actor: str, call: "Envelope") -> None: ...

    def call_started(self, actor: str, call: "Envelope") -> None:
        """Runs on the actor's thread, as part of the call: it may block or raise."""

    def call_finished(self, actor: str, call: "Envelope", raised: bool) -> None: ...

    def op_started(self, name: str) -> None:
        """Runs on a stream's thread, as part of a tensor op: it may block or raise."""

    def actor_spawned(self, actor: str, proc: str) -> None: ...

    def actor_ended(self, actor: str, cause: Cause) -> None: ...

    def procs_changed(self, roster: "ProcRoster", running: bool) -> None:
        """A proc mesh was launched, had ranks replaced, or was told to stop."""


class Backend(Threads, ABC):
    job: str  # meshes work only within the job that made them
    pid: int
    random: random.Random
    settings: Settings = process_settings
    observer: Observer | None = None
    remote_memory: RemoteMemory | None = None
    machine: str | None = None  # what `this_host()` means; by default, this proc's own host
    inspector: "Inspector"
    has_stuck_threads = False  # inside torch, which may abort if they wake as Python exits
    door: Door | None = None  # only a real controller has one
    # A simulation asks its controller's before a Deadlock or a timeout. True if it found a way on.
    last_resort: Callable[[], bool] | None = None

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

    @abstractmethod
    def start_host(self, in_process: bool) -> str:
        """Starts an agent that ends with this proc, and returns its host id at once."""

    @abstractmethod
    def end_host(self, host: str, on_ended: Callable[[], None]) -> None:
        """Kills a host from `start_host`, with all that is left on it."""

    def attach_host(
        self,
        worker: str,
        owner: str,
        tls: tuple[str, str] | None,
        on_attached: Callable[[str | None], None],
    ) -> str:
        """Like `start_host`, on the worker at that address. Calls back with the problem, if any."""
        self.call_later(0, lambda: on_attached(None))
        return self.start_host(False)

    def end_worker(self, host: str, on_ended: Callable[[], None]) -> None:
        """Like `end_host`, and also ends the worker that the host is on, if any."""
        self.end_host(host, on_ended)

    def start_actor_thread(self, name: str, body: Callable[[], None]) -> None:
        self.start_thread(name, body)

    @abstractmethod
    def exit(self, code: int) -> None:
        """Ends this proc in good order."""

    @abstractmethod
    def interrupt_controller(self, failure: MeshFailure) -> None:
        """Breaks into the controller's own code, because nobody handled `failure`."""


class ProcOptions(TypedDict, total=False):
    """What may differ between the procs of one launch."""

    env: dict[str, str]
    program: str
    bind: dict[str, str]


class LaunchSpec(TypedDict):
    """What the procs of a mesh start with."""

    name: str
    labels: Sequence[str]
    sizes: Sequence[int]
    per_host: int
    client: str
    env: dict[str, str]
    cwd: str
    path: Sequence[str]
    settings: dict[str, Any]


class Launcher(ABC):
    """How a host agent makes procs."""

    @abstractmethod
    def launch(
        self,
        proc: str,
        spec: LaunchSpec,
        options: ProcOptions,
        bootstrap: Payload,
        on_exit: Callable[[Cause], None],
    ) -> None:
        """Runs `worker.boot` in a new proc. `on_exit` is called once, even if it never starts."""

    @abstractmethod
    def kill(self, proc: str) -> None:
        """Does nothing if it has already exited."""

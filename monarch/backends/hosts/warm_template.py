"""A warm template: a fork of the template that has imported torch, or what `preload` names.

Libraries read the environment as they load, so there is one for each `Recipe`. It forks a batch of
procs through a child that exits at once. The template then adopts them, and so kills and reaps them
as it does its own. A warm template holds no state, and can end at any time with no harm to a proc.
"""

import contextlib
import gc
import importlib
import os
import random
import socket
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import IO, Final, NamedTuple

from monarch.backends.hosts.requests import ProcRequest, take_environment, take_place, unnamed_file
from monarch.faults.imports import ImportWatcher
from monarch.runtime.errors import headline
from monarch.runtime.util import PYTHON_FOLDER, new_packer, standard_streams, unpack, warn

# These differ between ranks, and are read when a GPU or a process group is first used.
_READ_LATE: Final = frozenset(
    {"LOCAL_RANK", "RANK", "GROUP_RANK", "CUDA_VISIBLE_DEVICES", "MASTER_ADDR", "MASTER_PORT"}
)
_BATCH_MAX: Final = 64
_READ_BYTES: Final = 1 << 12

Order = tuple[ProcRequest, IO[bytes]]  # with the proc's file for crash stacks


class Recipe(NamedTuple):
    """All that could make an import come out differently."""

    modules: tuple[str, ...]
    environment: frozenset[tuple[str, str]]
    cwd: str
    path: tuple[str, ...]

    @staticmethod
    def of(request: ProcRequest) -> "Recipe | None":
        """None if that proc must start cold."""
        modules = request.spec["preload"]
        # A bootstrap may set variables, and OpenMP reads the CPUs that it may use as it loads.
        if not modules or request.bootstrap or request.options.get("bind"):
            return None
        variables = request.environment()
        if sys.platform != "linux" or request.needs_exec(variables):
            return None
        shared = frozenset(item for item in variables.items() if item[0] not in _READ_LATE)
        return Recipe(tuple(modules), shared, request.spec["cwd"], tuple(request.import_path()))


class WarmTemplate:
    """The template's end. It has one batch out at a time, so neither side blocks in a write."""

    def __init__(self, pid: int, sock: socket.socket) -> None:
        self.pid = pid
        self.sock = sock
        self.waiting: list[Order] = []
        self.batch: list[Order] = []
        self.is_ready = False

    def send_batch(self) -> None:
        """Raises OSError."""
        if self.is_ready and self.waiting and not self.batch:
            self.batch, self.waiting = self.waiting[:_BATCH_MAX], self.waiting[_BATCH_MAX:]
            # Only that part of the environment which the warm template lacks.
            fields = [(request, _late_variables(request)) for request, _ in self.batch]
            with unnamed_file() as requests:
                requests.write(new_packer()(fields))
                files = [requests, *(stacks for _, stacks in self.batch)]
                socket.send_fds(self.sock, [b"."], [file.fileno() for file in files])

    def take_started(self) -> list[tuple[Order, int]]:
        """With their pids. Raises EOFError once it has ended."""
        try:
            data = self.sock.recv(_READ_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        started, self.batch = list(zip(self.batch, unpack(data), strict=True)), []
        self.is_ready = True
        return started


def _late_variables(request: ProcRequest) -> dict[str, str]:
    return {key: value for key, value in request.environment().items() if key in _READ_LATE}


def serve(recipe: Recipe, sock: socket.socket, become_proc: Callable[[], None]) -> Order:
    """In a fork of the template. Returns only in a proc."""
    template = os.getppid()
    try:
        sources = _load(recipe)
        sock.send(new_packer()([]))
        while True:
            if (mine := _fork_batch(sock, sources)) is not None:
                break
    except BaseException:
        os._exit(1)
    order, variables, parent = mine
    sock.close()
    while os.getppid() == parent:  # until then, its exit would count as our parent's death
        time.sleep(0.0005)
    become_proc()
    if os.getppid() != template:
        os._exit(1)
    os.environ.update(variables)
    _reseed()
    return order


def _load(recipe: Recipe) -> dict[str, int]:
    """Gives the files of the user's own that it loaded, with the times of their last change."""
    before, python_state, torch_seeds = set(sys.modules), random.getstate(), []
    watcher = ImportWatcher(["torch"], lambda torch: torch_seeds.append(torch.initial_seed()))
    sys.meta_path.insert(0, watcher)
    take_environment(dict(recipe.environment))
    take_place(recipe.cwd, recipe.path)
    gc.disable()  # an import makes little garbage, and looking for it takes a fifth of the time
    try:
        for module in recipe.modules:
            importlib.import_module(module)
        problem = _why_unsafe_to_fork()
        if _is_seeded(python_state, torch_seeds):
            problem = "set a random seed, which a fork would lose"
    except Exception as error:
        problem = f"raised {headline(error)}"
    if problem:
        warn(
            f"procs start without preloading, since importing {', '.join(recipe.modules)} {problem}"
        )
    standard_streams.flush()
    if problem:
        os._exit(1)
    sys.meta_path.remove(watcher)
    gc.freeze()
    gc.enable()
    modules = [sys.modules[name] for name in sys.modules.keys() - before]
    paths = (vars(it).get("__file__") for it in modules if type(it) is ModuleType)
    own = (it for it in paths if it and "-packages" not in it and not it.startswith(PYTHON_FOLDER))
    return {path: _changed_ns(path) for path in own}


def _changed_ns(path: str) -> int:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else 0


def _is_seeded(python_state: object, torch_seeds: list[int]) -> bool:
    torch, numpy_random = sys.modules.get("torch"), sys.modules.get("numpy.random")
    return bool(
        random.getstate() != python_state
        or (torch and torch_seeds != [torch.initial_seed()])
        or (numpy_random and numpy_random.get_bit_generator().seed_seq is None)
    )


def _why_unsafe_to_fork() -> str:
    if (trial := os.fork()) == 0:  # OpenBLAS stops its own threads for a fork
        os._exit(0)
    os.waitpid(trial, 0)
    if len(os.listdir("/proc/self/task")) > 1:
        return "started a thread, which a fork would lack"
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(("/dev/nvidia", "/dev/kfd")):
                return "opened a GPU, which a fork could not use"
    return ""


def _fork_batch(
    sock: socket.socket, sources: dict[str, int]
) -> tuple[Order, dict[str, str], int] | None:
    """In a proc, gives its order, its own variables and its parent for now."""
    _, (first, *descriptors), _, _ = socket.recv_fds(sock, 1, _BATCH_MAX + 1)
    if any(_changed_ns(path) != then_ns for path, then_ns in sources.items()):
        os._exit(0)  # these procs start cold, and the next get a new warm template
    with open(first, "rb") as requests:
        requests.seek(0)
        batch = unpack(requests.read())
    files = [open(descriptor, "w+b", buffering=0) for descriptor in descriptors]  # noqa: SIM115
    if (parent := os.fork()) == 0:
        parent, pids = os.getpid(), []
        for (request, variables), stacks in zip(batch, files, strict=True):
            if (pid := os.fork()) == 0:
                os.set_inheritable(stacks.fileno(), False)
                for other in files:
                    if other is not stacks:
                        other.close()
                return (ProcRequest(*request), stacks), variables, parent
            pids.append(pid)
        sock.send(new_packer()(pids))  # before we exit, or the template would take them for strays
        os._exit(0)
    for file in files:
        file.close()
    if os.waitpid(parent, 0)[1]:
        os._exit(1)
    return None


def _reseed() -> None:
    """As in a new process. Python's own `random` sees to that by itself."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()

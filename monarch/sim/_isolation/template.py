"""A process that has imported the libraries which earlier procs used, and forks the next ones.

There is one for the whole interpreter, so a search imports them once and not for each run.
"""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import traceback
import warnings
from collections.abc import Mapping
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds, sendfds
from typing import Any, Final, NoReturn

from monarch.runtime.util import python_command, standard_streams
from monarch.sim import _process_state
from monarch.sim._isolation import preloading

# A rank often sets these itself, after it has been forked.
_RANK_VARIABLES: Final = frozenset(
    """RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK NODE_RANK ROLE_RANK MASTER_ADDR
    MASTER_PORT TORCHELASTIC_RESTART_COUNT TORCHELASTIC_RUN_ID""".split()  # noqa: SIM905
)
_PRELOAD, _FORK, _END = range(3)


class Template:
    """It exits, and kills its forks, when this object is dropped or this process ends."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.read: dict[str, set[str | None]] = {}  # as in `Preloaded`
        standard_streams.plug()
        self._socket, theirs = socket.socketpair()
        self._requests = Connection(os.dup(self._socket.fileno()))
        with theirs:
            subprocess.run(
                python_command(sys.executable, __name__, theirs.fileno()),
                pass_fds=[theirs.fileno()],
                env=_process_state.real_variables(),
                start_new_session=True,
                check=True,
            )

    def preload(self, modules: list[str]) -> set[str]:
        """If it gives any unfit modules, it is spoiled."""
        self.modules.update(modules)
        unfit, read = self._ask(_PRELOAD, modules, _varying, list(map(str, sys.path)))
        self.read = read | self.read
        return unfit  # type: ignore[no-any-return]

    def fork(self, channel: socket.socket) -> int:
        standard_streams.plug()
        return self._ask(_FORK, descriptors=[0, 1, 2, channel.fileno()])  # type: ignore[no-any-return]

    def end(self, pid: int) -> int:
        """Kills that fork with all its descendants, and gives its return code."""
        try:
            return self._ask(_END, pid)  # type: ignore[no-any-return]
        except RuntimeError:
            return -signal.SIGKILL

    def close(self) -> None:
        self._requests.close()
        self._socket.close()

    __del__ = close

    def _ask(self, *request: object, descriptors: list[int] | None = None) -> Any:
        global _current
        try:
            self._requests.send(request)
            if descriptors:
                sendfds(self._socket, descriptors)
            return self._requests.recv()
        except BaseException as error:
            self.close()  # a late answer would be taken for the next one's
            _current = None if _current is self else _current
            if isinstance(error, OSError | EOFError):
                raise RuntimeError("the process that forks isolated procs has died") from error
            raise


_current: Template | None = None
_wanted: dict[str, None] = {}
_unfit: set[str] = set()
_varying = set(_RANK_VARIABLES)
_renewed_for: set[str] = set()  # variables of the controller's that have changed once
_has_news = True


def fork(channel: socket.socket, variables: Mapping[str, str]) -> tuple[Template, int]:
    """Starts a process that serves that channel, fit for a proc with those variables."""
    global _current, _has_news
    if "torch" in sys.modules and "torch" not in _wanted:
        _wanted["torch"], _has_news = None, True
    _note_variables(variables)
    while _current is None or _has_news:
        _current, _has_news = _current or Template(), False
        fit = (name for name in _wanted if preloading.is_fit(name, _unfit))
        new = [name for name in fit if name not in _current.modules]
        if unfit := _current.preload(new):
            _unfit.update(unfit)
            _current = None
        _note_variables(variables)
    return _current, _current.fork(channel)


def learn(modules: list[str], variables: set[str]) -> None:
    """What a proc imported, and the variables that it set, perhaps for a library to read then."""
    global _has_news
    _varying.update(variables)
    if not _wanted.keys() >= set(modules):
        _wanted.update(dict.fromkeys(modules))
        _has_news = True


def _note_variables(variables: Mapping[str, str]) -> None:
    """Drops the template if its libraries would have loaded otherwise with those."""
    global _current
    read = {} if _current is None else _current.read
    for name in [name for name, values in read.items() if variables.get(name) not in values]:
        is_ours = variables.get(name) == _process_state.real_variable(name)
        (_renewed_for if is_ours and name not in _renewed_for else _varying).add(name)
        _current = None


def _forget_in_fork() -> None:
    global _current
    if _current is not None:
        _current.close()
    _current = None


os.register_at_fork(after_in_child=_forget_in_fork)


def main(descriptor: int) -> None:
    if os.fork():
        os._exit(0)  # so that the controller has no child that it did not start itself
    from monarch.sim import _patching
    from monarch.sim._isolation import inside
    from monarch.sim._local_world import LocalWorld

    sock = socket.socket(fileno=descriptor)
    requests, forks = Connection(os.dup(descriptor)), set[int]()
    with open(os.devnull, "r+") as nothing:
        for standard in range(3):  # or it would hold the controller's pipes open
            os.dup2(nothing.fileno(), standard)
    inside.prepare_template()
    _patching.open_world(LocalWorld())  # type: ignore[arg-type]
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            kind, *fields = requests.recv()
            if kind == _PRELOAD:
                *wanted, sys.path[:] = fields
                requests.send(preloading.preload(*wanted))
                gc.freeze()
            elif kind == _END:
                forks.remove(*fields)
                requests.send(_end(*fields))
            else:
                descriptors = recvfds(sock, 4)
                with warnings.catch_warnings(action="ignore"):  # of libraries' own threads
                    pid = os.fork()
                if pid == 0:
                    requests.close()
                    sock.close()
                    _be_a_proc(descriptors)
                os.setpgid(pid, pid)
                forks.add(pid)
                for each in descriptors:
                    os.close(each)
                requests.send(pid)
    for pid in forks:
        _end(pid)
    os._exit(0)


def _end(pid: int) -> int:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _be_a_proc(descriptors: list[int]) -> NoReturn:
    from monarch.sim._isolation import inside

    try:
        *standard, channel = descriptors
        for number, each in enumerate(standard):
            os.dup2(each, number)
            os.close(each)
        os.set_inheritable(channel, False)
        inside.serve(socket.socket(fileno=channel))
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    os._exit(1)

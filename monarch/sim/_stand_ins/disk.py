"""Files under `tmp_path`: actors' changes take time, and a crash can cut them short."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from functools import cache
from typing import Any, Final

from monarch.faults import calls, files, writers
from monarch.faults.kinds import AtWrite, DiskError
from monarch.sim._backend import SimProc
from monarch.sim._carriers import here
from monarch.sim._stand_ins.registry import StandIn, is_importing, register, viewer, virtualize
from monarch.sim._stand_ins.training import reach

_OPERATION_S: Final = 1e-4
_BYTES_PER_S: Final = 1e9


class _Disk:
    def __init__(self, proc: SimProc) -> None:
        self._proc = proc

    @property
    def alive(self) -> bool:
        return not self._proc.dead

    def covers(self, path: str) -> bool:
        world = self._proc.world
        is_inside = world.folder.notice(path)
        if is_inside and self._proc.is_controller and world.unsynced is not None:
            world.unsynced.make_safe(path)  # the controller's host is never lost
        return is_inside and not self._proc.is_controller

    def before(self, size: int, path: str) -> None:
        proc = self._proc
        assert proc.runtime is not None
        # The collector may flush a forgotten file anywhere, even inside the runtime.
        can_wait = here.proc is proc and not proc.runtime.mailbox.lock._is_owned()  # type: ignore[attr-defined]
        if can_wait and not proc.dead and not is_importing():
            calls.pause_for_disk(proc.open_traps)
            reach(proc, AtWrite.__name__, path)
            if size:
                files.fail_if_struck(proc.world.injector.take(proc.id, DiskError.__name__))
            proc.sleep(_OPERATION_S + (size & -4096) / _BYTES_PER_S, "the disk")

    @contextlib.contextmanager
    def making(self, change: str, path: str, source: str = "") -> Iterator[None]:
        unsynced = self._proc.world.unsynced
        made = unsynced and unsynced.expect(self._proc.host, change, path, source)
        yield
        if made:
            made()

    def writing(self, descriptor: int, size: int, offset: int | None) -> None:
        if (unsynced := self._proc.world.unsynced) is None:
            return
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if flags & os.O_APPEND:
            offset = os.fstat(descriptor).st_size
        elif offset is None:
            offset = os.lseek(descriptor, 0, os.SEEK_CUR)
        if flags & (os.O_SYNC | os.O_DSYNC):
            unsynced.make_safe(files.absolute(descriptor))
        else:
            unsynced.write(self._proc.host, files.absolute(descriptor), offset, size)


@writers.except_aside
def _find_disk() -> _Disk | None:
    proc = viewer()
    return None if proc is None else _Disk(proc)


def _candidate_names(proc: SimProc) -> Iterator[str]:
    while True:
        yield proc.file_names.randbytes(4).hex()


@cache
def register_writer(module: Any) -> StandIn:
    return register(*writers.STAND_INS[module.__name__](module, _find_disk))


for _stand_in in files.stand_ins(_find_disk):
    register(*_stand_in)
virtualize(tempfile, "_gettempdir", lambda proc: str(proc.world.folder.path))
virtualize(tempfile, "_get_candidate_names", _candidate_names)

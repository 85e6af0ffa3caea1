"""Files under `tmp_path`: actors' changes take time, and a crash can cut them short."""

import tempfile
from collections.abc import Iterator
from functools import cache
from typing import Any, Final

from monarch.faults import calls, files
from monarch.faults.kinds import AtWrite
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
        return self._proc.world.folder.notice(path) and not self._proc.is_controller

    def before(self, size: int, path: str) -> None:
        proc = self._proc
        assert proc.runtime is not None
        # The collector may flush a forgotten file anywhere, even inside the runtime.
        can_wait = here.proc is proc and not proc.runtime.mailbox.lock._is_owned()  # type: ignore[attr-defined]
        if can_wait and not proc.dead and not is_importing():
            calls.pause()
            reach(proc, AtWrite.__name__, path)
            proc.sleep(_OPERATION_S + (size & -4096) / _BYTES_PER_S, "the disk")


def _find_disk() -> _Disk | None:
    proc = viewer()
    return None if proc is None else _Disk(proc)


def _candidate_names(proc: SimProc) -> Iterator[str]:
    while True:
        yield proc.file_names.randbytes(4).hex()


@cache
def register_torch(torch: Any) -> StandIn:
    return register(*files.torch_stand_in(torch, _find_disk))


for _stand_in in files.stand_ins(_find_disk):
    register(*_stand_in)
virtualize(tempfile, "_gettempdir", lambda proc: str(proc.world.folder.path))
virtualize(tempfile, "_get_candidate_names", _candidate_names)

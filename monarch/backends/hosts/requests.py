"""What a template is asked for, and the environment that follows from it."""

import importlib
import math
import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import IO, Any, Final, NamedTuple

from monarch.backends.system import processes
from monarch.runtime import ids
from monarch.runtime.nodes import launched
from monarch.runtime.seam import LaunchSpec, ProcOptions
from monarch.runtime.util import Payload, parse_list

# Variables that act only as a process starts, so that a fork would ignore a change in them.
_STARTUP_PREFIXES: Final = ("LD_", "DYLD_", "PYTHON", "MALLOC_")


class ProcRequest(NamedTuple):
    """All that a fork needs to become a proc."""

    credentials: Sequence[Any]  # the fields of `Credentials`
    bind: str
    proc: str
    spec: LaunchSpec
    options: ProcOptions
    bootstrap: Payload

    @property
    def program(self) -> str:
        return self.options.get("program", sys.executable)

    def environment(self) -> dict[str, str]:
        own = launched.own_variables(self.proc, self.spec, self.options)
        variables = (self.spec["env"] or dict(os.environ)) | own
        if "OMP_NUM_THREADS" not in variables:
            variables["OMP_NUM_THREADS"] = str(self._threads())
        return variables

    def needs_exec(self, environment: Mapping[str, str]) -> bool:
        is_ours = _startup_part(environment) == _startup_part(os.environ)
        return self.program != sys.executable or not is_ours

    def import_path(self) -> list[str]:
        extra = self.options.get("env", {}).get("PYTHONPATH", "").split(os.pathsep)
        # With no environment, the launch came from another machine; see remote_launch.py.
        own = sys.path if not self.spec["env"] or self.options.get("own_packages") else []
        return [*filter(None, extra), *self.spec["path"], *own]

    def _threads(self) -> int:
        bind, spec = self.options.get("bind", {}), self.spec
        if cpus := bind.get("cpus") or bind.get("physcpubind"):
            return len(parse_list(cpus))
        # Local hosts all share one machine, and a worker has its own.
        sharing = spec["per_host"] if ids.worker_of(self.proc) else math.prod(spec["sizes"])
        return max(1, processes.cpu_count() // sharing)


def take_environment(variables: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
    time.tzset()
    tempfile.tempdir = None


def take_place(cwd: str, path: Sequence[str]) -> None:
    try:
        os.chdir(cwd)
    except (FileNotFoundError, PermissionError):
        pass  # another machine need not have that folder
    sys.path[:] = path
    importlib.invalidate_caches()


def _startup_part(environment: Mapping[str, str]) -> dict[str, str]:
    return {key: environment[key] for key in environment if key.startswith(_STARTUP_PREFIXES)}


def unnamed_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("monarch"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)

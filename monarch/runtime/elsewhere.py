"""What a launch keeps of its sender's surroundings, when its host is another machine.

That machine has its own Python, libraries, GPUs and scheduler, so its procs start from its own
environment. The sender's, which may hold secrets, never leaves.
"""

import os
import site
import sys
from collections.abc import Mapping, Sequence

from monarch.runtime.backend import LaunchSpec, ProcOptions


class Workspaces(dict[str, dict[str, str]]):
    """A proc's record of `sync_workspace`: by host, where each folder's copy is."""

    def __init__(self, proc: object) -> None:
        super().__init__()


def spec_for(spec: LaunchSpec, copies: Mapping[str, str]) -> LaunchSpec:
    """An empty environment tells the host to use its own, and to add its own import path."""
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    path = [
        entry
        for entry in spec["path"]
        if not any(f"{entry}{os.sep}".startswith(f"{root}{os.sep}") for root in installed)
        or not {"lib", "lib64"} & set(entry.split(os.sep))
    ]
    moved = [moved for entry in path if (moved := _moved(os.path.join(spec["cwd"], entry), copies))]
    return {
        **spec,
        "env": {},
        "cwd": _moved(spec["cwd"], copies) or spec["cwd"],
        "path": list(dict.fromkeys([*moved, *copies.values(), *path])),
    }


def options_for(options: Sequence[ProcOptions]) -> list[ProcOptions]:
    """The default program is the host's own Python, wherever ours is."""
    theirs = [its.copy() for its in options]
    for its in theirs:
        if its.get("program") == sys.executable:
            del its["program"]
    return theirs


def _moved(path: str, copies: Mapping[str, str]) -> str | None:
    for folder, copy in copies.items():
        inside = os.path.relpath(os.path.realpath(path), folder)
        if inside.partition(os.sep)[0] != os.pardir:
            return os.path.normpath(os.path.join(copy, inside))
    return None

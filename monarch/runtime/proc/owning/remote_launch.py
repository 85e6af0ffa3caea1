"""What a launch keeps of its sender's surroundings, when its host is another machine.

That machine has its own Python, libraries, GPUs and scheduler, so its procs start from its own
environment. The sender's, which may hold secrets, never leaves.
"""

import os
import site
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from monarch.runtime import ids
from monarch.runtime.seam import LaunchSpec, ProcOptions


class Copy(NamedTuple):
    """Of a folder, on another machine."""

    path: str
    beside_original: bool  # that machine also has a folder at the original's path


class Workspaces:
    """A proc's record of `sync_workspace`."""

    def __init__(self, proc: object) -> None:
        self._by_machine: dict[str, dict[str, Copy]] = {}

    def on(self, host: str) -> dict[str, Copy]:
        """By the original's path."""
        return self._by_machine.setdefault(ids.worker_of(host), {})


def import_root(folder: str, copy: str) -> str:
    """A package is imported from the folder above it."""
    return os.path.dirname(copy) if os.path.exists(f"{folder}/__init__.py") else copy


def spec_for(spec: LaunchSpec, copies: Mapping[str, Copy]) -> LaunchSpec:
    """An empty environment tells the host to use its own, and to add its own import path."""
    path = own_code(spec["path"])
    moved = [_in_copy(os.path.join(spec["cwd"], entry), copies) for entry in path]
    roots = [import_root(folder, copy.path) for folder, copy in copies.items()]
    # On a shared filesystem, what procs write must still land in the original.
    only_copies = {folder: copy for folder, copy in copies.items() if not copy.beside_original}
    return {
        **spec,
        "env": {},
        "cwd": _in_copy(spec["cwd"], only_copies) or spec["cwd"],
        "path": list(dict.fromkeys([*filter(None, moved), *roots, *path])),
    }


def options_for(options: Sequence[ProcOptions]) -> list[ProcOptions]:
    """The default program is the host's own Python, wherever ours is."""
    theirs = [its.copy() for its in options]
    for its in theirs:
        if its.get("program") == sys.executable and not its.get("own_packages"):
            del its["program"]
    return theirs


def own_code(path: Sequence[str]) -> list[str]:
    """An import path without this Python's standard library and installed packages."""
    return [entry for entry in path if not _is_installed(entry)]


def _is_installed(entry: str) -> bool:
    roots = [os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)]
    return entry.startswith((*roots, site.getusersitepackages())) or entry.endswith("-packages")


def _in_copy(path: str, copies: Mapping[str, Copy]) -> str | None:
    for folder, copy in copies.items():
        inside = os.path.relpath(os.path.realpath(path), folder)
        if inside.partition(os.sep)[0] != os.pardir:
            return os.path.normpath(os.path.join(copy.path, inside))
    return None

"""The CPU quota of a container, which neither the CPU count nor the affinity mask shows."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest on this process's cgroup and its ancestors, rounded up to whole CPUs."""
    quotas = []
    for folder in _folders(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, then v1
            words = " ".join(_text(folder / name) for name in names).split()
            with contextlib.suppress(ValueError):  # the file is absent, or says "max"
                quota_us, period_us = map(int, words)
                if quota_us > 0 and period_us > 0:
                    quotas.append(math.ceil(quota_us / period_us))
    return min(quotas, default=None)


def _folders(root: Path) -> Iterator[Path]:
    ours: dict[str, PurePosixPath] = {}  # by controller; v2 has the empty name
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        ours |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _text(root / "proc/self/mountinfo").splitlines():
        match line.split():
            case [_, _, _, top, mount, *_, "-", "cgroup2", _, _]:
                own = ours.get("")
            case [_, _, _, top, mount, *_, "-", "cgroup", _, flags] if "cpu" in flags.split(","):
                own = ours.get("cpu")
            case _:
                continue
        # A container mounts only its own part of the tree, and may still be told the whole path.
        if own is not None and own.is_relative_to(top) and ".." not in own.parts:
            inner = own.relative_to(top)
            yield from (root / mount.lstrip("/") / each for each in (inner, *inner.parents))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""

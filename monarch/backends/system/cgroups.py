"""A container's limits on CPUs and memory, which the machine's own figures do not show."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest on this process's cgroup and its ancestors, rounded up to whole CPUs."""
    quotas = []
    for folder in _folders(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2, then v1
            words = " ".join(_text(folder / name) for name in names).split()
            with contextlib.suppress(ValueError):  # the file is absent, or says "max"
                quota_us, period_us = map(int, words)
                if quota_us > 0 and period_us > 0:
                    quotas.append(math.ceil(quota_us / period_us))
    return min(quotas, default=None)


def free_memory_bytes(root: Path = Path("/")) -> float:
    """What the machine has available, or less if this process's cgroups allow less."""
    free = _figures(root / "proc/meminfo").get("MemAvailable:", math.inf) * 1024
    for folder, limit in _memory_limits(root):
        used = _figures(folder / "memory.stat")  # not the page cache, which gives way
        names = ("total_rss", "total_shmem") if "total_rss" in used else ("anon", "shmem")
        free = min(free, limit - sum(used.get(name, 0) for name in names))
    return free


@functools.cache
def _memory_limits(root: Path) -> list[tuple[Path, int]]:
    return [
        (folder, int(text))
        for folder in _folders(root, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
        if (text := _text(folder / name).strip()).isdigit() and int(text) < 1 << 60
    ]


def _figures(path: Path) -> dict[str, float]:
    return {words[0]: int(words[1]) for words in map(str.split, _text(path).splitlines())}


def _folders(root: Path, controller: str) -> Iterator[Path]:
    ours: dict[str, PurePosixPath] = {}  # by controller; v2 has the empty name
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        ours |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _text(root / "proc/self/mountinfo").splitlines():
        match line.split():
            case [_, _, _, top, mount, *_, "-", "cgroup2", _, _]:
                own = ours.get("")
            case [_, _, _, top, mount, *_, "-", "cgroup", _, flags] if controller in flags.split(
                ","
            ):
                own = ours.get(controller)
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

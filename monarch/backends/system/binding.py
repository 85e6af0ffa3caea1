"""Pins a proc to CPUs or NUMA nodes, as `spawn_procs(proc_bind=...)` asks."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

from monarch.runtime.util import parse_list


def apply(bind: Mapping[str, str]) -> None:
    if nodes := bind.get("cpunodebind"):
        folder = Path("/sys/devices/system/node")
        lists = [(folder / f"node{node}/cpulist").read_text() for node in parse_list(nodes)]
        os.sched_setaffinity(0, parse_list(",".join(lists)))
    if cpus := bind.get("cpus") or bind.get("physcpubind"):
        os.sched_setaffinity(0, parse_list(cpus))
    if nodes := bind.get("membind"):
        numa = ctypes.CDLL("libnuma.so.1")
        numa.numa_parse_nodestring.restype = ctypes.c_void_p
        mask = numa.numa_parse_nodestring(nodes.encode())
        if not mask:
            raise ValueError(f"membind={nodes!r} names a NUMA node that this host lacks")
        numa.numa_set_membind(ctypes.c_void_p(mask))

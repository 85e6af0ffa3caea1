"""Names of the things that can die.

    host    NAME@ADDRESS          also the id of that host's agent
    launch  HOST|LAUNCH           the procs that one request started on that host
    proc    HOST|LAUNCH|RANK      one incarnation: a replacement has a new LAUNCH

Ids are never reused, and each begins with the ids of whatever contains it. On a worker, an
ADDRESS is the worker's own, then `?` and an extension.
"""

import re

_EXTENDED = re.compile(r"(.*)\?([0-9a-f]{16})")


def host_id(name: str, address: str) -> str:
    return f"{name}@{address}"


def launch_id(host: str, launch: str) -> str:
    return f"{host}|{launch}"


def proc_id(host: str, launch: str, rank: int) -> str:
    return f"{host}|{launch}|{rank}"


def is_host(id: str) -> bool:
    return "|" not in id


def is_proc(id: str) -> bool:
    return id.count("|") == 2


def host_of(id: str) -> str:
    return id.partition("|")[0]


def launch_of(proc: str) -> str:
    return proc.rpartition("|")[0]


def rank_of(proc: str) -> int:
    return int(proc.rpartition("|")[2])


def host_name(id: str) -> str:
    return id.partition("@")[0]


def host_address(host: str) -> str:
    return host.partition("@")[2]


def split_extension(address: str) -> tuple[str, str]:
    extended = _EXTENDED.fullmatch(address)
    return (extended[1], extended[2]) if extended else (address, "")


def worker_of(id: str) -> str:
    """The address of the worker that it is on. Empty on the controller's machine."""
    worker, extension = split_extension(host_address(host_of(id)))
    return worker if extension else ""


def contains(outer: str, id: str) -> bool:
    return id == outer or id.startswith(outer + "|")


def replacement_key(first_key: str, unique: str) -> str:
    return f"{first_key}.{unique}"


def first_key(key: str) -> str:
    """Of the mesh that an actor's key belongs to. That always ends with `-` and a unique name."""
    head, _, tail = key.rpartition(".")
    return head if head and "-" not in tail else key

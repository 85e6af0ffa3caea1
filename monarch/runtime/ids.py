"""Names of the things that can die.

    host    NAME@ADDRESS          also the id of that host's agent
    launch  HOST|LAUNCH           the procs that one request started on that host
    proc    HOST|LAUNCH|RANK      one incarnation: a replacement has a new LAUNCH

Ids are never reused, and each begins with the ids of whatever contains it. On a worker, an
ADDRESS is the worker's own, then `?` and an extension. If the client reaches that worker only
through a gateway, ` via ` and the gateway's address come before the `?`.
"""

import re

_EXTENDED = re.compile(r"(.*)\?([0-9a-f]{16})")
_VIA = " via "
REAL_JOB = "real job"  # begins the name of every job that a process can join


def host_id(name: str, address: str) -> str:
    return f"{name}@{address}"


def launch_id(host: str, launch: str) -> str:
    return f"{host}|{launch}"


def proc_id(host: str, launch: str, rank: int) -> str:
    return f"{host}|{launch}|{rank}"


def client_of(host: str) -> str:
    """The proc that started that host as its own: a controller, or a process that joined."""
    return proc_id(host, "client", 0)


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


def behind_gateway(worker: str, gateway: str) -> str:
    """With no gateway, that is the worker's address as it was."""
    return f"{worker}{_VIA}{gateway}" if gateway else worker


def split_gateway(address: str) -> tuple[str, str]:
    """What its neighbours dial, and its gateway if it has one. The extension is dropped."""
    near, _, gateway = split_extension(address)[0].partition(_VIA)
    return near, gateway


def gateway_of(id: str) -> str:
    return split_gateway(host_address(host_of(id)))[1]


def can_dial(dialler: str, id: str) -> bool:
    """A node behind a gateway cannot dial one that is not."""
    return _VIA not in dialler or _VIA in id


def worker_of(id: str) -> str:
    """The address of the worker that it is on. Empty on the controller's machine."""
    address = host_address(host_of(id))
    return split_gateway(address)[0] if split_extension(address)[1] else ""


def contains(outer: str, id: str) -> bool:
    return id == outer or id.startswith(outer + "|")


def replacement_key(first_key: str, unique: str) -> str:
    return f"{first_key}.{unique}"


def first_key(key: str) -> str:
    """Of the mesh that an actor's key belongs to. That always ends with `-` and a unique name."""
    head, _, tail = key.rpartition(".")
    return head if head and "-" not in tail else key

"""The actor that gives its proc torchrun's environment, and can run a script in it."""

import os
import random
import socket
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Final, cast

from monarch._public import public
from monarch.actor import Actor, current_rank, endpoint
from monarch.runtime import ids
from monarch.runtime.proc import context
from monarch.runtime.proc.serving import Cell
from monarch.runtime.roster import Roster
from monarch.runtime.util import script

# Below the range from which outgoing connections draw, so that none takes ours meanwhile.
_PORTS: Final = range(20_000, 32_000)
_PORTS_TRIED_MAX: Final = 200


@public("monarch.spmd")
class SPMDActor(Actor):
    """An actor that gives its proc the environment variables that torchrun would, and can run a
    training script there.

    Its rank and the world's size are those of the mesh that it was spawned on. Its local rank is
    its place among the actors of that mesh that share its host.
    """

    def __init__(self) -> None:
        point = current_rank()
        cell = cast(Cell, context.instance_var.get())
        places, counts = _by_host(cell.roster)
        self.rank = point.rank
        self.world_size = point.extent.nelements
        self.group_rank, self.local_rank = places[self.rank]
        self.local_world_size = counts[self.group_rank]
        self.group_world_size = len(counts)

    @endpoint
    def get_host_port(self, use_ipaddr: object = None) -> tuple[str, int]:
        """Returns this host's name and a port that is free on it, for use as the master's.

        A name that does not resolve is replaced by "127.0.0.1". In a Kubernetes pod, whose name
        means nothing to other pods, it is replaced by the pod's address.

        Args:
            use_ipaddr: If true, it gives the host's IPv4 address and not its name. "ipv6" gives its
                IPv6 address.

        Raises:
            OSError: The host has no such address, or no free port was found.
        """
        name = socket.gethostname()
        try:
            if "ipv6" in str(use_ipaddr).lower():
                address = str(socket.getaddrinfo(name, None, socket.AF_INET6)[0][4][0])
            else:
                address = socket.gethostbyname(name)
        except OSError as error:
            if use_ipaddr:
                raise OSError(f"{name} has no IP address ({error}); pass master_addr") from None
            name = "127.0.0.1"  # a mesh on one machine must not need DNS
        else:
            name = address if "KUBERNETES_SERVICE_HOST" in os.environ else name
        return address if use_ipaddr else name, _free_port()

    @endpoint
    def setup_env(self, master_addr: str, master_port: int) -> None:
        """Sets `RANK`, `WORLD_SIZE`, `LOCAL_RANK` and torchrun's other variables in this proc.

        Args:
            master_addr: The value of `MASTER_ADDR`.
            master_port: The value of `MASTER_PORT`.
        """
        self._set_environment(master_addr, master_port)

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: Sequence[str]) -> bool:
        """Sets torchrun's variables in this proc, and then runs a script or module as `__main__`.

        Args:
            master_addr: The value of `MASTER_ADDR`.
            master_port: The value of `MASTER_PORT`.
            script_args: `[path, *arguments]` or `["-m", module, *arguments]`.

        Returns:
            True, once the script has ended.

        Raises:
            ValueError: `script_args` is not such a list.
            RuntimeError: The script exited with a status other than 0.
        """
        argv = script.checked_argv("main", script_args)
        self._set_environment(master_addr, master_port)
        try:
            script.run_as_main(argv)
        except SystemExit as exit:
            if exit.code:
                raise RuntimeError(f"{' '.join(argv)} exited with {exit.code!r}") from exit
        return True

    def _set_environment(self, master_addr: str, master_port: int) -> None:
        variables = {
            "MASTER_ADDR": master_addr,
            "MASTER_PORT": master_port,
            "RANK": self.rank,
            "WORLD_SIZE": self.world_size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_world_size,
            "GROUP_RANK": self.group_rank,
            "GROUP_WORLD_SIZE": self.group_world_size,
            "ROLE_NAME": "rank",
            "ROLE_RANK": self.rank,
            "ROLE_WORLD_SIZE": self.world_size,
        }
        os.environ.update({name: str(value) for name, value in variables.items()})


@lru_cache(maxsize=1)  # simulated procs share a roster
def _by_host(roster: Roster) -> tuple[list[tuple[int, int]], Counter[int]]:
    """For each actor, its host's number and its place there; and how many each host has."""
    numbers: dict[str, int] = {}
    counts: Counter[int] = Counter()
    places = []
    for rank in roster.shape.ndslice:
        host = numbers.setdefault(ids.host_of(roster.procs.proc(rank)), len(numbers))
        places.append((host, counts[host]))
        counts[host] += 1
    return places, counts


def _free_port() -> int:
    for _ in range(_PORTS_TRIED_MAX):
        port = random.SystemRandom().choice(_PORTS)
        with socket.socket() as probe:
            try:
                probe.bind(("", port))  # it never listens
            except OSError:
                continue
        return port
    raise OSError(f"found no free port from {_PORTS[0]} to {_PORTS[-1]}; pass master_port")

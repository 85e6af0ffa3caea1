"""Supervision: the meshes that a proc owns, and what it does when their ranks end.

Whoever makes a mesh owns it, hears of its failures and stops it. `supervision` brings the news of
each death to the right mesh. `ownership` is what all meshes share, and the `owned_` modules start,
replace and stop each kind. `attached_hosts` and `remote_launch` serve hosts on other machines,
and `replacing` waits for those that can come back.

Threads: the owner's thread starts, stops and replaces. News of deaths comes on the I/O thread.

Lock: callers hold it, except to start or attach a host, which may block.
"""

from monarch.runtime.proc.owning import remote_launch
from monarch.runtime.proc.owning.attached_hosts import AttachedHosts
from monarch.runtime.proc.owning.owned_actors import OwnedActors, send_spawn
from monarch.runtime.proc.owning.owned_hosts import OwnedHosts, procs_on
from monarch.runtime.proc.owning.owned_procs import OwnedProcs
from monarch.runtime.proc.owning.ownership import ACTORS_SHARE, Owned
from monarch.runtime.proc.owning.replacing import once_hosts_are_found
from monarch.runtime.proc.owning.supervision import OwnedMeshes

__all__ = [
    "ACTORS_SHARE",
    "AttachedHosts",
    "Owned",
    "OwnedActors",
    "OwnedHosts",
    "OwnedMeshes",
    "OwnedProcs",
    "once_hosts_are_found",
    "procs_on",
    "remote_launch",
    "send_spawn",
]

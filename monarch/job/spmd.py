"""Gives rank 0 of a torchrun job a host on each of its machines. See docs/spmd.md."""

from functools import partial
from typing import TYPE_CHECKING

from monarch import _aliases
from monarch.job._store import StoreJob, host_mesh_from_store

__all__ = ["StoreJob", "host_mesh_from_store"]

if not TYPE_CHECKING:
    __getattr__ = partial(_aliases.look_up, __name__)

"""Gives rank 0 of a torchrun job a host on each of its machines. See docs/spmd.md."""

from monarch.job._store import StoreJob, host_mesh_from_store

__all__ = ["StoreJob", "host_mesh_from_store"]

"""Snapshots of the workers' memory, for torch's viewer at pytorch.org/memory_viz."""

import math
import os
import pickle
from pathlib import Path

import torch

from monarch.tensor_engine._calls.remote import Remote
from monarch.tensor_engine._rank import ledger
from monarch.tensor_engine._rank.stream import running_stream
from monarch.tensor_engine._sending.client import block_on

__all__ = ["dump_memory_snapshot", "record_memory_history"]

_CUDA_EVENTS_KEPT_MAX = 200_000


def record_memory_history() -> None:
    """Starts a record of memory on each rank of the active mesh, for `dump_memory_snapshot`.

    On a GPU it is that of CUDA's allocator. Elsewhere it has the storage of each Tensor, and
    nothing that stays inside a remote function. Both keep the last 200,000 events.
    """
    Remote(_record, "inspect", "record_memory_history")()


def dump_memory_snapshot(*, dir_snapshots: str | os.PathLike[str]) -> None:
    """Makes each rank of the active mesh write its record of memory to `snapshot_<rank>.pickle`,
    and waits for that.

    Args:
        dir_snapshots: The folder, on each rank's own host. It is made if need be.

    Raises:
        RemoteException: A rank could not write, or has no GPU and no `record_memory_history()`.
    """
    block_on(Remote(_dump, "inspect", "dump_memory_snapshot").call(os.fspath(dir_snapshots)))


def _record() -> None:
    stream = running_stream()
    if stream.device.is_gpu:
        torch.cuda.memory._record_memory_history(max_entries=_CUDA_EVENTS_KEPT_MAX)
    elif stream.rank.ledger is None:
        stream.rank.start_ledger(meta_only=False, capacity_bytes=math.inf)


def _dump(folder: str) -> None:
    stream = running_stream()
    if stream.device.is_gpu:
        snapshot = torch.cuda.memory._snapshot()
    elif record := stream.rank.ledger:
        snapshot = ledger.snapshot(list(record.blocks), list(record.events))
    else:
        raise RuntimeError("there is nothing to dump: call record_memory_history() first")
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, f"snapshot_{stream.rank.number}.pickle").write_bytes(pickle.dumps(snapshot))

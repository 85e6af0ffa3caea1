"""Buffers through which one actor reads and writes another's memory. See docs/rdma.md."""

from monarch.rdma._action import RDMAAction
from monarch.rdma._buffer import RDMABuffer
from monarch.rdma._tensor_buffer import TensorBuffer
from monarch.rdma._warnings import (
    RDMAReadTransferWarning,
    RDMATcpFallbackWarning,
    RDMAWriteTransferWarning,
)

__all__ = [
    "RDMAAction",
    "RDMABuffer",
    "RDMAReadTransferWarning",
    "RDMATcpFallbackWarning",
    "RDMAWriteTransferWarning",
    "TensorBuffer",
    "get_rdma_backend",
    "is_available",
    "is_ibverbs_available",
    "is_rdma_available",
]


def is_available() -> bool:
    """Returns whether `RDMABuffer` can be used, which is always True: it needs no hardware."""
    return True


def is_ibverbs_available() -> bool:
    """Returns whether RDMA hardware is used, which is always False."""
    return False


def is_rdma_available() -> bool:
    """Returns whether RDMA hardware is used, as `is_ibverbs_available` does: always False."""
    return False


def get_rdma_backend() -> str:
    """Returns the route that transfers take between machines, which is always "tcp".

    `RDMABuffer.backend` gives the route of one buffer, which may be faster on the same machine.
    """
    return "tcp"

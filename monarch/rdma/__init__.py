"""Handles to another actor's live memory. See docs/rdma.md."""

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
    """Whether RDMABuffer works, which it always does."""
    return True


def is_ibverbs_available() -> bool:
    """Whether RDMA hardware is used, which it never is."""
    return False


def is_rdma_available() -> bool:
    """Another name for `is_ibverbs_available`."""
    return False


def get_rdma_backend() -> str:
    """The route between machines. `RDMABuffer.backend` gives the one that a buffer takes."""
    return "tcp"

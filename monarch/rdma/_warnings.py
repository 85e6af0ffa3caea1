class RDMAReadTransferWarning(UserWarning):
    """A read into GPU memory is staged through host memory."""


class RDMAWriteTransferWarning(UserWarning):
    """A write from GPU memory is staged through host memory."""


class RDMATcpFallbackWarning(UserWarning):
    """The system bars direct access to an owner on this machine, so its I/O thread must serve."""

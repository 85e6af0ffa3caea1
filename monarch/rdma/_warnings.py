from monarch._public import public


@public("monarch.rdma")
class RDMAReadTransferWarning(UserWarning):
    """The warning that a read's destination is on a GPU, so the data goes through host memory."""


@public("monarch.rdma")
class RDMAWriteTransferWarning(UserWarning):
    """The warning that a write's source is on a GPU, so the data goes through host memory."""


@public("monarch.rdma")
class RDMATcpFallbackWarning(UserWarning):
    """The warning that the system bars direct access to a buffer on this same machine, so transfers
    take the slower "tcp" route.
    """
